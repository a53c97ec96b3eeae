"""The collectives and point-to-point calls. Each runs along one mesh axis and returns a new tensor.

They take any dtype and strides, and uneven or empty shards. `src` and `dst` are positions along the axis.
Each first tries the short cut through shared memory, and otherwise calls torch's backend.
Autograd does not see them: `lablib.sharding.patterns` pairs each with its backward partner.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..transport import backend, shared, tap, world
from ..transport.reductions import check_reduction, combine
from ..transport.tap import OneCall
from ..transport.tensors import copy, join, plain, resized
from ..transport.torch_internals import eager
from .mesh import Axis, check_axis, check_listable


@eager
def all_reduce(x: Tensor, axis: Axis, *, op: str = "sum") -> Tensor:
    """Every rank gets the sum (or "mean", "max", "min") of all ranks' `x`."""
    x = plain(x)
    check_reduction(op, x.dtype)
    if check_axis(axis).size == 1:
        return combine([x.detach().contiguous()], op)
    with _call("all_reduce", x, axis, reduction=op) as call:
        xs = _share(call, op)  # every rank's x, if they fit in shared memory
        if xs:
            return combine(xs, op)
        return backend.all_reduce(x, axis, op)  # gloo or NCCL


@eager
def all_gather(x: Tensor, axis: Axis, *, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Every rank gets all ranks' `x`, joined along `dim`.

    `sizes` lists each rank's length along `dim`. Without it the ranks first tell each other,
    which costs one more small message.
    """
    return gather_with_sizes(x, axis, dim, sizes)[0]


@eager
def gather_with_sizes(
    x: Tensor, axis: Axis, dim: int, sizes: Sequence[int] | None
) -> tuple[Tensor, Sequence[int]]:
    x = plain(x)
    dim = _dim(x, dim)
    sizes = sizes if sizes is None else _own_size(x, axis, dim, sizes)
    if check_axis(axis).size == 1:
        return copy(x), [x.shape[dim]]
    with _call("all_gather", x, axis, free=dim) as call:
        if sizes is None:
            sizes = _swap_sizes(call, [x.shape[dim]] * axis.size)
        xs = _share(call, dim, shapes=_shapes(x.shape, dim, tuple(sizes)))
        if xs:
            return join(xs, dim), sizes
        return backend.all_gather(x, axis, dim, sizes), sizes


@eager
def reduce_scatter(x: Tensor, axis: Axis, *, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Sum all ranks' `x`, and give each rank one block of the sum, cut along `dim` into `sizes`."""
    x = plain(x)
    check_reduction("sum", x.dtype)
    dim = _dim(x, dim)
    sizes = _block_sizes(x, check_axis(axis).size, dim, sizes)
    if axis.size == 1:
        return copy(x)
    with _call("reduce_scatter", x, axis) as call:
        xs = _share(call, (dim, sizes))
        if xs:
            return combine(_own_blocks(xs, axis, dim, sizes), "sum").contiguous()
        return backend.reduce_scatter(x.detach().split(sizes, dim), axis)


@eager
def all_to_all(
    x: Tensor,
    axis: Axis,
    *,
    split_dim: int = 0,
    cat_dim: int = 0,
    split_sizes: Sequence[int] | None = None,
    cat_sizes: Sequence[int] | None = None,
) -> Tensor:
    """Cut `x` along `split_dim`, send block i to rank i, and join what arrives along `cat_dim`.

    `cat_sizes` lists the arriving blocks' lengths along `cat_dim`; as in `all_gather`, it saves a message.
    """
    x = plain(x)
    split_dim = _dim(x, split_dim)
    cat_dim = _dim(x, cat_dim)
    sizes = _block_sizes(x, check_axis(axis).size, split_dim, split_sizes)
    if cat_sizes is not None:
        kept = x.narrow(split_dim, 0, sizes[axis.index])
        cat_sizes = _own_size(kept, axis, cat_dim, cat_sizes)
    if axis.size == 1:
        return copy(x)
    with _call("all_to_all", x, axis, free=cat_dim) as call:
        if cat_sizes is None:
            lengths = sizes if cat_dim == split_dim else [x.shape[cat_dim]] * axis.size
            cat_sizes = _swap_sizes(call, lengths)
        even = len(set(cat_sizes)) == 1  # if not, make the terms differ, which sends all ranks to the backend
        xs = _share(call, (split_dim, sizes, cat_dim, "even" if even else f"uneven on {axis.index}"))
        if xs:
            return join(_own_blocks(xs, axis, split_dim, sizes), cat_dim)
        return backend.all_to_all(x, axis, split_dim, sizes, cat_dim, cat_sizes)


@eager
def broadcast(x: Tensor, axis: Axis, *, src: int = 0) -> Tensor:
    """Every rank gets the `x` of position `src`. The others pass a tensor of the same shape and dtype."""
    x = plain(x)
    root = _peer(axis, src)
    if axis.size == 1:
        return copy(x)
    with _call("broadcast", x, axis, peer=root) as call:
        xs = _share(call, root)
        if xs:
            return xs[src].clone()
        return backend.broadcast(x, axis, root)


@eager
def send(x: Tensor, axis: Axis, dst: int) -> None:
    """Send `x` to position `dst`, and wait until it has been received."""
    x = plain(x)
    to = _peer(axis, dst, other=True)
    with _call("send", x, axis, peer=to) as call:
        shared.exchange(call, None)
        if not call.shared:
            backend.send(x, to)


@eager
def recv(like: Tensor, axis: Axis, src: int) -> Tensor:
    """Receive a tensor with the shape, dtype and device of `like` from position `src`."""
    like = plain(like)
    source = _peer(axis, src, other=True)
    with _call("recv", like, axis, peer=source) as call:
        out = shared.exchange(None, call)
        return backend.recv(like, source) if out is None else out


@eager
def send_recv(x: Tensor, axis: Axis, *, dst: int, src: int, like: Tensor | None = None) -> Tensor:
    """Send to `dst` while receiving from `src`, so that a ring cannot deadlock. `like` defaults to `x`."""
    x = plain(x)
    like = x if like is None else plain(like)
    to = _peer(axis, dst)
    source = _peer(axis, src)
    if to == source == world.rank():
        return copy(x)
    with _call("send", x, axis, peer=to) as sending, _call("recv", like, axis, peer=source) as receiving:
        out = shared.exchange(sending, receiving)  # it may do both halves, one or neither
        if out is None:
            return backend.recv(like, source) if sending.shared else backend.send_recv(x, to, like, source)
        if not sending.shared:
            backend.send(x, to)
        return out


@eager
def barrier(axis: Axis) -> None:
    """Wait until every rank of the axis has arrived."""
    if check_axis(axis).size > 1:
        token = torch.zeros(1, device=world.device())
        with _call("barrier", token, axis) as call:
            if not _share(call, None):
                backend.all_reduce(token, axis, "sum").item()  # a GPU would otherwise let the host run ahead


def chunk_sizes(length: int, blocks: int) -> list[int]:
    """Block sizes as in `torch.chunk` and DTensor: 10 over 4 is 3, 3, 3, 1, and 5 over 4 is 2, 2, 1, 0."""
    check_listable(blocks, "blocks")
    full = -(-length // blocks)
    return [max(0, min(full, length - i * full)) for i in range(blocks)]


def cut(x: Tensor, blocks: int, dim: int, sizes: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    return x.split(_block_sizes(x, blocks, _dim(x, dim), sizes), dim)


@eager
def swap_lengths(x: Tensor, axis: Axis, dim: int) -> list[int]:
    """Every rank's length along `dim`, at the price of one small all-gather."""
    length = x.shape[_dim(x, dim)]
    if check_axis(axis).size == 1:
        return [length]
    return all_gather(_numbers([length], x), axis, sizes=[1] * axis.size).tolist()


@eager
def all_gather_json(value: Any, axis: Axis) -> list[Any]:
    """Every rank's `value`, for names and shapes."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode() + b"\n"), dtype=torch.uint8)
    lines = all_gather(text.to(world.device()), axis).cpu().numpy().tobytes().splitlines()
    return [json.loads(line) for line in lines]


def _call(
    op: str, x: Tensor, axis: Axis, peer: int | None = None, reduction: str = "sum", free: int | None = None
) -> OneCall:
    world.join()
    if x.is_cuda:
        tap.install()  # ranks that share a GPU rely on its detour through the host
    return OneCall(op, x, axis.ranks, peer, reduction, free)


def _share(
    call: OneCall, terms: object, x: Tensor | None = None, shapes: Sequence[torch.Size] | None = None
) -> list[Tensor] | None:
    """Every rank's tensor, if shared memory can carry it. Each rank gets the same answer."""
    x = call.x if x is None else x
    room = shared.room_of(call.group) if x.is_cpu else None
    xs = room.share(call, x, terms, shapes) if room else None
    call.shared = xs is not None
    return xs


def _swap_sizes(call: OneCall, mine: Sequence[int]) -> list[int]:
    """Tell rank i `mine[i]`, and return what each rank told this one."""
    sizes = _numbers(mine, call.x)
    if everyone := _share(call, "sizes", sizes):
        me = call.group.index(world.rank())
        return [told.tolist()[me] for told in everyone]
    theirs = torch.empty_like(sizes)
    dist.all_to_all_single(theirs, sizes, group=world.group_of(call.group))
    return theirs.tolist()


def _numbers(values: Sequence[int], x: Tensor) -> Tensor:
    """They go by the same route as `x`, unless that holds no values."""
    return torch.tensor(values, device=world.device() if x.is_meta else x.device)


def _block_sizes(x: Tensor, blocks: int, dim: int, sizes: Sequence[int] | None) -> tuple[int, ...]:
    length = x.shape[dim]
    sizes = chunk_sizes(length, blocks) if sizes is None else list(sizes)
    if len(sizes) != blocks or sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"sizes {sizes} must cut dimension {dim}, of length {length}, into {blocks} blocks")
    return tuple(map(int, sizes))


def _own_blocks(xs: list[Tensor], axis: Axis, dim: int, sizes: Sequence[int]) -> list[Tensor]:
    me = axis.index
    return [theirs.narrow(dim, sum(sizes[:me]), sizes[me]) for theirs in xs]


@functools.lru_cache(maxsize=256)
def _shapes(shape: torch.Size, dim: int, sizes: tuple[int, ...]) -> tuple[torch.Size, ...]:
    return tuple(resized(shape, dim, n) for n in sizes)


def _dim(x: Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"a tensor of shape {tuple(x.shape)} has no dimension {dim}")
    return dim % x.ndim


def _own_size(x: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> list[int]:
    if len(sizes) != check_axis(axis).size or sizes[axis.index] != x.shape[dim]:
        raise ValueError(
            f"sizes {list(sizes)} need an entry for each of {axis.size} ranks, "
            f"and entry {axis.index} must be this rank's length, {x.shape[dim]}"
        )
    return list(sizes)


def _peer(axis: Axis, position: int, other: bool = False) -> int:
    if not 0 <= position < check_axis(axis).size:
        raise ValueError(
            f"{axis} has positions 0 to {axis.size - 1}, not {position}; in a ring, use % axis.size"
        )
    if other and position == axis.index:
        raise ValueError(
            f"this rank is position {position} of {axis}, and cannot exchange a message with itself"
        )
    return axis.ranks[position]
