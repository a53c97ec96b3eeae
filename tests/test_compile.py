"""torch.compile steps around every message, and the results are those of eager mode."""

import copy
import functools
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_grads, randn, seeded, tiny_neox, token_ids
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lablib import (
    Mesh,
    ParallelDropout,
    RandomStream,
    VocabParallelEmbedding,
    comm,
    parallelize,
    patterns,
    rank,
    rules,
    shard_batch,
    trace,
    vocab_parallel_cross_entropy,
)


@pytest.fixture(params=["eager", pytest.param("inductor", marks=pytest.mark.full)])
def compiled(request):
    return functools.partial(compile_afresh, backend=request.param)


def compile_afresh(function, backend):
    torch.compiler.reset()
    return torch.compile(function, backend=backend)


def one_way(x, axis):
    if axis.index:
        return comm.recv(x, axis, 0)
    comm.send(x, axis, 1)
    return x


def traced_inside(x, axis):
    with trace(), comm.shared_memory(False):
        return comm.all_reduce(x.cos(), axis)


CALLS = [
    lambda x, axis: comm.all_reduce(x, axis, op="mean"),
    lambda x, axis: comm.all_gather(x, axis, dim=1),
    comm.reduce_scatter,
    comm.all_to_all,
    comm.broadcast,
    lambda x, axis: comm.send_recv(x, axis, dst=1 - axis.index, src=1 - axis.index),
    lambda x, axis: comm.barrier(axis) or x,
    one_way,
    traced_inside,
    patterns.allreduce_fwd_identity_bwd,
    patterns.identity_fwd_allreduce_bwd,
    patterns.zero_fwd_identity_bwd,
    lambda x, axis: patterns.gather_fwd_split_bwd(x[axis.index :], axis, dim=0),
    lambda x, axis: patterns.split_fwd_gather_bwd(x, axis, dim=0),
    lambda x, axis: patterns.reducescatter_fwd_gather_bwd(x, axis, dim=0),
    lambda x, axis: patterns.gather_fwd_reducescatter_bwd(x[axis.index :], axis, dim=0),
    lambda x, axis: patterns.all2all_fwd_all2all_bwd(x, axis, gather_dim=0, shard_dim=1),
    lambda x, axis: patterns.pad_fwd_split_bwd(x, axis, dim=1, sizes=[4, 4]),
]


@pytest.mark.parametrize("shapes", [[5], pytest.param([4, 5], marks=pytest.mark.full)], ids=str)
def test_every_call_and_pattern(two, compiled, shapes):
    def observed(step, rows):
        x = randn(rows, 4, seed=rank()).requires_grad_()
        with trace() as t:
            y = step(x, Mesh(2)[0])
        return y, x.grad, [(event.op, event.payload) for event in t.events]

    def run(call):
        def step(x, axis):
            y = call(x.sin(), axis).square()
            if y.requires_grad:
                y.sum().backward()
            return y

        fast = compiled(step)
        for rows in shapes:  # a second shape makes the compiler treat it as a symbol
            with warnings.catch_warnings(record=True) as caught:
                got = observed(fast, rows)
            want = observed(step, rows)
            assert_close(got[:2], want[:2])
            assert got[2] == want[2]
            complaints = [str(w.message) for w in caught if "Dynamo" in str(w.message)]
            assert not complaints, (call, complaints)

    for call in CALLS:
        two.run(run, call)


def test_a_split_mlp(two):
    def run():
        whole = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)))
        split = parallelize(copy.deepcopy(whole), Mesh(tp=2), policy={"0": rules.Column(), "2": rules.Row()})
        x, upstream = randn(4, 8), randn(4, 8, seed=1)
        y = compile_afresh(split, "aot_eager")(x)
        assert_close(y, whole(x))
        y.backward(upstream)
        whole(x).backward(upstream)
        assert_same_grads(split, whole)

    two.run(run)


def test_the_vocabulary(two, compiled):
    def run():
        axis, ids = Mesh(2)[0], token_ids(2, 5, vocabulary=11)
        whole = seeded(lambda: nn.Embedding(11, 4))
        split = VocabParallelEmbedding.from_embedding(whole, axis)

        def loss(ids):
            hidden = patterns.identity_fwd_allreduce_bwd(split(ids), axis)
            return vocab_parallel_cross_entropy(hidden @ split.weight.T, ids.flip(1), axis)

        got = compiled(loss)(ids)
        want = F.cross_entropy((whole(ids) @ whole.weight.T).mT, ids.flip(1))
        assert_close(got, want)
        (got + want).backward()
        assert_same_grads(split, whole)

    two.run(run)


@pytest.mark.parametrize("split", [False, True])
def test_dropout_agrees_where_it_must_and_is_replayed(two, compiled, split):
    def run():
        dropout = compiled(ParallelDropout(0.5, Mesh(2)[0], split=split))
        masks = []
        for _ in range(10):
            x = torch.ones(64, requires_grad=True)
            y = checkpoint(dropout, x, use_reentrant=False)
            y.sum().backward()
            assert torch.equal(x.grad, y)
            masks.append(tuple(y.tolist()))
        return masks

    first, second = two.run(run)
    assert len({*first, *second}) == (20 if split else 10) and (first == second) != split


def test_a_random_stream(two, compiled):
    def run():
        torch.manual_seed(rank())
        stream = RandomStream(Mesh(2)[0])

        def draw(x):
            with stream():
                shared = x + torch.rand(4)
            return shared, x + torch.rand(4)

        fast = compiled(draw)
        return [[tuple(t.tolist()) for t in fast(torch.zeros(4))] for _ in range(3)]

    shared, own = zip(*(pair for draws in two.run(run) for pair in draws))
    assert shared[:3] == shared[3:] and len(set(shared)) == 3 and len(set(own)) == 6


def test_a_split_gpt_neox(two, compiled):
    def run():
        whole, ids = tiny_neox(num_hidden_layers=1), token_ids(2, 6)
        split = parallelize(copy.deepcopy(whole), Mesh(tp=2))
        got, want = compiled(split)(ids).logits, whole(ids).logits
        assert_close(got, want, atol=1e-5, rtol=1e-5)
        (got + want).backward(randn(*want.shape))
        assert_same_grads(split, whole, atol=1e-4, rtol=1e-4)

    two.run(run)


def test_a_data_parallel_model_with_a_padded_batch_and_a_layer_added_later(two, compiled):
    class Tagger(nn.Sequential):
        def forward(self, ids, labels):
            return F.cross_entropy(super().forward(ids).flatten(0, 1), labels.view(-1))

    def run():
        whole, ids = seeded(lambda: Tagger(nn.Embedding(53, 53))), token_ids(2, 6)
        model = parallelize(copy.deepcopy(whole), Mesh(dp=2))
        whole.append(seeded(lambda: nn.Linear(53, 53)))
        model.append(seeded(lambda: nn.Linear(53, 53), seed=rank()))
        batch = {"ids": ids, "labels": ids.masked_fill(torch.arange(12).view(2, 6) > 7, -100)}
        whole(**batch).backward()
        compiled(model)(**shard_batch(batch, Mesh(dp=2))).backward()
        assert_same_grads(model, whole)

    two.run(run)


def test_a_program_that_compiles_nothing_never_loads_the_compiler():
    code = "import sys, torch; from lablib import *; comm.all_reduce(torch.ones(1), Mesh()[0])\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch._dynamo' not in sys.modules"], check=True)
