"""From one row of logits to one token."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.reference import Kernels
from .options import Options


def penalise(scores: Tensor, prompt: list[int], tokens: Sequence[int], options: Options) -> None:
    """In place: lower the tokens that the row already has, and rule out those that may not come next."""
    history, penalty = [*prompt, *tokens], options.repetition_penalty
    if penalty != 1:
        seen = torch.tensor(history, device=scores.device)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    banned = []
    for word in options.bad_words_ids:
        is_end_token = len(word) == 1 and word[0] in options.eos_token_id  # transformers never bans that
        if not is_end_token and ends_with(history, word[:-1]):
            banned.append(word[-1])
    if len(tokens) < options.min_new_tokens:
        banned += options.eos_token_id
    if banned:
        scores[banned] = -math.inf


def ends_with(history: Sequence[int], tail: tuple[int, ...]) -> bool:
    return not tail or tuple(history[-len(tail) :]) == tail


def distribution(logits: Tensor, options: Options, kernels: Kernels) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that survive temperature, top-k and top-p, in that order, and their log-probabilities."""
    if 0 < options.top_k < len(logits):
        scores, ids = kernels.top(logits, options.top_k)
    else:
        scores = logits.float().cpu().numpy()
        ids = np.argsort(-scores) if options.top_p < 1 else np.arange(len(scores))
        scores = scores[ids]
    log_probs = _normalised(scores.astype(np.float64) / options.temperature)
    if options.top_p < 1:  # the fewest that add up to top_p; they are sorted, best first
        kept = 1 + np.searchsorted(np.exp(log_probs).cumsum(), options.top_p)
        ids, log_probs = ids[:kept], _normalised(log_probs[:kept])
    return ids, log_probs


def draw(ids: np.ndarray, log_probs: np.ndarray, seed: int, step: int) -> int:
    """Gumbel-max: the largest of log-probability plus noise is a fair draw. Returns its place in `ids`.

    A token's noise depends only on the seed, the step and its id. So rounding can change the winner only
    in a near tie, and neither the batch nor the mesh has a say.
    """
    key = _scramble(_scramble(seed % 2**64) ^ step)
    bits = _scramble(ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return int(np.argmax(log_probs - np.log(-np.log(uniform))))


def _scramble(x: Any) -> Any:
    """SplitMix64's finaliser, for an int or an array of uint64: each bit of `x` flips half of the result."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & 0xFFFFFFFFFFFFFFFF
    x = (x ^ x >> 27) * 0x94D049BB133111EB & 0xFFFFFFFFFFFFFFFF
    return x ^ x >> 31


def _normalised(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(best := scores.max()):
        return np.full_like(scores, np.nan)  # the search reports it, on every rank
    return (shifted := scores - best) - np.log(np.exp(shifted).sum())
