"""Norms and scaling for every kind of gradient that torch has: empty, sparse, complex, or split again by FSDP."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_  # bound now, before the guards put a warning in front of it

from ...sharding.placement import is_dtensor
from ...transport import world
from ...transport.torch_internals import is_flattened_by_fsdp

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def refuse_flattened(weights: Sequence[Tensor]) -> None:
    if any(map(is_flattened_by_fsdp, weights)):
        raise ValueError("FullyShardedDataParallel hides its layouts: use its own clip_grad_norm_ method")


def zero_norm(weights: Sequence[Tensor]) -> Tensor:
    """A zero with the dtype and the device in which to take the norms of these weights' gradients."""
    if not weights:
        return torch.zeros((), dtype=torch.float64, device=world.device())
    any_double = any(weight.dtype == torch.float64 for weight in weights)
    return torch.zeros((), dtype=torch.float64 if any_double else torch.float32, device=weights[0].device)


def norm_of(grad: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    """The norm of one block's gradient. If it is a DTensor, all ranks that hold a piece must call this."""
    if is_dtensor(grad):
        grad = _norms_of_the_pieces(cast("DTensor", grad), norm_type, dtype)
    if grad.numel() == 0:
        return grad.new_zeros((), dtype=dtype)
    grad = grad.to_dense()
    if grad.is_complex():
        grad = grad.abs()
    return torch.linalg.vector_norm(grad, norm_type, dtype=dtype)


def _norms_of_the_pieces(grad: "DTensor", norm_type: float, dtype: torch.dtype) -> Tensor:
    """FSDP has split this block again. The norm of its pieces' norms is its own."""
    from torch.distributed.tensor import DTensor, Shard

    if any(placement.is_partial() for placement in grad.placements):
        return grad.full_tensor()
    placements = [placement if placement.is_replicate() else Shard(0) for placement in grad.placements]
    own = norm_of(grad.to_local(), norm_type, dtype).reshape(1)
    return DTensor.from_local(own, grad.device_mesh, placements).full_tensor()


def scale_gradients(weights: Sequence[Tensor], max_norm: float, total_norm: Tensor) -> None:
    """Multiply each by max_norm / total_norm, if that is below 1."""
    # torch cannot scale plain tensors and DTensors in one call.
    clip_grads_with_norm_([weight for weight in weights if not is_dtensor(weight)], max_norm, total_norm)
    clip_grads_with_norm_([weight for weight in weights if is_dtensor(weight)], max_norm, total_norm)
