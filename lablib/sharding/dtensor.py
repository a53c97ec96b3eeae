"""Our specs list mesh axes per tensor dimension. DTensor lists a placement per mesh axis. Translate."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..comm import Mesh
from ..transport.torch_internals import strided_shard
from .spec import ShardingSpec


def to_placements(spec: ShardingSpec, mesh: Mesh) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    placements: list[Any] = [Partial() if axis in spec.partial else Replicate() for axis in range(mesh.ndim)]
    for dim, axes in enumerate(spec.dims):
        for i, axis in enumerate(axes):
            # DTensor cuts in the order of the axes. For S10, it must be told how many cuts came first.
            earlier = math.prod(mesh.shape[other] for other in axes[:i] if other > axis)
            placements[axis] = Shard(dim) if earlier == 1 else strided_shard(dim, earlier)
    return tuple(placements)


def from_placements(placements: Sequence[Any], mesh: Mesh, ndim: int) -> ShardingSpec:
    partial = tuple(axis for axis, placement in enumerate(placements) if placement.is_partial())
    dims = [
        [a for a, placement in enumerate(placements) if getattr(placement, "dim", None) == d]
        for d in range(ndim)
    ]
    for orders in itertools.product(*map(itertools.permutations, dims)):
        spec = ShardingSpec(orders, partial)
        if list(map(repr, to_placements(spec, mesh))) == list(map(repr, placements)):
            return spec
    raise ValueError(f"no spec means {tuple(placements)}: a spec has shards, copies and pending sums only")
