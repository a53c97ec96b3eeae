"""What follows the head: the best few of a row of logits, and the softmax's denominator."""

import numpy as np
from numba import njit
from numpy import ndarray as Array

from .cpu_math import exp
from .simd import LANES, largest, load, maximum, total

_RUN = 64


@njit(cache=True, _nrt=False)
def top(scores: Array, best: Array, places: Array) -> None:
    """Fill `best` with the largest scores in order. Of equal ones, the earlier comes first."""
    for i in range(len(best)):
        best[i], places[i] = -np.inf, 0
    for start in range(0, len(scores), _RUN):
        run, bar, hits = scores[start : start + _RUN], best[-1], 0
        for i in range(len(run)):  # most runs hold nothing better, and this loop has no branch
            hits += not run[i] <= bar
        for i in range(len(run) if hits else 0):
            if not run[i] <= best[-1]:
                at = len(best) - 1
                while at and best[at - 1] == best[at - 1] and not run[i] <= best[at - 1]:  # a NaN goes first
                    best[at], places[at] = best[at - 1], places[at - 1]
                    at -= 1
                best[at], places[at] = run[i], start + i


@njit(cache=True)
def logsumexp(scores: Array) -> float:
    whole = len(scores) - len(scores) % LANES
    rest = np.full(LANES, -np.inf, np.float32)
    for i in range(whole, len(scores)):
        rest[i - whole] = scores[i]
    tops = load(rest, (0,))
    for i in range(0, whole, LANES):
        tops = maximum(tops, load(scores, (i,)))
    best = largest(tops)
    denominator = exp(load(rest, (0,)) - best)
    for i in range(0, whole, LANES):
        denominator += exp(load(scores, (i,)) - best)
    return best + np.log(np.float64(total(denominator)))
