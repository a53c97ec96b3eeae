"""Ranks have their own seeds, so fresh weights differ. Find out whether copies are equal, and make them so."""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..transport import world


def checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().to_dense().resolve_conj().flatten().contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy()) if flat.numel() else 0  # type: ignore[arg-type]


def differing(tensors: Mapping[str, Tensor], axis: Axis) -> list[str]:
    """The names of those whose values are not the same on all ranks. It takes one small message."""
    real = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
    if axis.size == 1 or not real:
        return []
    own = [[hash(tuple(tensor.shape)), checksum(tensor)] for tensor in real.values()]
    everyone = comm.all_gather(torch.tensor([own], device=world.device()), axis, sizes=[1] * axis.size)
    names = []
    for name, (other_shape, other_values) in zip(real, (everyone != everyone[0]).any(0).tolist()):
        if other_shape:
            raise ValueError(
                f"{name} has another shape on another rank. If you split it yourself, make it with "
                "shard_parameter(whole, layout); otherwise build the same model on every rank."
            )
        if other_values:
            names.append(name)
    return names


@torch.no_grad()
def agree(named_tensors: Iterable[tuple[str, Tensor]], axis: Axis) -> None:
    """Give every rank the first rank's values, in place. Those that are equal already do not travel."""
    tensors = dict(named_tensors)
    for name in differing(tensors, axis):
        tensors[name].copy_(comm.broadcast(tensors[name], axis))
