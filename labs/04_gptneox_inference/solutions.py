"""One answer to each of lab 04's exercises, and at the end the mistakes that the checker must catch."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from lablib import comm


def attend_one(q, k, v, keys, values, mesh):
    keys = torch.cat([keys, k[:, None]], 1)
    values = torch.cat([values, v[:, None]], 1)
    scores = keys @ q[..., None] / math.sqrt(q.shape[1])  # [heads, tokens, 1]
    return (scores.softmax(1) * values).sum(1)


def tokens_per_second(weights, cache, batch, read_rate, peak):
    reading = (2 * weights + batch * cache) / read_rate
    arithmetic = 2 * weights * batch / peak
    return batch / max(reading, arithmetic)


def gated_kernel(x, gate, up, out):
    squares = 0.0
    for k in range(len(x)):
        squares += x[k] * x[k]
    scale = math.sqrt(len(x) / squares)
    for i in range(len(out)):
        a = 0.0
        b = 0.0
        for k in range(len(x)):
            a += gate[i, k] * x[k]
            b += up[i, k] * x[k]
        out[i] = max(a * scale, 0.0) * b * scale


def to_int8(weights):
    largest = max(abs(weight) for weight in weights)
    scale = largest / 127 if largest > 0 else 1.0
    return [round(weight / scale) for weight in weights], scale


def nucleus(probabilities, p):
    kept = [0.0] * len(probabilities)
    for i in sorted(range(len(kept)), key=lambda i: -probabilities[i]):
        if sum(kept) < p:
            kept[i] = probabilities[i]
    return [probability / sum(kept) for probability in kept]


def beam_step(totals, log_probs):
    pairs = [(parent, token) for parent, row in enumerate(log_probs) for token in range(len(row))]
    return sorted(pairs, key=lambda pair: -totals[pair[0]] - log_probs[pair[0]][pair[1]])[: len(totals)]


def split_argmax(logits, mesh):
    best, place = logits.max(1)
    winning = best == comm.all_reduce(best, mesh[0], op="max")
    return comm.all_reduce((place + mesh[0].index * logits.shape[1]) * winning, mesh[0], op="max")


def stage_sizes(layers, stages, head):
    sizes = [1] * stages
    for _ in range(layers - stages):
        loads = [*sizes[:-1], sizes[-1] + head]
        sizes[loads.index(min(loads))] += 1
    return sizes


def _fused(q, k, v, keys, values, mesh):
    keys, values = torch.cat([keys, k[:, None]], 1), torch.cat([values, v[:, None]], 1)
    return F.scaled_dot_product_attention(q[:, None], keys, values)[:, 0]


def _with_temporaries(x, gate, up, out):
    normed = x / np.sqrt(np.mean(x * x))
    for i in range(len(out)):
        out[i] = max((gate[i] * normed).sum(), 0) * (up[i] * normed).sum()


def _without_the_norm(x, gate, up, out):
    for i in range(len(out)):
        a = b = 0.0
        for k in range(len(x)):
            a, b = a + gate[i, k] * x[k], b + up[i, k] * x[k]
        out[i] = max(a, 0.0) * b


def _truncated(weights):
    scale = to_int8(weights)[1]
    return [int(weight / scale) for weight in weights], scale


MISTAKES = {
    "attend_one": [
        (_fused, "borrows scaled_dot_product_attention"),
        (lambda q, *others: attend_one(2 * q, *others), "not divided by sqrt(d)"),
        (
            lambda q, k, v, ks, vs, mesh: attend_one(q, ks[:, 0], vs[:, 0], ks[:, 1:], vs[:, 1:], mesh),
            "does not attend to itself",
        ),
    ],
    "tokens_per_second": [
        (lambda w, cache, b, *roofs: tokens_per_second(w, cache / b, b, *roofs), "allows fewer")
    ],
    "gated_kernel": [(_with_temporaries, "temporary array"), (_without_the_norm, "The norm is missing")],
    "to_int8": [
        (lambda ws: to_int8(ws) if any(ws) else ([0] * len(ws), math.nan), "finite"),
        (_truncated, "is off by"),
    ],
    "nucleus": [
        (lambda ps, p: ps.sort(reverse=True) or nucleus(ps, p), "the tokens that stay"),
        (lambda ps, p: nucleus(ps, p + 1e-9), "the fewest that reach p"),
        (lambda ps, p: [a * (b > 0) for a, b in zip(ps, nucleus(ps, p))], "add up to 1"),
    ],
    "beam_step": [
        (lambda totals, log_probs: beam_step(totals, log_probs)[::-1], "wrong order"),
        (lambda totals, log_probs: [(t, b) for b, t in beam_step(totals, log_probs)], "the beam comes first"),
        (lambda totals, log_probs: beam_step([0] * len(totals), log_probs), "the best are"),
    ],
    "split_argmax": [
        (lambda logits, mesh: split_argmax(logits.relu(), mesh), "all below zero"),
        (lambda logits, mesh: comm.all_gather(logits, mesh[0], dim=1).argmax(1), "the budget is"),
    ],
    "stage_sizes": [(lambda layers, stages, head: stage_sizes(layers, stages, 0), "is possible")],
}
