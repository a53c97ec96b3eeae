"""What the exercises of lab 04's first four notebooks check. The answers are in solutions.py."""

import itertools
import math
import re
from functools import partial
from pathlib import Path

import numba
import numpy as np
import torch
import torch.nn.functional as F

from lablib import Layout, Mesh
from lablib.exercises import Budget, Exercise, Puzzle

SOLUTIONS = Path(__file__).with_name("solutions.py")
exercise, puzzle = partial(Exercise, solutions=SOLUTIONS), partial(Puzzle, solutions=SOLUTIONS)
MESH = Mesh(tp=2)

# The decode loop


def _attend_to_the_cache(q, k, v, keys, values):
    return F.scaled_dot_product_attention(q[:, None], keys, values)[:, 0]


def _attend(q, k, v, keys, values):
    keys, values = torch.cat([keys, k[:, None]], 1), torch.cat([values, v[:, None]], 1)
    return _attend_to_the_cache(q, k, v, keys, values)


attend_one = exercise(
    "attend_one",
    inputs={name: Layout(MESH, "S0R", (6, 4)) for name in ("q", "k", "v")}
    | {name: Layout(MESH, "S0RR", (6, 5, 4)) for name in ("keys", "values")},
    output="S0R",
    reference=_attend,
    gradients=False,
    budget=Budget(ops=()),
    near_misses={
        "the new token does not attend to itself.": _attend_to_the_cache,
        "the scores are not divided by sqrt(d).": lambda q, *others: _attend(2 * q, *others),
    },
    forbid=["torch.nn.functional.scaled_dot_product_attention", "lablib.kernels"],
    hints=[
        "A token attends to itself too, so first append k and v to the cache, along dimension 1.",
        "The scores are (keys @ q[..., None]) / sqrt(d). No mask is needed: nothing in the cache is in the future.",
    ],
)


def _judge_speed(rate, weights, cache, batch, read_rate, peak):
    reading = (2 * weights + batch * cache) / read_rate
    arithmetic = 2 * weights * batch / peak
    right = batch / max(reading, arithmetic)
    if math.isclose(rate, right, rel_tol=1e-6):
        return None
    step = f"a step reads for {reading:.4g} s and computes for {arithmetic:.4g} s, and gives {batch} token(s)"
    return f"the roofline allows {'fewer' if rate > right else 'more'}: {step}."


tokens_per_second = puzzle(
    "tokens_per_second",
    cases=lambda r: (
        r.choice([1e8, 2e10]),
        r.choice([1e6, 1e8]),
        r.choice([1, 8, 512]),
        r.choice([4e10, 3e12]),
        r.choice([2e11, 1e13]),
    ),
    judge=_judge_speed,
    returns=float,
    edge_cases=[
        (1e8, 1e8, 8, 4e10, 1e13),  # memory-bound
        (1e8, 1e6, 512, 4e10, 2e11),  # compute-bound
        (1e8, 1e8, 512, 4e10, 2e11),  # memory-bound only because of the cache
        (1e8, 0.0, 1, 1e11, 1e11),  # the corner
    ],
    forbid=["lablib.planner"],
    hints=[
        "A step takes as long as its reading or its arithmetic, whichever is slower. It gives `batch` tokens.",
        "The weights are read once for the whole batch, but every row has a cache of its own.",
    ],
)

# Fused kernels


def _compiled(answer):
    """With no memory allocator, so that a temporary array is an error."""
    plain = getattr(answer, "py_func", answer)
    kernel = numba.njit(_nrt=False, boundscheck=True)(plain)

    def launch(*given):
        with np.errstate(all="ignore"):
            plain(*(array.copy() for array in given))  # first as Python, where an error has a line
        arrays = [array.copy() for array in given]
        try:
            kernel(*arrays)
        except numba.NumbaError as error:
            raise ValueError(_why_not_compiled(error, plain)) from None
        for name, before, after in zip(("x", "gate", "up"), given, arrays):
            if not np.array_equal(before, after):
                raise ValueError(f"it changes {name}, which other kernels still need.")
        return arrays[-1]

    return launch


def _why_not_compiled(error, function):
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # without Numba's colours
    file = re.escape(Path(function.__code__.co_filename).name)
    line = re.search(rf'File ".*{file}", (line \d+):\n(?:.*\n)*?(.*)\n *\^', text)
    where = f"\n    {line[1]}: {line[2].strip()}" if line else ""
    if "NRT" in text:
        return f"it makes a temporary array. Use loops, and keep the sums in plain numbers.{where}"
    reason = re.sub(r"Failed in nopython.*", "", text.partition('File "')[0])
    return f"Numba cannot compile it: {' '.join(reason.split())[:300]}{where}"


def _kernel_case(seed, outputs, inputs):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=inputs).astype(np.float32)
    gate, up = generator.normal(size=(2, outputs, inputs)).astype(np.float32)
    return x, gate, up, np.full(outputs, 7, np.float32)


def _judge_kernel(out, x, gate, up, before):
    def gated(n):
        return np.maximum(gate @ n, 0) * (up @ n)

    close = partial(np.isclose, out, rtol=1e-3, atol=1e-3)
    normed = x / np.sqrt(np.mean(x * x))
    right = gated(normed)
    if close(right).all():
        return None
    causes = {
        "Nothing is written into out.": before,
        "out holds old values at the start: write to it, do not add to it.": before + right,
        "The norm is missing.": gated(x),
        "The relu is missing.": (gate @ normed) * (up @ normed),
        "The norm takes the mean of the squares, not their sum.": right / len(x),
    }
    cause = "".join(f" {words}" for words, mistaken in causes.items() if close(mistaken).all())
    first = np.argmin(close(right))
    return f"out[{first}] is {out[first]:.4g}, and should be {right[first]:.4g}.{cause}"


gated_kernel = puzzle(
    "gated_kernel",
    cases=lambda r: _kernel_case(r.getrandbits(32), r.randint(2, 20), r.randint(2, 20)),
    judge=_judge_kernel,
    trials=4,
    prepare=_compiled,
    edge_cases=[_kernel_case(0, *sizes) for sizes in [(9, 7), (3, 7), (70, 33), (8, 1), (1, 5)]],
    hints=[
        "One loop finds the mean square of x. Then, for each output, one loop over k feeds two sums.",
        "The norm only multiplies x by a number, so it can wait: scale the two sums, and never store the normed x.",
    ],
)


def _judge_int8(result, weights):
    steps, scale = result
    if len(steps) != len(weights) or max(map(abs, steps)) > 127:
        return "there must be one whole number from -127 to 127 for each weight."
    worst, weight = max((abs(step * scale - weight), weight) for step, weight in zip(steps, weights))
    allowed = max(map(abs, weights)) / 254
    if worst <= allowed * 1.0001:
        return None
    cause = "Round to the nearest step." if worst > abs(scale) / 2 else "The scale is larger than it need be."
    return f"the weight {weight:.4g} is off by {worst:.4g}, where {allowed:.4g} is possible. {cause}"


to_int8 = puzzle(
    "to_int8",
    cases=lambda r: ([round(r.gauss(0, size), 4) for size in [r.choice([0, 0.02, 3])] * 5],),
    judge=_judge_int8,
    returns=tuple[list[int], float],
    edge_cases=[
        ([1.0, 0.3, -0.7, 0.25],),
        ([-3.0, 1.0, 0.5],),
        ([-0.5],),
        ([0.0, 0.0, 0.0],),
        ([i / 1e7 for i in range(-1000, 1001)],),  # small, and with some just halfway between any two steps
    ],
    forbid=["lablib.kernels", "torch.quantize_per_tensor"],
    hints=[
        "Map the weight of the largest magnitude to 127 or -127.",
        "Round to the nearest step. What if all are zero?",
    ],
)

# Sampling and beam search


def _judge_nucleus(result, probabilities, p):
    if len(result) != len(probabilities):
        return f"there are {len(probabilities)} tokens, and one that is cut keeps its place, with a zero."
    ranked = sorted(probabilities, reverse=True)
    count = 1 + sum(total < p for total in itertools.accumulate(ranked))
    kept = [probability if got > 0 else 0 for probability, got in zip(probabilities, result)]
    if sorted(filter(None, kept), reverse=True) != ranked[:count]:  # of equal tokens, any may stay
        return f"the tokens that stay have {ranked[:count]}: the fewest that reach p, each in its old place."
    if not np.allclose(result, np.array(kept) / sum(kept)):
        return "those that stay must keep their proportions and add up to 1."
    return None


def _some_probabilities(random):
    """In 64ths, which floats add up exactly, so that a sum can equal p."""
    cuts = [0, *sorted(random.sample(range(1, 64), 4)), 64]
    parts = [b - a for a, b in itertools.pairwise(cuts)]
    if len(set(parts)) < len(parts):
        return _some_probabilities(random)
    return [part / 64 for part in parts], random.choice([max(parts), random.randint(1, 64)]) / 64


nucleus = puzzle(
    "nucleus",
    cases=_some_probabilities,
    judge=_judge_nucleus,
    returns=list[float],
    edge_cases=[
        ([0.125, 0.5, 0.375], 0.75),
        ([0.125, 0.5, 0.375], 0.875),  # a sum that is just p
        ([0.125, 0.5, 0.375], 0.5),
        ([0.125, 0.5, 0.375], 0.01),
        ([0.25, 0.0, 0.75], 1.0),
        ([0.25, 0.25, 0.25, 0.25], 0.5),
        ([1.0], 0.5),
    ],
    forbid=["lablib.decoder", "transformers.TopPLogitsWarper"],
    hints=[
        "Go through the tokens from the likeliest down, adding up as you go.",
        "The token that takes the sum to p or past it stays too. Otherwise a small p would leave none.",
    ],
)


def _judge_beams(result, totals, log_probs):
    merits = (np.array(totals)[:, None] + np.array(log_probs)).round(6)
    best = sorted(merits.ravel(), reverse=True)[: len(totals)]
    if len(set(result)) != len(totals) or len(result) != len(totals):
        return f"there must be {len(totals)} different pairs."
    for parent, token in result:
        if not (0 <= parent < len(totals) and 0 <= token < len(log_probs[0])):
            return f"there is no pair {parent, token}: the beam comes first, and then the token."
    found = [merits[parent, token] for parent, token in result]
    if found == best:
        return None
    if sorted(found, reverse=True) == best:
        return "those are the right pairs in the wrong order: the best comes first."
    problem = f"their totals are {np.array(found)}, and the best are {np.array(best)}."
    return f"{problem} Rank all the pairs together, by the beam's total plus the token's."


beam_step = puzzle(
    "beam_step",
    cases=lambda r: (
        [round(-3 * r.random(), 2) for _ in range(3)],
        [[round(-4 * r.random(), 2) for _ in range(4)] for _ in range(3)],
    ),
    judge=_judge_beams,
    returns=list[tuple[int, int]],
    edge_cases=[
        ([-9.0, -1.0], [[-0.5, -1.0, -2.0], [-3.0, -2.0, -1.0]]),  # one beam has all the children
        ([-1.0, -1.0], [[-1.0, -1.0, -2.0], [-1.0, -3.0, -2.0]]),  # ties
        ([0.0], [[-2.0, -0.5, -1.0]]),
        ([-1.0, -2.0, -0.5, -4.0], [[-1.0, -0.25], [-0.5, -3.0], [-2.5, -0.25], [-0.5, -1.0]]),
    ],
    forbid=["lablib.decoder"],
    hints=[
        "Rank every (parent, token) pair at once: one beam may have all the children.",
        "Add the parent's total.",
    ],
)

# Parallel decoding

split_argmax = exercise(
    "split_argmax",
    inputs={"logits": Layout(MESH, "RS0", (12, 200))},
    output="R",
    reference=lambda logits: logits.argmax(1),
    gradients=False,
    budget=Budget(nbytes=12 * 2 * 8 + 64),
    edge_cases={
        "the logits are all below zero": {"logits": lambda logits: logits - 50},
        "the best id is the first or last of a rank's": {
            "logits": lambda logits: logits + 50 * F.one_hot(torch.tensor([0, 99, 100, 199] * 3), 200)
        },
    },
    near_misses={"the id is counted within its rank's block.": lambda logits: logits.argmax(1) % 100},
    hints=[
        "Each rank knows its own best logit in each row. Its id is its place plus mesh[0].index * logits.shape[1].",
        "All-reduce the best logits with op='max'. A rank that lost offers the id 0, and a second maximum settles it.",
    ],
)


def _judge_stages(sizes, layers, stages, head):
    if len(sizes) != stages or sum(sizes) != layers or min(sizes) < 1:
        return f"there must be {stages} stages of one layer or more, with {layers} in all."
    if stages == 1:
        return None
    least = min(
        max(math.ceil((layers - last) / (stages - 1)), last + head) for last in range(1, layers - stages + 2)
    )
    loads = [*sizes[:-1], sizes[-1] + head]
    if max(loads) == least:
        return None
    busiest = "the last stage, with the head," if loads[-1] == max(loads) else f"stage {np.argmax(loads)}"
    return f"{busiest} reads {max(loads)} layers' worth, and {least} is possible."


stage_sizes = puzzle(
    "stage_sizes",
    cases=lambda r: (r.randint(6, 44), r.randint(2, 6), r.choice([0, 0.5, 2, 5.5, 8])),
    judge=_judge_stages,
    returns=list[int],
    edge_cases=[
        (12, 3, 3),
        (12, 4, 0),
        (13, 4, 0),
        (7, 2, 0.5),
        (10, 3, 1.5),
        (8, 3, 20),
        (4, 4, 2),
        (5, 1, 2),
    ],
    hints=[
        "Give every stage one layer. Then deal out the rest, one at a time, to whichever stage reads the least."
    ],
)
