"""Two tools that must see the whole model's gradients: clipping by their norm, and skipping a step that overflowed."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_

from .. import comm
from ..comm import Axis, Mesh
from ..comm.mesh import all_ranks
from ..sharding.machinery.guards import parameters_of
from ..sharding.placement import is_dtensor, placement_of
from ..transport import world
from ..transport.torch_internals import ScalerThatAsks, is_flattened_by_fsdp
from .base import peers
from .record import mesh_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Iterable[Tensor], max_norm: float, *, norm_type: float = 2.0
) -> Tensor:
    """As torch's, but by the norm of the whole model, which it returns. Every rank of the mesh must call it."""
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type is positive, or inf; got {norm_type}")
    if isinstance(parameters, nn.Module):
        tensors: list[Tensor] = list(parameters.parameters())
        mesh = mesh_of(parameters)
    else:
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        mesh = _mesh_of_list(tensors)
    if any(map(is_flattened_by_fsdp, tensors)):
        raise ValueError("FullyShardedDataParallel hides its layouts: use its own clip_grad_norm_ method")

    dtype = torch.float64 if not tensors or any(t.dtype == torch.float64 for t in tensors) else torch.float32
    norms = [torch.zeros((), dtype=dtype, device=tensors[0].device if tensors else world.device())]
    for tensor in tensors:
        # Count each number once: of the ranks that hold copies of a block, only the first speaks up.
        counts = _is_the_first_copy(tensor, mesh)
        if tensor.grad is not None and (counts or is_dtensor(tensor)):
            norm = _norm(tensor.grad, norm_type, dtype)
            norms.append(norm if counts else torch.zeros_like(norm))
    own = torch.stack([norm.to(norms[0].device) for norm in norms]).double()
    if norm_type == math.inf:
        total = _over_the_mesh(own.max(), all_ranks(mesh), "max")
    else:
        total = _over_the_mesh(own.pow(norm_type).sum(), all_ranks(mesh), "sum") ** (1 / norm_type)

    for kind in False, True:  # torch cannot scale plain tensors and DTensors in one call
        clip_grads_with_norm_([t for t in tensors if is_dtensor(t) == kind], max_norm, total)
    return total.to(dtype)


class GradScaler(ScalerThatAsks):
    """torch's `GradScaler`, but if any rank's gradients overflow, all skip the step and lower the scale."""

    def __init__(self, device: str | None = None, *args: object, **kwargs: object) -> None:
        super().__init__(device or world.device().type, *args, **kwargs)  # type: ignore[arg-type]

    def _overflowed(self, optimizer: torch.optim.Optimizer, here: Tensor) -> Tensor:
        mesh = _mesh_of_list(parameters_of(optimizer))
        return _over_the_mesh(here, all_ranks(mesh), "max")


def _is_the_first_copy(parameter: Tensor, mesh: Mesh) -> bool:
    placement = placement_of(parameter)
    if placement is None:
        return peers(mesh).index == 0
    on_a_later_stage = placement.holders is not None and placement.holders.index > 0
    return placement.copies_along(peers(mesh)).index == 0 and not on_a_later_stage


def _mesh_of_list(parameters: Sequence[Tensor]) -> Mesh:
    """A stage with nothing to train has no parameter to ask, but the other stages wait for it."""
    return mesh_of(parameters) if parameters else Mesh(world.world_size())


def _over_the_mesh(value: Tensor, everyone: Axis, op: str) -> Tensor:
    if everyone.size == 1:
        return value
    return comm.all_reduce(value.to(world.device()), everyone, op=op).to(value.device)


def _norm(grad: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    if is_dtensor(grad):
        grad = _norms_of_the_pieces(grad, norm_type, dtype)
    if not grad.numel():
        return grad.new_zeros((), dtype=dtype)
    grad = grad.to_dense()
    return torch.linalg.vector_norm(grad.abs() if grad.is_complex() else grad, norm_type, dtype=dtype)


def _norms_of_the_pieces(grad: Any, norm_type: float, dtype: torch.dtype) -> Tensor:
    """FSDP has split this block again. The norm of its pieces' norms is its own."""
    from torch.distributed.tensor import DTensor, Shard

    if any(placement.is_partial() for placement in grad.placements):
        return grad.full_tensor()
    placements = [placement if placement.is_replicate() else Shard(0) for placement in grad.placements]
    own = _norm(grad.to_local(), norm_type, dtype).reshape(1)
    return DTensor.from_local(own, grad.device_mesh, placements).full_tensor()
