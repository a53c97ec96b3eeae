"""The route through gloo or NCCL, with what those lack made up for. Every function returns a new tensor."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from . import nccl, world
from .groups import Group
from .reductions import WIDE_RANGE, combine, headroom, scaled_sum_to_mean
from .tensors import concatenate, resized

_INTEGERS = {torch.uint8, torch.int8, torch.int32, torch.int64}
_KNOWN = {torch.float16, *WIDE_RANGE, *_INTEGERS}  # to both backends
_KNOWN_BY_WIDTH = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
# Where both get the right answer. Their max and min lose a NaN, and their mean of float16 overflows.
_REDUCIBLE = {"sum": _KNOWN, "mean": WIDE_RANGE, "max": _INTEGERS, "min": _INTEGERS}
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


def all_reduce(x: Tensor, axis: Group, op: str) -> Tensor:
    x = x.detach()
    if x.dtype not in _REDUCIBLE[op]:
        return _all_reduce_in_two_steps(x, axis, op)
    group = world.group_of(axis.ranks)
    out = x.new_empty(x.shape)
    if op == "mean":
        torch.mul(x, headroom(axis.size), out=out)
        dist.all_reduce(_carrier(out), dist.ReduceOp.SUM, group)
        return scaled_sum_to_mean(out, axis.size)
    dist.all_reduce(_carrier(out.copy_(x)), _OPS[op], group)
    return out


def _all_reduce_in_two_steps(x: Tensor, axis: Group, op: str) -> Tensor:
    """Each rank reduces one block, and then all gather the blocks: the same bytes as a ring sends."""
    blocks = x.reshape(-1).tensor_split(axis.size)
    mine = _reduce_own_block(blocks, axis, op)
    return all_gather(mine, axis, 0, [len(block) for block in blocks]).view(x.shape)


def reduce_scatter(blocks: Sequence[Tensor], axis: Group) -> Tensor:
    mine = blocks[axis.index]
    if mine.dtype not in _REDUCIBLE["sum"]:
        return _reduce_own_block(blocks, axis, "sum")
    out = mine.new_empty(mine.shape)
    outgoing = [_as_real(_outgoing(block)) for block in blocks]
    dist.reduce_scatter(_as_real(_carrier(out)), outgoing, group=world.group_of(axis.ranks))
    return out


def _reduce_own_block(blocks: Sequence[Tensor], axis: Group, op: str) -> Tensor:
    """The terms travel in their own dtype, and meet on the rank that owns the block."""
    mine = blocks[axis.index]
    terms = mine.new_empty(axis.size, *mine.shape)
    outgoing = concatenate([block.reshape(-1) for block in blocks], 0)
    _swap(terms, outgoing, [mine.numel()] * axis.size, [block.numel() for block in blocks], axis)
    return combine(terms.unbind(), op)


def all_gather(x: Tensor, axis: Group, dim: int, sizes: Sequence[int]) -> Tensor:
    group = world.group_of(axis.ranks)
    if dim == 0 and min(sizes) == max(sizes):  # the blocks can land where they belong
        out = x.new_empty(resized(x.shape, 0, sum(sizes)))
        dist.all_gather([_carrier(block) for block in out.split(list(sizes))], _outgoing(x), group)
        return out
    # The backends want equal shapes: pad to the longest, and trim afterwards.
    padded = x
    if x.shape[dim] < max(sizes):
        padded = x.new_zeros(resized(x.shape, dim, max(sizes)))
        padded.narrow(dim, 0, x.shape[dim]).copy_(x.detach())
    blocks = [x.new_empty(padded.shape) for _ in sizes]
    dist.all_gather([_carrier(block) for block in blocks], _outgoing(padded), group)
    return concatenate([block.narrow(dim, 0, n) for block, n in zip(blocks, sizes)], dim)


def all_to_all(
    x: Tensor, axis: Group, split_dim: int, split_sizes: Sequence[int], cat_dim: int, cat_sizes: Sequence[int]
) -> Tensor:
    blocks = x.detach().split(list(split_sizes), split_dim)
    kept = blocks[axis.index]
    shapes = [resized(kept.shape, cat_dim, n) for n in cat_sizes]
    expects = [shape.numel() for shape in shapes]
    # Blocks along dimension 0 already lie end to end in memory. Any others must be packed and unpacked.
    outgoing = x if split_dim == 0 else concatenate([block.reshape(-1) for block in blocks], 0)
    incoming = x.new_empty(resized(kept.shape, cat_dim, sum(cat_sizes)))
    _swap(incoming, outgoing, expects, [block.numel() for block in blocks], axis)
    if cat_dim == 0:
        return incoming
    pieces = incoming.view(-1).split(expects)
    return concatenate([piece.view(shape) for piece, shape in zip(pieces, shapes)], cat_dim)


def _swap(incoming: Tensor, outgoing: Tensor, expects: list[int], sends: list[int], axis: Group) -> None:
    if incoming.is_meta:
        expects = [0] * axis.size
        sends = [0] * axis.size
    group = world.group_of(axis.ranks)
    dist.all_to_all_single(_carrier(incoming).view(-1), _outgoing(outgoing).view(-1), expects, sends, group)


def broadcast(x: Tensor, axis: Group, root: int) -> Tensor:
    out = x.new_empty(x.shape)
    if root == world.rank():
        out.copy_(x.detach())
    dist.broadcast(_carrier(out), root, world.group_of(axis.ranks))
    return out


def send(x: Tensor, dst: int) -> None:
    outgoing = _outgoing(x)
    if nccl.carries(outgoing):
        nccl.exchange(nccl.Message("send", outgoing, dst))
    else:
        dist.send(outgoing, dst)


def recv(like: Tensor, src: int) -> Tensor:
    out = like.new_empty(like.shape)
    incoming = _carrier(out)
    if nccl.carries(incoming):
        nccl.exchange(nccl.Message("recv", incoming, src))
    else:
        dist.recv(incoming, src)
    return out


def send_recv(x: Tensor, dst: int, like: Tensor, src: int) -> Tensor:
    out = like.new_empty(like.shape)
    outgoing = _outgoing(x)
    incoming = _carrier(out)
    if nccl.carries(outgoing, incoming):
        nccl.exchange(nccl.Message("send", outgoing, dst), nccl.Message("recv", incoming, src))
        return out
    both = [dist.P2POp(dist.isend, outgoing, dst), dist.P2POp(dist.irecv, incoming, src)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return out


def _outgoing(x: Tensor) -> Tensor:
    """A backend reads memory, so a view's lazy conjugation or negation must be carried out first."""
    return _carrier(x.detach().resolve_conj().resolve_neg().contiguous())


def _carrier(x: Tensor) -> Tensor:
    """The memory of `x`, under a dtype that the backends know. A meta tensor has none: the ranks only meet."""
    if x.is_meta:
        return torch.empty(0, dtype=torch.uint8, device=world.device())
    return x if x.dtype in _KNOWN else x.view(_KNOWN_BY_WIDTH[x.dtype.itemsize])


def _as_real(x: Tensor) -> Tensor:
    """torch does this for each of its collectives but reduce_scatter."""
    return torch.view_as_real(x) if x.is_complex() else x
