"""What a parameter carries: its layout, and from that, every sum that its gradient still owes."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis, Mesh
from ..transport.torch_internals import eager
from .layout import Layout


class Owner(Protocol):
    """The record of the model that a parameter is part of."""

    mesh: Mesh
    owes_an_average: bool

    def claim(self, parameter: Tensor) -> "Placement": ...

    def gradient_arrived(self, parameter: Tensor) -> None: ...


@dataclass(eq=False)
class Placement:
    """Ranks that hold copies of a block, but do different work with it, each find only a share of its gradient.

    who holds the copies    their work differs in    they                    when
    `shares`                tokens or heads          add their shares        as each gradient is computed
    `holders`               layers                   add their shares        at the end of a pipeline's step
    `replicas`              rows of the batch        average their shares    at the end of a backward pass
    """

    layout: Layout
    shares: Axis | None = None
    holders: Axis | None = None
    tie: str = ""  # what all of `holders` call this weight
    replicas: Axis | None = None
    agreed: bool = False  # have the copies been made equal?
    tie_agreed: bool = True  # and those on other stages?
    under_fsdp: bool = False  # then torch looks after the replicas
    owner: Owner | None = None
    _hooks: set[str] = field(default_factory=set)

    @property
    def is_split(self) -> bool:
        return self.layout.mesh[self.layout.spec.axes].size > 1

    def copies_along(self, axis: Axis) -> Axis:
        """The part of `axis` whose ranks hold the same block. Different blocks have nothing to add up."""
        return axis.mesh[tuple(dim for dim in axis.dims if dim not in self.layout.spec.axes)]

    def attach(self, parameter: Tensor) -> None:
        """Put this on `parameter`, with the hooks that its sums need."""
        vars(parameter)["_lablib_placement"] = self
        if is_dtensor(parameter) or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        wanted = set()
        if self.shares or self._replicas_with_other_blocks() > 1:
            wanted.add("finish")
        if self.replicas:
            wanted.add("announce")
        new = wanted - self._hooks
        if not new or parameter.is_inference():
            return
        trained = parameter.requires_grad
        parameter.requires_grad_()  # a frozen weight takes no hook, but may be thawed later
        if "finish" in new:
            parameter.register_hook(_finisher(weakref.ref(self)))
        if "announce" in new:
            parameter.register_post_accumulate_grad_hook(_announce)
        parameter.requires_grad_(trained)
        self._hooks |= new

    def finish(self, grad: Tensor) -> Tensor:
        if self.shares:
            grad = comm.all_reduce(grad, self.copies_along(self.shares))
        # A block that all replicas use has received the sum of their gradients, and should have the mean.
        replicas = self._replicas_with_other_blocks()
        return grad / replicas if replicas > 1 else grad

    def _replicas_with_other_blocks(self) -> int:
        return self.replicas.size // self.copies_along(self.replicas).size if self.replicas else 1

    def __getstate__(self) -> dict[str, object]:
        """A copy belongs to another tensor, which has no hooks and is in no model yet."""
        return vars(self) | {"owner": None, "_hooks": set()}


# The garbage collector cannot see all that torch's hooks hold, so these must not hold the model.
def _finisher(placement: weakref.ref[Placement]) -> Callable[[Tensor], Tensor]:
    @torch.utils.hooks.unserializable_hook
    def finish(grad: Tensor) -> Tensor:
        alive = placement()
        return alive.finish(grad) if alive else grad

    return finish


@eager
def _announce(parameter: Tensor) -> None:
    placement = placement_of(parameter)
    if placement is None or placement.owner is None:
        raise ValueError(
            "this is a copy of a part of a data-parallel model, so nothing averages its gradients. "
            "Copy the whole model, or call parallelize(part, mesh)."
        )
    placement.owner.gradient_arrived(parameter)


def placement_of(tensor: Tensor) -> Placement | None:
    return getattr(tensor, "_lablib_placement", None)


def is_split(tensor: Tensor) -> bool:
    placement = placement_of(tensor)
    return placement is not None and placement.is_split


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing the class takes a second


def layout_of(parameter: Tensor) -> Layout:
    """How a parameter is spread over its mesh. One that was never sharded is whole, on a mesh of one."""
    placement = placement_of(parameter)
    return placement.layout.to(parameter.dtype) if placement else whole_layout(parameter, Mesh())


def whole_layout(tensor: Tensor, mesh: Mesh) -> Layout:
    return Layout(mesh, "R" * tensor.ndim, tensor.shape, dtype=tensor.dtype)
