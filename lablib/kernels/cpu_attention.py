"""rotary + cache write + attention, with an online softmax: no row of scores is ever stored whole."""

import numpy as np
from numba import njit, prange
from numpy import float32
from numpy import ndarray as Array

from .cpu_math import exp
from .simd import (
    LANES,
    UNROLL,
    function,
    get,
    inline,
    largest,
    load,
    prefetch,
    put,
    scratch,
    splat,
    store,
    total,
)

SPAN = 64  # positions between two updates of the running softmax


@inline
def rotate(x: Array, rotary_table: Array) -> None:
    half = rotary_table.shape[1]
    for i in range(half):
        a, b, cos, sin = x[i], x[i + half], rotary_table[0, i], rotary_table[1, i]
        x[i], x[i + half] = a * cos - b * sin, b * cos + a * sin


@function
def attend(q: Array, keys: Array, values: Array, slots: Array, weights: Array, output: Array) -> None:
    """softmax(q . keys) . values into `output`, over the given `slots` of one head."""
    d, sums = len(q), scratch(4)
    whole, best, denominator = d - d % LANES, float32(-np.inf), splat(0)
    for i in range(d):
        output[i] = 0
    for start in range(0, len(slots), SPAN):
        span, before = slots[start : start + SPAN], best
        for j in range(len(span)):
            products = splat(0)
            for i in range(0, whole, LANES):
                products += load(q, (i,)) * load(keys, (span[j], i))
            weights[j] = total(products)
            for i in range(whole, d):
                weights[j] += q[i] * get(keys, (span[j], i))
            best = max(best, weights[j])
            for i in range(0, d, UNROLL * LANES):  # memory works on what comes next while we do the sums
                prefetch(values, (span[j], i))
                prefetch(keys, (span[j] + 16, i))
        for j in range(len(span), SPAN):
            weights[j] = -np.inf
        rescale = exp(splat(before - best))  # what we have summed so far was relative to the old maximum
        denominator *= rescale
        for j in range(0, len(span), LANES):
            store(weights, (j,), exp(load(weights, (j,)) - best))
            denominator += load(weights, (j,))
        for i in range(0, whole, LANES):
            sums[0], sums[1], sums[2], sums[3] = load(output, (i,)) * rescale, splat(0), splat(0), splat(0)
            for j in range(0, len(span), 4):  # four sums, so that none waits for the one before
                for s in range(4):
                    sums[s] += get(weights, (j + s,)) * load(values, (span[min(j + s, len(span) - 1)], i))
            store(output, (i,), sums[0] + sums[1] + sums[2] + sums[3])
        for i in range(whole, d):
            output[i] *= largest(rescale)
            for j in range(len(span)):
                output[i] += weights[j] * get(values, (span[j], i))
    for i in range(d):
        output[i] /= total(denominator)


@function
def one_head(
    head: int,
    qkv: Array,
    keys: Array,
    values: Array,
    table: Array,
    rows: Array,
    positions: Array,
    rotary_table: Array,
    out: Array,
    work: Array,
) -> None:
    d, scale = keys.shape[1], float32(keys.shape[1] ** -0.5)
    q, k, output, weights = work[:d], work[d : 2 * d], work[2 * d : 3 * d], work[3 * d :]
    for token in range(len(qkv)):
        slots = table[rows[token], : positions[token] + 1]
        for i in range(d):
            q[i] = get(qkv, (token, 3 * head * d + i)) * scale
            k[i] = get(qkv, (token, (3 * head + 1) * d + i))
        rotate(q, rotary_table[positions[token]])
        rotate(k, rotary_table[positions[token]])
        for i in range(d):
            put(keys, (slots[-1], i), k[i])
            put(values, (slots[-1], i), get(qkv, (token, (3 * head + 2) * d + i)))
        attend(q, keys, values, slots, weights, output)
        for i in range(d):
            put(out, (token, head * d + i), output[i])


@njit
def check_indices(table: Array, rows: Array, positions: Array, slots: int) -> None:
    for token in range(len(rows)):
        if not (0 <= rows[token] < table.shape[0] and 0 <= positions[token] < table.shape[1]):
            raise IndexError("a token's row or position is outside the cache's table")
        bad: bool | np.bool_ = False
        for position in range(positions[token] + 1):
            bad |= np.uint32(table[rows[token], position]) >= slots
        if bad:
            raise IndexError("the cache's table points outside the cache")


@njit(parallel=True, cache=True)
def attention(
    qkv: Array,
    keys: Array,
    values: Array,
    table: Array,
    rows: Array,
    positions: Array,
    rotary_table: Array,
    out: Array,
    work: Array,
) -> None:
    """Heads share nothing, so each thread takes some. A row's tokens must come in order."""
    check_indices(table, rows, positions, keys.shape[1])
    for h in prange(len(keys)):
        one_head(np.int64(h), qkv, keys[h], values[h], table, rows, positions, rotary_table, out, work[h])
