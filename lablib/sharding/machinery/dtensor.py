"""Our specs list the mesh axes of each tensor dimension. DTensor lists a placement for each mesh axis."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...comm import Mesh
from ...transport.torch_internals import strided_shard
from ..spec import ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement


def to_placements(spec: ShardingSpec, mesh: Mesh) -> tuple["Placement", ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard  # slow to import, so not at start-up

    placements: list[Placement] = [Replicate() for _ in range(mesh.ndim)]
    for axis in spec.partial:
        placements[axis] = Partial()
    for dim, axes in enumerate(spec.dims):
        for position, axis in enumerate(axes):
            # DTensor cuts in the order of the axes. For S10, it must be told how many cuts came first.
            earlier = math.prod(mesh.shape[other] for other in axes[:position] if other > axis)
            placements[axis] = Shard(dim) if earlier == 1 else strided_shard(dim, earlier)
    return tuple(placements)


def from_placements(placements: Sequence["Placement"], mesh: Mesh, ndim: int) -> ShardingSpec:
    """The placements say which axes split each dimension. Try those in every order, until one translates back."""
    partial = tuple(axis for axis, placement in enumerate(placements) if placement.is_partial())
    split_dims = [getattr(placement, "dim", None) for placement in placements]
    orders = []
    for dim in range(ndim):
        axes = [axis for axis, split_dim in enumerate(split_dims) if split_dim == dim]
        orders.append(itertools.permutations(axes))
    wanted = repr(tuple(placements))
    for dims in itertools.product(*orders):
        spec = ShardingSpec(dims, partial)
        if repr(to_placements(spec, mesh)) == wanted:
            return spec
    raise ValueError(f"no spec means {wanted}: a spec has shards, copies and pending sums only")
