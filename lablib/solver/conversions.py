"""What it costs to turn one node's output into what the next one needs: the cheapest reshard between two specs."""

import functools
import math

import numpy as np
import torch

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.reshard import Roads
from ..sharding.spec import ShardingSpec
from ..sharding.steps import Dims
from .graph import Node


def conversion(tensor: Node, made: ShardingSpec, needed: ShardingSpec, user: Node, mesh: Mesh) -> float:
    if made == needed:
        return 0.0
    if user.pinned or tensor.parts:
        return math.inf
    number, costs = _all_costs(mesh, tensor.shape, tensor.dtype, not tensor.returns_grad(user))
    return float(costs[number[made.dims], number[needed.dims]])


@functools.lru_cache(maxsize=64)
def _all_costs(
    mesh: Mesh, shape: tuple[int, ...], dtype: torch.dtype, forward_only: bool
) -> tuple[dict[Dims, int], np.ndarray]:
    """A number for each spec, and the cost from each to each: `plan_reshard`'s roads, searched all at once."""
    from scipy.sparse import csgraph

    roads = Roads(Layout(mesh, "R" * len(shape), shape, dtype=dtype), (), "physical", forward_only)
    places = [roads.start]
    number = {roads.start: 0}
    tolls = []
    for here in places:  # it grows as we go
        for step, there in roads.leaving(here):
            if there not in number:
                number[there] = len(places)
                places.append(there)
            tolls.append((number[here], number[there], roads.toll(step, here, there)))
    direct = np.full((len(places), len(places)), math.inf)
    for start, end, toll in tolls:
        direct[start, end] = min(direct[start, end], toll)
    costs = csgraph.dijkstra(csgraph.csgraph_from_dense(direct, null_value=math.inf))
    return {dims: i for (dims, _, _), i in number.items()}, costs
