"""Each collective paired with the one that carries its gradient back.

One convention makes the pairs: wherever ranks hold copies of a tensor, each holds its whole gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..comm.machinery.gathers import cut, gather_with_sizes, swap_lengths
from ..transport.groups import chunk_sizes
from ..transport.torch_internals import eager

Move = Callable[[Tensor], Tensor]
Sizes = Sequence[int] | None


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.moves = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Pair.apply(grad, *ctx.moves), None, None


@eager
def _pair(x: Tensor, axis: Axis, forward: Move, backward: Move) -> Tensor:
    return x if axis.size == 1 else _Pair.apply(x, forward, backward)


def _identity(x: Tensor) -> Tensor:
    return x.view_as(x)


def _own_block(x: Tensor, axis: Axis, dim: int, sizes: Sizes) -> Tensor:
    return cut(x, axis.size, dim, sizes)[axis.index].clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, axis: Axis, dim: int, sizes: list[int]) -> Tensor:
    """An all-gather that fills in `sizes` if it is empty, for the backward pass to use."""
    whole, sizes[:] = gather_with_sizes(x, axis, dim, sizes or None)
    return whole


def allreduce_fwd_identity_bwd(x: Tensor, axis: Axis) -> Tensor:
    """Finish a sum. Each term of a sum has the sum's gradient, so nothing travels back."""
    return _pair(x, axis, partial(comm.all_reduce, axis=axis), _identity)


def identity_fwd_allreduce_bwd(x: Tensor, axis: Axis) -> Tensor:
    """Hand copies to ranks that will each do a share of the work. Their gradients are shares too."""
    return _pair(x, axis, _identity, partial(comm.all_reduce, axis=axis))


def gather_fwd_split_bwd(x: Tensor, axis: Axis, *, dim: int, sizes: Sizes = None) -> Tensor:
    """Join the blocks. Each rank then has the whole gradient, and keeps its own block of it."""
    along: Any = {"axis": axis, "dim": dim, "sizes": list(sizes or ())}
    return _pair(x, axis, partial(_gather, **along), partial(_own_block, **along))


def split_fwd_gather_bwd(x: Tensor, axis: Axis, *, dim: int, sizes: Sizes = None) -> Tensor:
    """Keep one block of a tensor that all ranks hold. The gradient's blocks are joined again."""
    along: Any = {"axis": axis, "dim": dim, "sizes": sizes or chunk_sizes(x.shape[dim], axis.size)}
    return _pair(x, axis, partial(_own_block, **along), partial(comm.all_gather, **along))


def reducescatter_fwd_gather_bwd(x: Tensor, axis: Axis, *, dim: int, sizes: Sizes = None) -> Tensor:
    """Finish a sum and split it, for half the traffic of an all-reduce."""
    along: Any = {"axis": axis, "dim": dim, "sizes": sizes or chunk_sizes(x.shape[dim], axis.size)}
    return _pair(x, axis, partial(comm.reduce_scatter, **along), partial(comm.all_gather, **along))


def gather_fwd_reducescatter_bwd(x: Tensor, axis: Axis, *, dim: int, sizes: Sizes = None) -> Tensor:
    """Join the blocks for ranks that will each do a share of the work: a gather and an identity in one."""
    along: Any = {"axis": axis, "dim": dim, "sizes": list(sizes or ())}
    return _pair(x, axis, partial(_gather, **along), partial(comm.reduce_scatter, **along))


def all2all_fwd_all2all_bwd(
    x: Tensor,
    axis: Axis,
    *,
    gather_dim: int,
    shard_dim: int,
    gather_sizes: Sizes = None,
    shard_sizes: Sizes = None,
) -> Tensor:
    """Move the split from `gather_dim` to `shard_dim`. The gradient moves it back."""
    old = gather_sizes or swap_lengths(x, axis, gather_dim)
    new = shard_sizes or chunk_sizes(x.shape[shard_dim], axis.size)
    there = partial(
        comm.all_to_all, axis=axis, split_dim=shard_dim, split_sizes=new, cat_dim=gather_dim, cat_sizes=old
    )
    back = partial(
        comm.all_to_all, axis=axis, split_dim=gather_dim, split_sizes=old, cat_dim=shard_dim, cat_sizes=new
    )
    return _pair(x, axis, there, back)


def zero_fwd_identity_bwd(x: Tensor, axis: Axis) -> Tensor:
    """Turn copies into a sum still owed: the first rank keeps the value, and the others hold zeros."""
    return _pair(x, axis, torch.zeros_like if axis.index else torch.clone, _identity)


def pad_fwd_split_bwd(x: Tensor, axis: Axis, *, dim: int, sizes: Sequence[int]) -> Tensor:
    """Turn blocks into a sum still owed: each rank puts zeros where the others' blocks go."""
    before, after = sum(sizes[: axis.index]), sum(sizes[axis.index + 1 :])
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (before, after))


__all__ = [
    "all2all_fwd_all2all_bwd",
    "allreduce_fwd_identity_bwd",
    "gather_fwd_reducescatter_bwd",
    "gather_fwd_split_bwd",
    "identity_fwd_allreduce_bwd",
    "pad_fwd_split_bwd",
    "reducescatter_fwd_gather_bwd",
    "split_fwd_gather_bwd",
    "zero_fwd_identity_bwd",
]
