"""ZeRO splits what the replicas would hold copies of. A replica's share of a weight is one more layout."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm import Axis
from ..comm.mesh import Subset
from .layout import Layout
from .placement import Placement, layout_of, placement_of
from .spec import ShardingSpec


class Cut(NamedTuple):
    dim: int
    sizes: list[int]  # of each rank's share, along `dim`


class Shares(NamedTuple):
    """How the ranks of `axis`, which compute with the same block of a weight, share it out."""

    axis: Axis
    dim: int
    sizes: list[int]  # of each rank's share, along `dim`
    layout: Layout  # of the shares, in the whole weight

    @property
    def cut(self) -> Cut:
        return Cut(self.dim, self.sizes)

    def own(self, block: Tensor) -> Tensor:
        """This rank's share, as a view of `block`."""
        start = sum(self.sizes[: self.axis.index])
        return block.narrow(self.dim, start, self.sizes[self.axis.index])


@functools.lru_cache(maxsize=1024)
def share_out(layout: Layout, replicas: Axis) -> Shares | None:
    """Split the first dimension that is still whole: on Mesh(dp=2, tp=2), S1R becomes S1S0, and RR becomes S0R.

    None if there is no such dimension, as in a column layer's bias. Such weights are tiny, and stay as they are.
    """
    axis = Placement(layout).copies_along(replicas)
    if axis.size == 1 or isinstance(axis, Subset):
        return None
    for dim, length in enumerate(layout.shape):
        if layout.axis(dim).size == 1 and length >= axis.size:
            splitting = list(layout.spec.dims)  # for each dimension, the mesh axes that split it
            splitting[dim] = axis.dims
            split = layout.with_spec(ShardingSpec(tuple(splitting)))
            return Shares(axis, dim, split.block_sizes(dim), split)
    return None


def shares_of(weight: Tensor) -> Shares | None:
    """At stages 1 and 2 a weight is whole on each replica, but its gradient and optimiser state are shares."""
    placement = placement_of(weight)
    if placement is None or placement.replicas is None or placement.zero not in (1, 2):
        return None
    return share_out(placement.layout, placement.replicas)


def shares_of_whole(weight: Tensor) -> Shares:
    """`shares_of`, for a weight that is known to have some."""
    shares = shares_of(weight)
    assert shares is not None
    return shares


def shares_of_gathered(share: Tensor) -> Shares:
    """At stage 3 the parameter itself is a share."""
    placement = placement_of(share)
    assert placement and placement.gathered and placement.replicas
    shares = share_out(placement.gathered, placement.replicas)
    assert shares is not None
    return shares


def gradient_layout(weight: Tensor) -> Layout:
    """That of the weight's gradient once it has been averaged, and so of what an optimiser keeps for it."""
    shares = shares_of(weight)
    return layout_of(weight) if shares is None else shares.layout.to(weight.dtype)


def widened(weight: Tensor, grad: Tensor) -> Tensor:
    """A gradient of the weight's shape, to which more can be added. Averaging it gives a share back as it was."""
    shares = shares_of(weight)
    if shares is None or grad.shape == weight.shape:
        return grad
    whole = torch.zeros_like(weight)
    shares.own(whole).add_(grad.detach(), alpha=shares.axis.size)  # the other replicas have zeros here
    return whole


def set_gradient(weight: Tensor, grad: Tensor | None) -> None:
    """As `weight.grad = grad`, which would refuse a share for its shape."""
    if grad is None or (grad.shape, grad.dtype) == (weight.shape, weight.dtype):
        weight.grad = grad
        return
    weight.grad = weight.new_empty(()).expand(weight.shape)
    weight.grad.data = grad
