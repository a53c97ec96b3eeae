"""Checks that run on ranks of any number and device. The CPU tests and the GPU tests both call them."""

import functools
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same_grads, randn, seeded, tiny_neox, token_ids, twin
from models import Block
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lablib
from lablib import (
    ColumnParallelLinear,
    CommPattern,
    FeatureParallelEmbedding,
    GradScaler,
    Layout,
    Mesh,
    ParallelDropout,
    Pipeline,
    RowParallelLinear,
    Schedule,
    ShardingSpec,
    VocabParallelEmbedding,
    clip_grad_norm_,
    collective_time,
    comm,
    device,
    full_state_dict,
    layout_of,
    parallelize,
    plan_reshard,
    rank,
    sequence_parallel,
    shard_batch,
    solve,
    split_stages,
    trace,
    verify,
    vocab_parallel_cross_entropy,
    world_size,
)
from lablib.sharding.spec import all_specs


def collectives(mesh=None, key=0):
    """Each call, on strided views with uneven and empty shards, against the same thing done by hand."""
    axis = (mesh or Mesh((world_size(),)))[key]
    n, me = axis.size, axis.index
    xs = [randn(5, 6, seed=r).t()[::2] for r in axis.ranks]  # [3, 5], and nowhere contiguous
    x, total = xs[me], torch.stack(xs).sum(0)
    before = x.clone()

    assert_close(comm.all_reduce(x, axis), total)
    assert_close(comm.all_reduce(x, axis, op="mean"), total / n)
    assert_close(comm.all_reduce(x, axis, op="max"), torch.stack(xs).amax(0))
    assert_close(comm.all_reduce(x[0, 0], axis), total[0, 0])
    assert comm.all_reduce(x[:0], axis).shape == (0, 5)
    assert_close(comm.broadcast(x, axis, src=n - 1), xs[-1])
    assert_close(comm.all_gather(x, axis, dim=-1), torch.cat(xs, 1))
    ragged = [t[:, : i % 3] for i, t in enumerate(xs)]
    assert_close(comm.all_gather(ragged[me], axis, dim=1), torch.cat(ragged, 1))
    assert_close(
        comm.all_gather(ragged[me], axis, dim=1, sizes=[i % 3 for i in range(n)]), torch.cat(ragged, 1)
    )
    assert comm.all_gather(x[:0], axis).shape == (0, 5)

    width = -(-5 // n)
    mine = slice(me * width, (me + 1) * width)
    assert_close(comm.reduce_scatter(x, axis, dim=1), total[:, mine])
    assert_close(comm.reduce_scatter(x, axis, sizes=[0] * (n - 1) + [3]), total if me == n - 1 else total[:0])
    assert_close(comm.all_to_all(x, axis, split_dim=1, cat_dim=0), torch.cat(xs)[:, mine])
    assert_close(comm.all_to_all(x, axis, split_dim=1, cat_dim=1), torch.cat([t[:, mine] for t in xs], 1))
    short = [t[: i % 3] for i, t in enumerate(xs)]
    assert_close(comm.all_to_all(short[me], axis, split_dim=1, cat_dim=0), torch.cat(short)[:, mine])

    assert_close(comm.send_recv(x, axis, dst=(me + 1) % n, src=(me - 1) % n), xs[me - 1])
    if n > 1 and me == 0:
        comm.send(x, axis, n - 1)
    if n > 1 and me == n - 1:
        assert_close(comm.recv(x, axis, 0), xs[0])
    comm.barrier(axis)
    assert torch.equal(x, before)
    assert comm.all_reduce(x, axis).data_ptr() != x.data_ptr()


def strided_plain_calls():
    """torch's own calls on a column: gloo alone would overwrite the column beside it."""
    n, me = world_size(), rank()

    def matrix(r):
        return torch.arange(6.0, device=device()).view(3, 2) + 10 * r

    total = sum(matrix(r) for r in range(n))[:, 0]
    calls = [
        (lambda column: dist.broadcast(column, 0), matrix(0)[:, 0]),
        (dist.all_reduce, total),
        (lambda column: dist.all_reduce(column, async_op=True).wait(), total),
        (lambda column: dist.reduce(column, 0), total if me == 0 else None),
        (
            lambda column: dist.scatter(
                column, [matrix(r + 7)[:, 1] for r in range(n)] if me == 0 else None, 0
            ),
            matrix(me + 7)[:, 1],
        ),
    ]
    if n > 1:
        calls.append(
            (lambda c: dist.send(c, 1) if me == 0 else me > 1 or dist.recv(c, 0), matrix(me * (me > 1))[:, 0])
        )
    for call, expected in calls:
        m = matrix(me)
        call(m[:, 0])
        assert expected is None or torch.equal(m[:, 0], expected)
        assert torch.equal(m[:, 1], matrix(me)[:, 1])


def layouts():
    n = world_size()
    mesh = Mesh((2, n // 2) if n % 2 == 0 else (1, n))
    full = randn(7, 9)
    cases = [Layout(mesh, spec, (7, 9)) for spec in ("RR", "S0R", "S1S0", "S01R", "RS10", "S0R+P1", "RR+P01")]
    cases.append(Layout(mesh, "RS01", (7, 9), parts={1: (5, 2, 2)}))
    cases.append(Layout(mesh, "S01R", (7, 9), sizes={0: [0] * (n - 1) + [7]}))
    for layout in cases:
        assert torch.equal(layout.gather(layout.shard(full)), full), layout


def terms(layout, full):
    """This rank's block of `full`. Where a sum is owed, every rank has a real term of it."""
    whole, owed = layout.with_spec(ShardingSpec(layout.spec.dims)), layout.mesh[layout.spec.partial]
    noise = [randn(*full.shape, seed=i + 1) for i in range(owed.size)]
    return whole.shard(full / owed.size + noise[owed.index] - noise[owed.index - 1])


def reshards(pairs=None):
    mesh = Mesh((world_size(),))
    for layout, spec in pairs or itertools.product(
        [Layout(mesh, s, (5, 7)) for s in all_specs(2, 1)], all_specs(2, 1)
    ):
        plan = plan_reshard(layout.to(torch.float64), spec)
        full, upstream = randn(*layout.shape), randn(*layout.shape, seed=99)
        source, target = (end.with_spec(ShardingSpec(end.spec.dims)) for end in (plan.source, plan.target))
        x = terms(plan.source, full).requires_grad_()
        with trace() as forward:
            y = plan(x)
        with trace() as backward:
            y.backward(target.shard(upstream))  # each term of a sum has the sum's whole gradient
        assert plan.target == Layout(layout.mesh, spec, layout.shape, dtype=torch.float64)
        assert_close(
            comm.all_reduce(y, layout.mesh[plan.target.spec.partial]), target.shard(full), msg=repr(plan)
        )
        assert_close(x.grad, source.shard(upstream), msg=repr(plan))
        assert (forward.nbytes, backward.nbytes) == (plan.nbytes(), plan.nbytes(backward=True)), plan


def patterns():
    """Each function by itself, on uneven blocks whose sizes it is not told, and differentiated twice."""
    mesh, n = Mesh((world_size(),)), world_size()
    full, upstream = randn(4, 5), randn(4, 5, seed=99)

    def block(spec, whole):
        return terms(Layout(mesh, spec, (4, 5)), whole)

    for name, options, specs in [  # the specs of x, y, dy and dx
        ("allreduce_fwd_identity_bwd", {}, "RR+P0 RR RR RR"),
        ("identity_fwd_allreduce_bwd", {}, "RR RR RR+P0 RR"),
        ("gather_fwd_split_bwd", {"dim": 0}, "S0R RR RR S0R"),
        ("split_fwd_gather_bwd", {"dim": -1}, "RR RS0 RS0 RR"),
        ("reducescatter_fwd_gather_bwd", {"dim": 0}, "RR+P0 S0R S0R RR"),
        ("gather_fwd_reducescatter_bwd", {"dim": 1}, "RS0 RR RR+P0 RS0"),
        ("all2all_fwd_all2all_bwd", {"gather_dim": 0, "shard_dim": 1}, "S0R RS0 RS0 S0R"),
    ]:
        x_spec, y_spec, dy_spec, dx_spec = specs.split()
        x, dy = block(x_spec, full).requires_grad_(), block(dy_spec, upstream).requires_grad_()
        y = getattr(lablib.patterns, name)(x, mesh[0], **options)
        with trace() as backward:
            (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
        assert_close(y, block(y_spec, full))
        assert_close(dx, block(dx_spec, upstream))
        assert_close(torch.autograd.grad(dx, dy, x.detach())[0], y)
        op = CommPattern[name.upper()].backward
        assert backward.counts == ({op: 1} if n > 1 and op not in ("split", "identity") else {})


def applied(solution, module, inputs, price=False):
    """`solution.apply` gives the module's outputs and gradients. Returns the calls, or their modelled seconds."""
    whole = twin(module).to(device())
    sharded = solution.apply(whole)
    theirs, ours = (
        [x.detach().to(device()).requires_grad_(x.requires_grad) for x in inputs] for _ in range(2)
    )
    expected = whole(*theirs)
    with trace() as forward:
        y = sharded(*ours)
    assert type(y) is type(expected)
    y, expected = getattr(y, "logits", y), getattr(expected, "logits", expected)
    expected.backward(randn(*y.shape))
    with trace() as backward:
        y.backward(randn(*y.shape))
    assert_close(y, expected)
    assert_close([x.grad for x in ours], [x.grad for x in theirs])
    assert_same_grads(sharded, whole)
    if not price:
        return forward.counts, backward.counts
    mesh = solution.mesh
    axes = {mesh[key].ranks: mesh[key] for key in (0, 1, (0, 1), (1, 0))}
    return sum(collective_time(e.op, e.nbytes, axes[e.group]) for e in forward.events + backward.events)


def solved_block():
    model, x = seeded(lambda: Block(16, 4, "split")), randn(4, 4, 16).requires_grad_()
    applied(solve(model, (x,), Mesh((world_size(),)), flops=1e6), model, (x,))


def _against(whole, layer, x, to_local=None, to_own=None):
    """Outputs and every gradient match. Returns the collectives of the forward and the backward pass."""
    mine = (to_local(x) if to_local else x).detach().clone().requires_grad_(x.is_floating_point())
    x = x.clone().requires_grad_(x.is_floating_point())
    expected = whole(x)
    with trace() as forward:
        y = layer(mine)
    upstream, to_own = randn(*expected.shape, seed=9), to_own or (lambda t: t)
    expected.backward(upstream)
    with trace() as backward:
        y.backward(to_own(upstream))
    assert_close(y, to_own(expected))
    if x.requires_grad:
        assert_close(mine.grad, to_local(x.grad) if to_local else x.grad)
    assert_same_grads(layer, whole)
    whole.zero_grad()
    return [e.op for e in forward.events], [e.op for e in backward.events]


def expect(forward, backward):
    return (forward, backward) if world_size() > 1 else ([], [])


def own_slice(layer, weight_dim):
    """Take the features that `layer` holds along `weight_dim` from the last dimension of a tensor."""
    ranges = layout_of(layer.weight).ranges()[weight_dim]
    return lambda t: torch.cat([t[..., r.start : r.stop] for r in ranges], -1)


def column_linear():
    axis, x = Mesh(tp=world_size())["tp"], randn(2, 3, 7)
    for features, bias, options in [
        (11, True, {}),
        (3, False, {}),
        (30, True, {"heads": 5}),
        (30, True, {"parts": 3, "heads": 5}),
        (13, True, {"parts": (7, 3, 3)}),
    ]:
        whole = seeded(lambda features=features, bias=bias: nn.Linear(7, features, bias))
        layer = ColumnParallelLinear.from_linear(whole, axis, **options)
        assert _against(whole, layer, x, to_own=own_slice(layer, 0)) == expect([], ["all_reduce"])
        layer = ColumnParallelLinear.from_linear(whole, axis, gather_output=True, **options)
        assert _against(whole, layer, x) == expect(["all_gather"], ["all_reduce"])


def row_linear():
    axis = Mesh(tp=world_size())["tp"]
    for features, bias, options in [(11, True, {}), (3, False, {}), (30, True, {"heads": 5})]:
        whole, x = (
            seeded(lambda features=features, bias=bias: nn.Linear(features, 7, bias)),
            randn(2, 3, features),
        )
        layer = RowParallelLinear.from_linear(whole, axis, **options)
        assert _against(whole, layer, x, to_local=own_slice(layer, 1)) == expect(["all_reduce"], [])
        layer = RowParallelLinear.from_linear(whole, axis, input_is_split=False, **options)
        assert _against(whole, layer, x) == expect(["all_reduce"], ["all_gather"])


def vocab_embedding():
    axis, ids = Mesh(tp=world_size())["tp"], token_ids(4, 9, vocabulary=11)
    for padding in None, 0, 7:
        whole = seeded(lambda padding=padding: nn.Embedding(11, 5, padding_idx=padding))
        layer = VocabParallelEmbedding.from_embedding(whole, axis)
        assert _against(whole, layer, ids) == expect(["all_reduce"], [])


def feature_embedding():
    axis, ids = Mesh(tp=world_size())["tp"], token_ids(4, 9, vocabulary=11)
    for width, options in (7, {}), (3, {}), (10, {"heads": 5}):
        whole = seeded(lambda width=width: nn.Embedding(11, width, padding_idx=3))
        layer = FeatureParallelEmbedding.from_embedding(whole, axis, **options)
        assert _against(whole, layer, ids, to_own=own_slice(layer, 1)) == expect([], [])
        layer = FeatureParallelEmbedding.from_embedding(whole, axis, gather_output=True, **options)
        assert _against(whole, layer, ids) == expect(["all_gather"], [])


def cross_entropy():
    mesh = Mesh(tp=world_size())
    for vocabulary, smoothing, reduction, ignored in itertools.product(
        (5, 11), (0, 0.2), ("mean", "sum", "none"), (-100, 2)
    ):
        options = {"label_smoothing": smoothing, "reduction": reduction, "ignore_index": ignored}
        logits, target = (
            (randn(3, 4, vocabulary) * 5 + 1000).requires_grad_(),
            token_ids(3, 4, vocabulary=vocabulary),
        )
        target[0, 1:] = ignored
        layout = Layout(mesh, "RRS0", logits.shape)
        mine = layout.shard(logits.detach()).requires_grad_()
        expected = F.cross_entropy(logits.transpose(1, 2), target, **options)
        with trace() as forward:
            loss = vocab_parallel_cross_entropy(mine, target, mesh["tp"], **options)
        with trace() as backward:
            for result in loss, expected:
                result.backward(randn(*result.shape))
        assert_close(loss, expected)
        assert_close(mine.grad, layout.shard(logits.grad))
        assert ([e.op for e in forward.events], backward.events) == expect(["all_reduce"] * 2, [])
        assert forward.nbytes <= 8 * (3 * target.numel() + mesh.size)


def sequence_parallel_mlp():
    mesh = Mesh(tp=world_size())
    axis, whole = (
        mesh["tp"],
        seeded(lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 11), nn.GELU(), nn.Linear(11, 6))),
    )
    for length in 7, 3:
        column = ColumnParallelLinear.from_linear(whole[1], axis, sequence_dim=1)
        row = RowParallelLinear.from_linear(whole[3], axis, sequence_dim=1)
        block = twin(nn.Sequential(sequence_parallel(twin(whole[0]), axis), column, nn.GELU(), row))
        mine = Layout(mesh, "RS0R", (2, length, 6)).shard
        assert _against(whole, block, randn(2, length, 6), mine, mine) == expect(
            ["all_gather", "reduce_scatter"],
            ["all_reduce", "all_gather", "reduce_scatter", "all_reduce", "all_reduce"],
        )


def dropout():
    """Whether ranks have the same seed or not, the masks are right, and recomputation repeats them."""
    mesh = Mesh(dp=2, tp=2) if world_size() == 4 else Mesh(tp=world_size())
    everyone, x = mesh[tuple(range(mesh.ndim))], torch.ones(400, device=device(), requires_grad=True)
    for split, seed in itertools.product((False, True), (rank(), 0)):
        runs = []
        for reentrant in None, False, True:
            torch.manual_seed(seed)
            layer, x.grad = ParallelDropout(0.5, mesh["tp"], split=split), None
            torch.rand(rank(), device="cpu")  # ranks may use their own generators as they please
            with trace() as messages:
                ys = [
                    layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
                    for _ in range(2)
                ]
                (ys[0] + 10 * ys[1]).sum().backward()
            assert not messages.events and not torch.equal(*ys) and torch.equal(x.grad, ys[0] + 10 * ys[1])
            runs.append(ys[0].detach())
        assert all(torch.equal(run, runs[0]) for run in runs) and 0.4 < (runs[0] == 0).float().mean() < 0.6
        for peer, theirs in enumerate(comm.all_gather(runs[0][None], everyone)):
            copies = peer == rank() or (not split and peer in mesh["tp"].ranks)
            assert (
                torch.equal(theirs, runs[0]) if copies else 0.35 < (theirs == runs[0]).float().mean() < 0.65
            )
        assert layer.eval()(x) is x


def next_token_loss(logits, ids, axis=None):
    if axis is None:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    return vocab_parallel_cross_entropy(logits[:, :-1], ids[:, 1:], axis)


def train(model, batches, step, clip, lr=1e-3):
    """AdamW with clipping. Returns each step's loss and gradient norm."""
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=lr), []
    for batch in batches:
        optimizer.zero_grad()
        history.append((step(batch), clip(model.parameters(), 0.5).item()))
        optimizer.step()
    return history


def train_whole(model, batches, lr=1e-3):
    def step(ids):
        (loss := next_token_loss(model(ids).logits, ids)).backward()
        return loss.item()

    return train(model, batches, step, nn.utils.clip_grad_norm_, lr)


def train_pipelined(model, batches, mesh, schedule, lr=1e-3):
    stages = split_stages(model, mesh, schedule=schedule, gather_logits=False)
    pipeline = Pipeline(stages, schedule, functools.partial(next_token_loss, axis=mesh["tp"]))
    shares = [ids.chunk(mesh["dp"].size)[mesh["dp"].index] for ids in batches]
    return stages, train(stages, shares, lambda ids: pipeline.step(ids, target=ids), clip_grad_norm_, lr)


def neox_pipeline(mesh=None, schedule=None, **config):
    mesh = mesh or Mesh(pp=world_size())
    whole = tiny_neox(**{"num_hidden_layers": 5, "tie_word_embeddings": True} | config).train()
    batches = [token_ids(6 * mesh["dp"].size, length, seed=length) for length in (5, 8, 3)]
    stages, history = train_pipelined(
        twin(whole), batches, mesh, schedule or Schedule.one_f_one_b(mesh["pp"].size, 4)
    )
    assert_close(history, train_whole(whole, batches), rtol=1e-9, atol=1e-9)
    assert_close(full_state_dict(stages), dict(whole.state_dict()))


def neox(parallel_residual=True, tied=False):
    whole = tiny_neox(use_parallel_residual=parallel_residual, tie_word_embeddings=tied)
    model, ids = parallelize(twin(whole), Mesh(tp=world_size())), token_ids(2, 7)
    expected, logits = whole(ids).logits, model(ids).logits
    assert_close(logits, expected)
    for output in expected, logits:
        output.backward(randn(*output.shape))
    assert_same_grads(model, whole)
    assert (model.lm_head.weight is model.gpt_neox.embed_in.weight) == tied


def neox_generates():
    whole = tiny_neox()
    model, ids = parallelize(twin(whole), Mesh(tp=world_size())), token_ids(2, 7)
    for options in {}, {"num_beams": 2}, {"do_sample": True}:
        options |= {"max_new_tokens": 6, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
        torch.manual_seed(0)
        expected = whole.generate(ids, **options)
        torch.manual_seed(rank())  # the first rank's seed decides
        assert torch.equal(model.generate(ids, **options), expected)


def padded_step():
    """A padded batch through reentrant checkpoints, a scaler and clipping; then `verify`, and a save."""
    mesh = Mesh(dp=2, tp=world_size() // 2) if world_size() % 2 == 0 else Mesh(tp=world_size())
    whole, ids = tiny_neox(use_cache=False).float().train(), token_ids(3, 7)
    model = parallelize(twin(whole), mesh, gather_logits=False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 20, -100)}
    assert verify(model, whole, **batch).passed

    scaler, optimizer = GradScaler(), torch.optim.SGD(model.parameters())
    with trace() as messages:
        scaler.scale(model(**shard_batch(batch, mesh)).loss).backward()
    scaler.unscale_(optimizer)
    whole(**batch).loss.backward()
    assert_close(
        clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(whole.parameters(), 0.1), rtol=1e-4, atol=0
    )
    assert_same_grads(model, whole)
    assert mesh["dp"].size == 1 or [e.group for e in messages.events].count(mesh["dp"].ranks) == 1
    scaler.step(optimizer)
    full_state_dict(model)  # which refuses copies that differ in any bit
    model.gpt_neox.layers[1].mlp.act = nn.ReLU()
    whole.load_state_dict(full_state_dict(model))
    assert verify(model, whole, ids).first == "gpt_neox.layers.1.mlp.act"


def torch_wrappers():
    """DDP, FSDP and DTensor give torch's results on our ranks, and a trace sees their messages."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    n, whole = world_size(), seeded(lambda: nn.Linear(4, 8))
    x, upstream = randn(n, 3, 4), randn(n, 3, 8, seed=1)
    ddp = nn.parallel.DistributedDataParallel(twin(whole))
    mesh = init_device_mesh(device().type, (n,))
    fsdp = fully_shard(twin(whole), mesh=mesh)
    whole(x).backward(upstream / n)
    with trace() as by_ddp:
        ddp(x[rank()]).backward(upstream[rank()])
    with trace() as by_fsdp:
        fsdp(x[rank()]).backward(upstream[rank()])
    spread = distribute_tensor(x, mesh, [Shard(0)])
    with trace() as by_dtensor:
        assert_close(spread.full_tensor(), x)
    assert_close(ddp.module.weight.grad, whole.weight.grad)
    assert_close(fsdp.weight.grad.full_tensor(), whole.weight.grad)
    if n > 1:
        assert by_ddp.counts == {"all_reduce": 1} and by_ddp.nbytes == (32 + 8) * 8
        assert set(by_fsdp.counts) == {"all_gather", "reduce_scatter"}
        assert by_dtensor.counts == {"all_gather": 1}


# Those that call no other library's model code, and so also run with meta as the default device.
OWN = [collectives, strided_plain_calls, layouts, column_linear, row_linear, vocab_embedding]
OWN += [feature_embedding, cross_entropy, sequence_parallel_mlp, dropout]
ALL = [
    *OWN,
    patterns,
    reshards,
    solved_block,
    neox,
    neox_generates,
    neox_pipeline,
    padded_step,
    torch_wrappers,
]
