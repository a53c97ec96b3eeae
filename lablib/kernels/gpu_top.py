"""What follows the head: the best few of a row of logits."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["scores", "k"])
def top(scores, count, k, out, RUN: tl.constexpr):
    """The `k` best of each run of scores, as (score, place) pairs. Of equal ones, the earlier comes first."""
    places = tl.program_id(0) * RUN + tl.arange(0, RUN)
    left = places < count
    run = tl.load(scores + places, left, 0.0)
    run = tl.where(run == run, run, float("inf"))  # a NaN goes first, so that the search reports it
    out += tl.program_id(0) * k * 2
    taken = 0
    while taken < k:
        best = tl.max(tl.where(left, run, -float("inf")))
        place = tl.min(tl.where(left & (run == best), places, count))
        tl.store(out + 2 * taken, best)
        tl.store(out + 2 * taken + 1, place)
        left &= places != place
        taken += 1
