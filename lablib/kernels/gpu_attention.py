"""rotary + cache write + attention, with an online softmax: no row of scores is ever stored whole.

One program takes one head of one token. Programs cannot wait for each other, so all keys are written by one
launch before a second reads them. A kernel cannot raise either: an index out of range is masked, and gives NaN.
"""

import triton
import triton.language as tl

# Triton compiles a kernel again for each new pattern of ones and multiples of 16 in its arguments. Not for these.
_VARYING = ["table", "rows", "positions", "table_rows", "longest", "table_gap", "slots"]


@triton.jit(do_not_specialize=_VARYING)
def write_cache(qkv, keys, values, table, rows, positions, rotary_table, qkv_gap, table_rows, longest, table_gap,
                slots, D: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    """Write the rotated key and the value to the token's slot. `WIDTH` is `D`, up to a power of two."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    if (row >= 0) & (row < table_rows) & (position >= 0) & (position < longest):
        qkv += token * qkv_gap + head * 3 * D
        slot = tl.load(table + row * table_gap + position)
        if (slot >= 0) & (slot < slots):
            at = (head * slots + slot) * D + i
            tl.store(keys + at, rotated(qkv + D, i, rotary_table + position * 2 * HALF, D, HALF), i < D)
            tl.store(values + at, tl.load(qkv + 2 * D + i, i < D, 0.0), i < D)


@triton.jit(do_not_specialize=_VARYING)
def attend(qkv, keys, values, table, rows, positions, rotary_table, qkv_gap, table_rows, longest, table_gap, slots,
           out, out_gap, D: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr):  # fmt: skip
    """softmax(q . keys / sqrt(D)) . values over the row so far, `SPAN` positions at a time."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    best, denominator, output = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    if (row >= 0) & (row < table_rows) & (position >= 0) & (position < longest):
        q = (
            rotated(qkv + token * qkv_gap + head * 3 * D, i, rotary_table + position * 2 * HALF, D, HALF)
            * D**-0.5
        )
        start = 0
        while start <= position:
            past = start + tl.arange(0, SPAN)
            slot = tl.load(table + row * table_gap + past, past <= position, -1)
            found = (slot >= 0) & (slot < slots)
            at, inside = (head * slots + slot[:, None]) * D + i[None, :], found[:, None] & (i[None, :] < D)
            k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
            scores = tl.where(found, tl.sum(k.to(tl.float32) * q[None, :], 1), float("nan"))
            scores = tl.where(past <= position, scores, -float("inf"))
            before, best = best, tl.maximum(best, tl.max(scores))
            rescale = tl.exp(before - best)  # what we have summed so far was relative to the old maximum
            weights = tl.exp(scores - best)
            denominator = denominator * rescale + tl.sum(weights)
            output = output * rescale + tl.sum(weights[:, None] * v.to(tl.float32), 0)
            start += SPAN
    tl.store(out + token * out_gap + head * D + i, output / denominator, i < D)


@triton.jit
def rotated(x, i, rotary_table, D: tl.constexpr, HALF: tl.constexpr):
    """Features `i` of a query or key. Each of the first 2 * `HALF` is combined with its partner, `HALF` away."""
    first, is_rotated = i < HALF, i < 2 * HALF
    pair = tl.where(first, i, i - HALF)
    cos, sin = (
        tl.load(rotary_table + pair, is_rotated, 1.0),
        tl.load(rotary_table + HALF + pair, is_rotated, 0.0),
    )
    partner = tl.load(x + tl.where(first, i + HALF, i - HALF), is_rotated, 0.0)
    return tl.load(x + i, i < D, 0.0) * cos + tl.where(first, -partner, partner) * sin
