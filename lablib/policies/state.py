"""A sharded model's weights, made whole again."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import comm
from ..comm import world
from ..comm.collectives import all_gather_json
from ..pipeline.stages import Stages
from ..sharding.placement import layout_of


def unwrapped(model: nn.Module) -> Any:
    """The module whose parameters have the unsharded model's names."""
    return model.model if isinstance(model, Stages) else model


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Whole tensors under the unsharded model's keys, on every rank. Every rank of the mesh must call it."""
    local = unwrapped(model).state_dict(keep_vars=True)
    gathered = {id(t): t for t in local.values()}  # a tied weight travels once, and stays one tensor
    gathered = {key: layout_of(t).gather(t.detach()) for key, t in gathered.items()}
    own = {name: gathered[id(t)] for name, t in local.items()}
    if not isinstance(model, Stages):
        return own
    axis, whole = model.mesh["pp"], {}
    device = next((t.device for t in own.values()), world.device())
    described = all_gather_json({name: [str(t.dtype)[6:], list(t.shape)] for name, t in own.items()}, axis)
    for src, tensors in enumerate(described):
        for name, (dtype, shape) in tensors.items():
            ours, dtype = src == axis.index, getattr(torch, dtype)
            x = own[name] if ours else torch.empty(shape, dtype=dtype, device=device)
            whole[name] = comm.broadcast(x, axis, src=src)
    return whole
