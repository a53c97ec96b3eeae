"""Every kind of tensor on every route. It runs on any number of ranks, and on any device."""

import functools

import pytest
import torch

from lablib import Mesh, comm, device, world_size
from lablib.transport.channel import Channel

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
NUMBERS = [torch.bool, *SIGNED, *UNSIGNED, *FLOATS, *COMPLEX]
PACKED = [torch.float4_e2m1fn_x2, torch.bits16]


class Tagged(torch.Tensor):
    pass


def bits(x):
    return (
        x.cpu().resolve_conj().resolve_neg().flatten().clone().view(torch.uint8).tolist() if x.numel() else []
    )


def same(got, want):
    assert type(got) is torch.Tensor and not got.requires_grad and got.device == device()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert bits(got) == bits(want), (got, want)


def moves(xs, axis):
    """`xs` has every rank's tensor. Each call must deliver its bits."""
    me, n = axis.index, axis.size
    x = xs[me]
    xs = [each.detach().as_subclass(torch.Tensor) for each in xs]
    same(comm.broadcast(x, axis, src=n - 1), xs[-1])
    same(comm.send_recv(x, axis, dst=(me + 1) % n, src=(me - 1) % n), xs[me - 1])
    if n > 1 and me == 0:
        comm.send(x, axis, 1)
    if me == 1:
        same(comm.recv(x, axis, 0), xs[0])
    if x.ndim == 2:
        for got, want in zip(comm.all_gather(x, axis, dim=1).split(x.shape[1], 1), xs, strict=True):
            same(got, want)
        for r, got in enumerate(comm.all_gather(x[:me], axis).split([len(x[:r]) for r in range(n)])):
            same(got, xs[r][:r])
        sizes = [len(block) for block in x.tensor_split(n)]
        swapped = comm.all_to_all(x, axis, cat_dim=1, split_sizes=sizes)
        for got, want in zip(swapped.split(x.shape[1], 1), xs, strict=True):
            same(got, want.tensor_split(n)[me])


def random_bits(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    most = 2 if dtype == torch.bool else 256
    raw = torch.randint(most, (5, 3 * dtype.itemsize), generator=generator, dtype=torch.uint8, device="cpu")
    return raw.to(device()).view(dtype)


def tensor(values, dtype):
    return torch.tensor(values, dtype=dtype, device="cpu").to(device())


def reductions(dtype, axis):
    me, n = axis.index, axis.size
    rows = [[r % 2, 1, 0, r == 0, 2 * (r == n - 1)] for r in range(n)]
    rows = [[value * (1 + 1j) if dtype in COMPLEX else int(value) for value in row] for row in rows]
    x = tensor(rows[me], dtype)
    columns = list(zip(*rows))
    total = tensor([sum(column) for column in columns], dtype)
    same(comm.all_reduce(x, axis), total)
    same(comm.all_reduce(x[1], axis), total[1])
    same(comm.all_reduce(x[:0], axis), total[:0])
    sizes = [len(block) for block in x.tensor_split(n)]
    same(comm.reduce_scatter(x, axis, sizes=sizes), total.tensor_split(n)[me])
    for op in max, min:
        if dtype in COMPLEX:
            with pytest.raises(ValueError, match="no order"):
                comm.all_reduce(x, axis, op=op.__name__)
        else:
            same(comm.all_reduce(x, axis, op=op.__name__), tensor([op(c) for c in columns], dtype))
    of_mean = dtype if dtype in FLOATS + COMPLEX else torch.float32
    mean = comm.all_reduce(x[:4], axis, op="mean")
    same(mean, tensor([sum(column) / n for column in columns[:4]], of_mean))


def extremes(axis):
    me, n = axis.index, axis.size
    for dtype in FLOATS:
        info = torch.finfo(dtype)
        smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
        x = tensor([info.max, info.min, smallest], dtype)
        mean = comm.all_reduce(x, axis, op="mean")
        torch.testing.assert_close(mean.cpu().double(), x.cpu().double(), rtol=2 * info.eps, atol=0)
        holed = tensor([float("nan") if me == r else 1 for r in range(n)], dtype)
        for op in "max", "min":
            assert comm.all_reduce(holed, axis, op=op).float().isnan().all(), (dtype, op)
    for dtype in SIGNED + UNSIGNED:
        most = torch.iinfo(dtype).max
        same(comm.all_reduce(tensor([most], dtype), axis, op="mean"), tensor([float(most)], torch.float32))
        x = tensor([1 if me else most], dtype)
        same(comm.all_reduce(x, axis, op="max"), tensor([most], dtype))
        same(comm.all_reduce(x, axis, op="min"), tensor([1 if n > 1 else most], dtype))


def views(axis):
    n = axis.size
    whole = [(torch.arange(12, device=device()).view(4, 3) * (1 + 2j) + r + 1j) for r in range(n)]
    kinds = [
        lambda z: z.conj(),
        lambda z: z.conj().imag,
        lambda z: z.conj().imag[1, 1],  # negated lazily, and contiguous too
        lambda z: z.real.to(torch.int16).T,
        lambda z: z.real.to(torch.int16)[:1].expand(4, 3),
        lambda z: z.real.to(torch.int16)[:0],
        lambda z: z.real.as_subclass(Tagged),
        lambda z: torch.nn.Parameter(z.real),
    ]
    for kind in kinds:
        xs = [kind(z) for z in whole]
        moves(xs, axis)
        total = functools.reduce(torch.add, xs).detach().as_subclass(torch.Tensor)
        same(comm.all_reduce(xs[axis.index], axis), total)
        if total.ndim:
            sizes = [len(block) for block in total.tensor_split(n)]
            same(comm.reduce_scatter(xs[axis.index], axis, sizes=sizes), total.tensor_split(n)[axis.index])


def shapes_only(axis):
    me, n = axis.index, axis.size
    x = torch.empty(2 * n, 10**9, dtype=torch.float16, device="meta")
    results = [
        (comm.all_reduce(x, axis), 2 * n),
        (comm.all_reduce(x, axis, op="mean"), 2 * n),
        (comm.all_gather(x[: me + 1], axis), n * (n + 1) // 2),
        (comm.reduce_scatter(x, axis), 2),
        (comm.all_to_all(x, axis), 2 * n),
        (comm.broadcast(x, axis), 2 * n),
        (comm.send_recv(x, axis, dst=(me + 1) % n, src=(me - 1) % n), 2 * n),
    ]
    for got, rows in results:
        assert got.is_meta and (got.dtype, got.shape) == (x.dtype, (rows, 10**9))


def refusals(axis):
    dense = torch.ones(4, 4, device=device())
    calls = [comm.all_reduce, comm.all_gather, comm.reduce_scatter, comm.all_to_all, comm.broadcast]
    calls += [functools.partial(comm.send, dst=0), functools.partial(comm.recv, src=0)]
    calls += [functools.partial(comm.send_recv, dst=0, src=0)]
    cases = [
        (dense.to_sparse(), "to_dense"),
        (torch.nested.as_nested_tensor(list(dense), layout=torch.jagged), "nested"),
        (dense.view(torch.uint4), "torch.uint8"),
    ]
    for call in calls:
        for x, words in cases:
            with pytest.raises(ValueError, match=words):
                call(x, axis)
    for call in comm.all_reduce, comm.reduce_scatter:
        with pytest.raises(ValueError, match="packed bits"):
            call(dense.view(torch.bits16), axis)


def through_a_channel(axis):
    if axis.size == 1 or axis.index > 1:
        return
    z = tensor([1 + 2j, 3j], torch.complex64)
    xs = [random_bits(dtype, 0) for dtype in NUMBERS + PACKED]
    xs += [z.conj(), z.conj().imag, z[0], z[:0], z[:1].expand(3), z.as_subclass(Tagged)]
    shape_only = torch.empty(10**12, device="meta")
    channel = Channel(axis, 0, 1, device())
    for x in [*xs, shape_only]:
        if axis.index == 0:
            for handle in channel.send([x]):
                handle.wait()
            continue
        (got,), _ = channel.recv(more=False)
        if x.is_meta:
            assert got.is_meta and got.shape == x.shape
        else:
            same(got, x.as_subclass(torch.Tensor))
    with pytest.raises(ValueError, match="to_dense"):
        channel.send([z.to_sparse()])


def every_kind_of_tensor():
    axis = Mesh(world_size())[0]
    for dtype in NUMBERS + PACKED:
        moves([random_bits(dtype, r) for r in range(axis.size)], axis)
    for dtype in NUMBERS:
        reductions(dtype, axis)
    for check in extremes, views, shapes_only, refusals, through_a_channel:
        check(axis)
