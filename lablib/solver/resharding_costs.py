"""What it costs to turn one node's output into what the next one needs: the cheapest reshard between two specs."""

import functools
import math
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.reshard import SpecGraph
from ..sharding.spec import Dims, ShardingSpec
from .graph import Node
from .rules import Shape


def resharding_cost(
    producer: Node, produced: ShardingSpec, user: Node, needed: ShardingSpec, mesh: Mesh
) -> float:
    """Modelled seconds, forward and backward. A reshard that is not allowed costs infinity."""
    if produced == needed:
        return 0.0
    if user.pinned or producer.parts:
        return math.inf
    forward_only = not producer.gets_grad_from(user)
    table = _all_pairs(mesh, producer.shape, producer.dtype, forward_only)
    return float(table.costs[table.number[produced.dims], table.number[needed.dims]])


class _CostTable(NamedTuple):
    number: dict[Dims, int]  # each spec's row and column
    costs: NDArray[np.float64]  # [from, to]


@functools.lru_cache(maxsize=64)
def _all_pairs(mesh: Mesh, shape: Shape, dtype: torch.dtype, forward_only: bool) -> _CostTable:
    """The cost from each spec to each other. This is `plan_reshard`'s graph, but SciPy searches it all at once."""
    from scipy.sparse import csgraph

    whole = Layout(mesh, "R" * len(shape), shape, dtype=dtype)
    graph = SpecGraph(whole, may_owe=(), model="physical", forward_only=forward_only)

    # Walk the graph breadth first, to number its vertices and list its edges.
    index = {graph.start: 0}
    waiting = deque([graph.start])
    edges = []
    while waiting:
        vertex = waiting.popleft()
        for step, neighbour in graph.edges(vertex):
            if neighbour not in index:
                index[neighbour] = len(index)
                waiting.append(neighbour)
            edges.append((index[vertex], index[neighbour], graph.weight(step, vertex, neighbour)))

    one_step = np.full((len(index), len(index)), math.inf)
    for start, end, weight in edges:
        one_step[start, end] = min(one_step[start, end], weight)
    costs = csgraph.dijkstra(csgraph.csgraph_from_dense(one_step, null_value=math.inf))
    return _CostTable({vertex.dims: i for vertex, i in index.items()}, costs)
