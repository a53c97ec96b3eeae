"""rotary + cache write + attention, with an online softmax: no row of scores is ever stored whole.

One program takes one head of one token. Programs cannot wait for each other, so all keys are written by one
launch before a second reads them. A kernel cannot raise either: an index out of range is masked, and gives NaN.
"""

import triton
import triton.language as tl

# Triton compiles a kernel again for each new pattern of ones and multiples of 16 in its arguments. Not for these.
_VARYING = ["table", "rows", "positions", "table_rows", "longest", "table_gap", "cells"]


@triton.jit(do_not_specialize=_VARYING)
def remember(qkv, keys, values, table, rows, positions, turns, qkv_gap, table_rows, longest, table_gap, cells,
             D: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    """Write the turned key and the value to the token's cell. `WIDTH` is `D`, up to a power of two."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    if (row >= 0) & (row < table_rows) & (position >= 0) & (position < longest):
        qkv += token * qkv_gap + head * 3 * D
        cell = tl.load(table + row * table_gap + position)
        if (cell >= 0) & (cell < cells):
            at = (head * cells + cell) * D + i
            tl.store(keys + at, rotated(qkv + D, i, turns + position * 2 * HALF, D, HALF), i < D)
            tl.store(values + at, tl.load(qkv + 2 * D + i, i < D, 0.0), i < D)


@triton.jit(do_not_specialize=_VARYING)
def attend(qkv, keys, values, table, rows, positions, turns, qkv_gap, table_rows, longest, table_gap, cells,
           out, out_gap, D: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr):  # fmt: skip
    """softmax(q . keys / sqrt(D)) . values over the row so far, `SPAN` positions at a time."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    best, mass, mixed = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    if (row >= 0) & (row < table_rows) & (position >= 0) & (position < longest):
        q = rotated(qkv + token * qkv_gap + head * 3 * D, i, turns + position * 2 * HALF, D, HALF) * D**-0.5
        start = 0
        while start <= position:
            past = start + tl.arange(0, SPAN)
            cell = tl.load(table + row * table_gap + past, past <= position, -1)
            found = (cell >= 0) & (cell < cells)
            at, inside = (head * cells + cell[:, None]) * D + i[None, :], found[:, None] & (i[None, :] < D)
            k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
            scores = tl.where(found, tl.sum(k.to(tl.float32) * q[None, :], 1), float("nan"))
            scores = tl.where(past <= position, scores, -float("inf"))
            before, best = best, tl.maximum(best, tl.max(scores))
            fade = tl.exp(before - best)  # what we have summed so far was relative to the old maximum
            weights = tl.exp(scores - best)
            mass = mass * fade + tl.sum(weights)
            mixed = mixed * fade + tl.sum(weights[:, None] * v.to(tl.float32), 0)
            start += SPAN
    tl.store(out + token * out_gap + head * D + i, mixed / mass, i < D)


@triton.jit
def rotated(x, i, turns, D: tl.constexpr, HALF: tl.constexpr):
    """Features `i` of a query or key. Each of the first 2 * `HALF` is mixed with its partner, `HALF` away."""
    first, turned = i < HALF, i < 2 * HALF
    pair = tl.where(first, i, i - HALF)
    cos, sin = tl.load(turns + pair, turned, 1.0), tl.load(turns + HALF + pair, turned, 0.0)
    partner = tl.load(x + tl.where(first, i + HALF, i - HALF), turned, 0.0)
    return tl.load(x + i, i < D, 0.0) * cos + tl.where(first, -partner, partner) * sin
