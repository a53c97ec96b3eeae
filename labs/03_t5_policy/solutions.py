"""One answer to each of lab 03's exercises, and at the end the mistakes that the checker must catch."""

import torch
import torch.nn.functional as F

from lablib import Mesh, Policy, T5Masks, comm, patterns, policy_for, rules


def all_reduces(encoder, decoder, gated):
    rows = 2 * encoder + 3 * decoder
    columns = 3 * (encoder + 2 * decoder) + (1 + gated) * (encoder + decoder)
    return rows + 2, columns + 1  # two embeddings going forward, and the head going back


def cross_attention(x, memory, q, k, v, o, mesh):
    x, memory = (patterns.identity_fwd_allreduce_bwd(t, mesh[0]) for t in (x, memory))  # k and v share one
    queries, keys, values = (
        F.linear(rows, weight).unflatten(1, (-1, 2)).transpose(0, 1)
        for rows, weight in ((x, q), (memory, k), (memory, v))
    )
    mixed = ((queries @ keys.mT).softmax(-1) @ values).transpose(0, 1).flatten(1)
    return patterns.allreduce_fwd_identity_bwd(F.linear(mixed, o), mesh[0])


def plan_reads(saved, wanted):
    reads = []
    for file, (start, stop) in enumerate(saved):
        first, last = max(start, wanted[0]), min(stop, wanted[1])
        if first < last:
            reads.append((file, first - start, last - start))
    return reads


def whole_norm(split, whole, mesh):
    return (comm.all_reduce(split.square().sum(), mesh[0]) + whole.square().sum()).sqrt()


def dense_masks(source, target):
    s, t = torch.arange(4) >= source, torch.arange(3) >= target  # True at padding
    future = torch.ones(3, 3).triu(1).bool()
    return s[:, None] | s, t[:, None] | t | future, t[:, None] | s


def stage_backward(blocks, x, memory, grad_y, grad_memory):
    blocks(x.requires_grad_(), memory.requires_grad_()).backward(grad_y)
    return x.grad, memory.grad + grad_memory


def bert_blocks():
    by_heads = rules.Column(heads="num_attention_heads")
    return Policy({
        "*.attention.self.query": by_heads,
        "*.attention.self.key": by_heads,
        "*.attention.self.value": by_heads,
        "*.intermediate.dense": rules.Column(),
        "*.output.dense": rules.Row(),
        "*.attention.output.dense": rules.Row(heads="num_attention_heads"),  # the later pattern wins
    })  # fmt: skip


def bert_for_training():
    # The other dropouts act on whole tensors, which is what a dropout with no rule is taken to do.
    return bert_blocks() | {
        "*.word_embeddings": rules.Vocab(),
        "*.attention.self": rules.Attention(dropout="dropout.p"),
    }


def _previewed(encoder, decoder, gated):
    from transformers import T5Config, T5ForConditionalGeneration

    kind = "gated-gelu" if gated else "relu"
    config = T5Config(num_layers=encoder, num_decoder_layers=decoder, feed_forward_proj=kind)
    with torch.device("meta"):
        model = T5ForConditionalGeneration(config)
    preview = policy_for(model).preview(model, Mesh(tp=2))
    return preview.forward["all_reduce"], preview.backward["all_reduce"]


def _memory_twice(x, memory, q, k, v, o, mesh):
    queries, keys, values = (
        F.linear(patterns.identity_fwd_allreduce_bwd(rows, mesh[0]), weight)
        .unflatten(1, (-1, 2))
        .transpose(0, 1)
        for rows, weight in ((x, q), (memory, k), (memory, v))
    )
    mixed = ((queries @ keys.mT).softmax(-1) @ values).transpose(0, 1).flatten(1)
    return patterns.allreduce_fwd_identity_bwd(F.linear(mixed, o), mesh[0])


def _not_causal(source, target):
    encoder, _, cross = dense_masks(source, target)
    t = torch.arange(3) >= target
    return encoder, t[:, None] | t, cross


GATHERED = {"*.intermediate.dense": rules.Column(gather_output=True)}

# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "all_reduces": [
        (_previewed, "borrows policy_for"),
        (lambda e, d, gated: (2 * e + 3 * d, 0), "the forward pass takes"),
        (lambda e, d, gated: (2 * e + 3 * d + 2,) * 2, "the backward pass takes"),
    ],
    "cross_attention": [(_memory_twice, "the answer is right, but")],
    "plan_reads": [
        (lambda saved, wanted: [(file, 0, b - a) for file, (a, b) in enumerate(saved)], "that reads rows"),
        (
            lambda saved, wanted: [(f, a, wanted[1] - saved[f][0]) for f, a, _ in plan_reads(saved, wanted)],
            "stop at its end",
        ),
        (
            lambda saved, wanted: [(f - len(saved), a, b) for f, a, b in plan_reads(saved, wanted)],
            "no file -2",
        ),
        (lambda saved, wanted: [*plan_reads(saved, wanted), (0, 0, 0)], "reads none of them"),
    ],
    "whole_norm": [
        (lambda split, whole, mesh: whole_norm(split, whole, mesh) ** 2, "square root is missing"),
        (
            lambda split, whole, mesh: comm.all_reduce(
                split.square().sum() + whole.square().sum(), mesh[0]
            ).sqrt(),
            "counted once for each rank",
        ),
    ],
    "dense_masks": [
        (
            lambda source, target: [mask[0, 0] for mask in T5Masks.from_lengths([source, 4], [target, 3])],
            "borrows T5Masks.from_lengths",
        ),
        (lambda source, target: [~mask for mask in dense_masks(source, target)], "inside out"),
        (_not_causal, "should hide key 1 for query 0"),
    ],
    "stage_backward": [
        (lambda f, x, memory, grad_y, _: (x.grad, memory.grad), "no gradient reaches x"),
        (
            lambda f, x, memory, grad_y, _: stage_backward(f, x, memory, grad_y, 0),
            "what the later stages sent",
        ),
    ],
    "bert_blocks": [
        (
            lambda: {f"encoder.{pattern}": rule for pattern, rule in bert_blocks().items()},
            "does not start with *",
        ),
        (lambda: dict(list(bert_blocks().items())[:3]), "is still whole"),
        (lambda: dict(list(bert_blocks().items())[:5]), "in the middle of a head"),
        (lambda: bert_blocks() | GATHERED, "the budget is"),
    ],
    "bert_for_training": [
        (lambda: bert_blocks() | {"*.word_embeddings": rules.Vocab()}, "get the same dropout mask"),
        (lambda: bert_for_training() | {"*.output.dropout": rules.Dropout(split=True)}, "outputs differ"),
    ],
}
