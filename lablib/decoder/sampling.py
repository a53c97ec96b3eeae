"""From one row of logits to one token: penalties, then filters, then a draw."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..kernels.reference import Kernels
from .request import Options

Bits = TypeVar("Bits", int, np.ndarray)  # a number of 64 bits, or an array of them
_LOW_64_BITS = 2**64 - 1


def penalise(scores: Tensor, prompt: list[int], tokens: Sequence[int], options: Options) -> None:
    """Lower the scores of tokens that the row already has, and rule out those that may not come next. In place."""
    history = [*prompt, *tokens]
    penalty = options.repetition_penalty
    if penalty != 1:
        seen = torch.tensor(history, device=scores.device)
        old = scores[seen]
        scores[seen] = torch.where(old < 0, old * penalty, old / penalty)
    banned = []
    for word in options.bad_words_ids:
        is_end_token = len(word) == 1 and word[0] in options.eos_token_id  # transformers never bans that
        if not is_end_token and ends_with(history, word[:-1]):
            banned.append(word[-1])
    if len(tokens) < options.min_new_tokens:
        banned += options.eos_token_id
    if banned:
        scores[banned] = -math.inf


def distribution(logits: Tensor, options: Options, kernels: Kernels) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that survive temperature, top-k and top-p, and their log-probabilities."""
    if 0 < options.top_k < len(logits):  # temperature keeps the order, so top-k can go first
        scores, ids = kernels.top(logits, options.top_k)
    else:
        scores = logits.float().cpu().numpy()
        ids = np.argsort(-scores) if options.top_p < 1 else np.arange(len(scores))  # only top-p needs a sort
        scores = scores[ids]
    log_probs = _log_softmax(scores.astype(np.float64) / options.temperature)
    if options.top_p < 1:  # keep the fewest tokens that add up to top_p; they are sorted, best first
        cumulative = np.exp(log_probs).cumsum()
        kept = 1 + np.searchsorted(cumulative, options.top_p)
        ids = ids[:kept]
        log_probs = _log_softmax(log_probs[:kept])
    return ids, log_probs


def draw(ids: np.ndarray, log_probs: np.ndarray, seed: int, step: int) -> int:
    """Gumbel-max: the largest of log-probability plus Gumbel noise is a fair draw. Returns its index in `ids`.

    A token's noise depends only on the seed, the step and its id. So rounding can change the winner only
    in a near tie, and neither the batch nor the mesh has a say.
    """
    uniform = _uniform(ids, seed, step)
    noise = -np.log(-np.log(uniform))
    return int(np.argmax(log_probs + noise))


def ends_with(history: Sequence[int], tail: tuple[int, ...]) -> bool:
    if not tail:
        return True
    return tuple(history[-len(tail) :]) == tail


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    best = scores.max()
    if not np.isfinite(best):
        return np.full_like(scores, np.nan)  # the search reports it, on every rank
    shifted = scores - best
    return shifted - np.log(np.exp(shifted).sum())


def _uniform(ids: np.ndarray, seed: int, step: int) -> np.ndarray:
    """For each id, a number strictly between 0 and 1 that looks random: a hash of the seed, the step and the id."""
    key = _hash(_hash(seed % 2**64) ^ step)
    spread_ids = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = _hash(spread_ids + np.uint64(key))
    top_52_bits = bits >> np.uint64(12)  # as many as a float64 holds
    return (top_52_bits + 0.5) / 2**52


def _hash(x: Bits) -> Bits:
    """SplitMix64's finaliser: changing one bit of `x` flips about half the bits of the result."""
    x = x ^ (x >> 30)
    x = (x * 0xBF58476D1CE4E5B9) & _LOW_64_BITS
    x = x ^ (x >> 27)
    x = (x * 0x94D049BB133111EB) & _LOW_64_BITS
    return x ^ (x >> 31)
