"""One answer to each of lab 02's exercises, and at the end the mistakes that the checker must catch."""

import math
from collections import Counter

import torch
import torch.nn.functional as F

from lablib import Schedule, comm, patterns, vocab_parallel_cross_entropy


def row_linear(x, weight, bias, mesh):
    return patterns.allreduce_fwd_identity_bwd(F.linear(x, weight), mesh[0]) + bias


def gated_mlp(x, gate, up, down, mesh):
    x = patterns.identity_fwd_allreduce_bwd(x, mesh[0])  # once, for both column layers
    hidden = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return patterns.allreduce_fwd_identity_bwd(F.linear(hidden, down), mesh[0])


def split_lookup(ids, table, mesh):
    local = ids - mesh[0].index * len(table)
    mine = (local >= 0) & (local < len(table))
    return patterns.allreduce_fwd_identity_bwd(table[local * mine] * mine[:, None], mesh[0])


def split_loss(logits, target, mesh):
    axis, width = mesh[0], logits.shape[1]
    z = logits - comm.all_reduce(logits.amax(1, keepdim=True), axis, op="max")
    local = target - axis.index * width
    mine = (local >= 0) & (local < width)
    at_target = z.gather(1, (local * mine)[:, None])[:, 0] * mine
    total, at_target = patterns.allreduce_fwd_identity_bwd(torch.stack([z.exp().sum(1), at_target]), axis)
    return total.log() - at_target


def mask_seeds(dp, tp, split):
    return [[d * tp + (t if split else 0) for t in range(tp)] for d in range(dp)]


def sequence_parallel_block(x, gain, up, down, mesh):
    axis = mesh[0]
    normed = F.rms_norm(x, (4,), patterns.identity_fwd_allreduce_bwd(gain, axis))
    every_token = patterns.gather_fwd_reducescatter_bwd(normed, axis, dim=0)
    partial = F.linear(F.linear(every_token, up).relu(), down)
    return x + patterns.reducescatter_fwd_gather_bwd(partial, axis, dim=0)


def sharded_update(weights, grad, mesh):
    axis = mesh[0]
    mean = comm.reduce_scatter(grad, axis) / axis.size
    return comm.all_gather(weights.chunk(axis.size)[axis.index] - 0.1 * mean.sign(), axis)


def zero3_linear(x, weight, mesh):
    return F.linear(x, patterns.gather_fwd_reducescatter_bwd(weight, mesh[0], dim=0))


def microbatches_needed(stages, bubble):
    return max(1, math.ceil((stages - 1) * (1 - bubble) / bubble))


def lean_schedule(stages, microbatches):
    rows = []
    for rank in range(stages):
        warmup, row = min(stages - rank - 1, microbatches), []
        for m in range(microbatches + warmup):
            if m < microbatches:
                row.append(f"F{m}")
            if m >= warmup:
                row.append(f"B{m - warmup}")
        rows.append(" ".join(row))
    return rows


def attend_to_split_keys(q, k, v, mesh):
    scores = q @ k.T
    weights = (scores - comm.all_reduce(scores.amax(1, keepdim=True), mesh[0], op="max")).exp()
    return comm.all_reduce(weights @ v, mesh[0]) / comm.all_reduce(weights.sum(1, keepdim=True), mesh[0])


def sliding_window(q, k, v, mesh):
    axis, own = mesh[0], torch.stack([k, v])
    right, left = (axis.index + 1) % axis.size, (axis.index - 1) % axis.size
    k, v = torch.cat([comm.send_recv(own[:, -3:], axis, dst=right, src=left), own], 1)
    places = torch.arange(-3, len(q), device=q.device) + axis.index * len(q)
    behind = places[3:, None] - places
    return (q @ k.T).masked_fill((behind < 0) | (behind > 3) | (places < 0), -torch.inf).softmax(-1) @ v


def seats(chosen, capacity):
    queues, rows = Counter(), []
    for expert in chosen:
        rows.append(expert * capacity + queues[expert] if queues[expert] < capacity else None)
        queues[expert] += 1
    return rows


def lookup_by_dispatch(ids, table, mesh):
    axis, homes = mesh[0], ids // len(table)
    order, counts = homes.argsort(), homes.bincount(minlength=axis.size)
    sends, receives = counts.tolist(), comm.all_to_all(counts, axis).tolist()
    asked = comm.all_to_all(ids[order], axis, split_sizes=sends, cat_sizes=receives)
    rows = patterns.all2all_fwd_all2all_bwd(
        table[asked % len(table)], axis, shard_dim=0, shard_sizes=receives, gather_dim=0, gather_sizes=sends
    )
    return rows[order.argsort()]


def normed_heads(x, weight, gain, mesh):
    x = patterns.identity_fwd_allreduce_bwd(x, mesh[0])
    gain = patterns.identity_fwd_allreduce_bwd(gain, mesh[0])  # each rank uses it on different heads
    heads = F.linear(x, weight).unflatten(1, (-1, 4))
    return F.rms_norm(heads, (4,), gain)


def residual_mlp(x, up, down, bias, mesh):
    shared = patterns.identity_fwd_allreduce_bwd(x, mesh[0])  # not for the residual: its gradient is whole
    hidden = F.gelu(F.linear(shared, up))
    return x + patterns.allreduce_fwd_identity_bwd(F.linear(hidden, down), mesh[0]) + bias  # after the sum


def normed_features(x, weight, gain, mesh):
    axis = mesh[0]
    y = F.linear(patterns.identity_fwd_allreduce_bwd(x, axis), weight)
    mean_square = patterns.allreduce_fwd_identity_bwd(y.square().mean(1, keepdim=True), axis) / axis.size
    mean_square = patterns.identity_fwd_allreduce_bwd(mean_square, axis)  # each rank norms different features
    return y / mean_square.sqrt() * gain


def _two_column_layers(x, gate, up, down, mesh):
    a, b = (F.linear(patterns.identity_fwd_allreduce_bwd(x, mesh[0]), w) for w in (gate, up))
    return patterns.allreduce_fwd_identity_bwd(F.linear(F.silu(a) * b, down), mesh[0])


def _gain_not_summed(x, gain, up, down, mesh):
    every_token = patterns.gather_fwd_reducescatter_bwd(F.rms_norm(x, (4,), gain), mesh[0], dim=0)
    return x + patterns.reducescatter_fwd_gather_bwd(
        F.linear(F.linear(every_token, up).relu(), down), mesh[0], dim=0
    )


def _one_id_too_many(ids, table, mesh):
    local = ids - mesh[0].index * len(table)
    mine = (local >= 0) & (local <= len(table))
    return patterns.allreduce_fwd_identity_bwd(table[local.clamp(0, 2)] * mine[:, None], mesh[0])


def _gathered_loss(logits, target, mesh):
    return F.cross_entropy(patterns.gather_fwd_split_bwd(logits, mesh[0], dim=1), target, reduction="none")


def _gpipe(stages, microbatches):
    return [" ".join(f"{kind}{m}" for kind in "FB" for m in range(microbatches))] * stages


def _gathered_keys(q, k, v, mesh):
    return (q @ comm.all_gather(k, mesh[0]).T).softmax(-1) @ comm.all_gather(v, mesh[0])


def _own_band_only(q, k, v, mesh):
    return F.scaled_dot_product_attention(q, k, v, q.new_ones(8, 8).tril().triu(-3).bool(), scale=1)


def _planted_heads(x, weight, gain, mesh):
    x = patterns.identity_fwd_allreduce_bwd(x, mesh[0])
    return F.rms_norm(F.linear(x, weight).unflatten(1, (-1, 4)), (4,), gain)


def _planted_mlp(x, up, down, bias, mesh):
    x = patterns.identity_fwd_allreduce_bwd(x, mesh[0])
    return x + patterns.allreduce_fwd_identity_bwd(F.linear(F.gelu(F.linear(x, up)), down, bias), mesh[0])


def _bias_shared_out(x, up, down, bias, mesh):
    hidden = F.gelu(F.linear(patterns.identity_fwd_allreduce_bwd(x, mesh[0]), up))
    return x + patterns.allreduce_fwd_identity_bwd(F.linear(hidden, down, bias / 4), mesh[0])


def _planted_features(x, weight, gain, mesh):
    y = F.linear(patterns.identity_fwd_allreduce_bwd(x, mesh[0]), weight)
    return y / patterns.allreduce_fwd_identity_bwd(y.square().mean(1, keepdim=True), mesh[0]).sqrt() * gain


def _gathered_features(x, weight, gain, mesh):
    y = F.linear(patterns.identity_fwd_allreduce_bwd(x, mesh[0]), weight)
    every_feature = patterns.gather_fwd_reducescatter_bwd(y, mesh[0], dim=1, sizes=[6] * 4)
    return y / every_feature.square().mean(1, keepdim=True).sqrt() * gain


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "row_linear": [
        (lambda x, w, b, mesh: row_linear(x, w, 0 * b, mesh), "never added"),
        (lambda x, w, b, mesh: row_linear(x, w, 4 * b, mesh), "as if a bias were counted"),
    ],
    "gated_mlp": [(_two_column_layers, "the answer is right, but")],
    "split_lookup": [
        (_one_id_too_many, "your result"),
        (lambda ids, table, mesh: patterns.gather_fwd_split_bwd(table, mesh[0], dim=0)[ids], "allows only"),
    ],
    "split_loss": [
        (_gathered_loss, "and the budget is 3,240"),
        (
            lambda z, target, mesh: vocab_parallel_cross_entropy(z, target, mesh[0], reduction="none"),
            "borrows vocab_parallel_cross_entropy",
        ),
    ],
    "mask_seeds": [
        (lambda dp, tp, split: mask_seeds(dp + 1, tp, split), "one for each replica"),
        (
            lambda dp, tp, split: [[10 * d + t * split for t in range(tp)] for d in range(dp)],
            "must not share",
        ),
        (
            lambda dp, tp, split: [[d + t * split for t in range(tp)] for d in range(dp)],
            "must not share a mask",
        ),
        (lambda dp, tp, split: mask_seeds(dp, tp, True), "must share a mask"),
    ],
    "sequence_parallel_block": [(_gain_not_summed, "the gradient of gain on rank 0 is only one term")],
    "sharded_update": [
        (lambda w, grad, mesh: w - 0.1 * comm.all_reduce(grad, mesh[0]).sign(), "calls all_reduce")
    ],
    "zero3_linear": [
        (
            lambda x, w, mesh: F.linear(x, patterns.gather_fwd_split_bwd(w, mesh[0], dim=0)),
            "gradient of weight",
        )
    ],
    "microbatches_needed": [
        (lambda stages, bubble: microbatches_needed(stages, bubble) + 1, "9 would do"),
        (lambda stages, bubble: int((stages - 1) * (1 - bubble) / bubble) + 1, "just that size is allowed"),
        (lambda stages, bubble: max(1, round((stages - 1) * (1 - bubble) / bubble)), "round down"),
        (lambda stages, bubble: max(1, (stages - 1) * (1 - bubble) / bubble), "a whole number"),
        (
            lambda stages, bubble: next(
                m for m in range(1, 99) if Schedule.gpipe(stages, m).simulate().bubble <= bubble
            ),
            "borrows Schedule.gpipe",
        ),
        (lambda stages, bubble: math.ceil(stages / bubble), "would do"),
    ],
    "lean_schedule": [
        (
            lambda stages, m: [" ".join(map(str, row)) for row in Schedule.one_f_one_b(stages, m).rows],
            "borrows Schedule.one_f_one_b",
        ),
        (lambda stages, m: lean_schedule(stages, m)[::-1], "would deadlock"),
        (_gpipe, "microbatches at once"),
        (lambda stages, m: [" ".join(f"F{i} B{i}" for i in range(m))] * stages, "its bubble is"),
    ],
    "attend_to_split_keys": [
        (lambda q, k, v, mesh: comm.all_reduce((q @ k.T).softmax(-1) @ v, mesh[0], op="mean"), "your result"),
        (_gathered_keys, "and the budget is 216"),
    ],
    "sliding_window": [(_own_band_only, "on rank 1")],
    "seats": [
        (lambda chosen, capacity: chosen.sort() or seats(chosen, capacity), "ahead of it"),
        (
            lambda chosen, capacity: [e * capacity + chosen[:i].count(e) for i, e in enumerate(chosen)],
            "ahead of it",
        ),
    ],
    "lookup_by_dispatch": [
        (lambda ids, table, mesh: lookup_by_dispatch(ids.sort().values, table, mesh), "your result"),
        (
            lambda ids, table, mesh: patterns.gather_fwd_reducescatter_bwd(table, mesh[0], dim=0)[ids],
            "allows only",
        ),
    ],
    "normed_heads": [
        (_planted_heads, "the gradient of gain on rank 0 is only one term"),
        (
            lambda x, w, gain, mesh: _planted_heads(x, w, comm.all_reduce(gain, mesh[0], op="mean"), mesh),
            "no gradient reaches gain",
        ),
        (
            lambda x, w, gain, mesh: normed_heads(
                x, patterns.identity_fwd_allreduce_bwd(w, mesh[0]), gain, mesh
            ),
            "the gradient of weight",
        ),
    ],
    "residual_mlp": [
        (_planted_mlp, "as if a bias were counted"),
        (lambda x, up, down, b, mesh: _planted_mlp(x, up, down, None, mesh) + b, "the gradient of x"),
        (_bias_shared_out, "the gradient of bias on rank 0 is 4 times too small"),
    ],
    "normed_features": [
        (_planted_features, "2 times too small"),
        (lambda x, w, gain, mesh: 2 * _planted_features(x, w, gain, mesh), "the values are right, but"),
        (_gathered_features, "the answer is right, but"),
    ],
}
