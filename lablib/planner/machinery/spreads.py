"""How a call's ranks lie on the servers. A dry run's rank also stands for ranks whose groups lie less well."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...comm import Axis, Event, Mesh, Trace


class Spread(NamedTuple):
    """The greater of two costs more."""

    servers: int
    imbalance: int
    group: tuple[int, ...]


def seating(group: Sequence[int], per_server: int) -> tuple[int, int, int]:
    """How many servers the group is on, and the most and the fewest of its ranks on one of them."""
    return _seating(group if isinstance(group, range) else tuple(group), per_server)


@functools.lru_cache(maxsize=1024)
def _seating(group: Sequence[int], per_server: int) -> tuple[int, int, int]:
    skipped = 0
    if isinstance(group, range) and len(group) > 4 * per_server:  # it may have millions, and repeats itself
        periods = len(group) // per_server - 3
        skipped = periods * min(group.step, per_server)
        group = group[periods * per_server :]
    members = Counter(rank // per_server for rank in group).values()
    return skipped + len(members), max(members), min(members)


def widest_spread(event: Event, trace: Trace, places: dict[int, int], per_server: int) -> Spread:
    """Of the event's group, and of those in which the ranks that `trace` stands for make the same call."""
    group = tuple(sorted(event.group or [trace.rank]))
    shifts = {shift % per_server for shift in _shifts(event, group, trace, places)}
    return max(_spread(tuple(rank + shift for rank in group), per_server) for shift in {0, *shifts})


def _spread(group: tuple[int, ...], per_server: int) -> Spread:
    servers, most, fewest = seating(group, per_server)
    return Spread(servers, most - fewest, group)


def _shifts(event: Event, group: tuple[int, ...], trace: Trace, places: dict[int, int]) -> list[int]:
    """From `group` to each of the others. In a mesh, the groups along an axis differ only by a shift."""
    size = len(group)
    if len({places[rank] for rank in group}) == size:  # every other rank has the same position as this one
        return [rank - trace.rank for rank in trace.stands_for]
    stride = group[1] - group[0]
    is_an_axis = group == tuple(range(group[0], group[-1] + 1, stride)) and group[0] // stride % size == 0
    if event.op in ("send", "recv") or not is_an_axis:
        return []
    return [rank - rank // stride % size * stride - group[0] for rank in trace.stands_for]


class Placing(NamedTuple):
    """Enough of a mesh to price the messages inside a layer: one whose first ranks lie on the servers as its do."""

    mesh: Mesh
    ranks: range


@functools.lru_cache(maxsize=1024)
def placing_of(mesh: Mesh, per_server: int) -> Placing:
    inner = {axis: mesh[axis].size for axis in ("ep", "pp", "cp", "tp")}
    if inner["ep"] == 1:  # then stages are no different from replicas
        inner["pp"] = 1
    span = math.prod(inner.values())
    copies = min(mesh.size, math.lcm(span, per_server)) // span  # after these, the servers' borders repeat
    return Placing(Mesh((copies, *inner.values()), names=("dp", *inner)), range(copies * span))


@functools.lru_cache(maxsize=1024)
def group_of(axis: Axis) -> Sequence[int]:
    """Rank 0 and its peers. Where they are evenly spaced, millions take no room."""
    mesh = axis.mesh
    dims = [dim for dim in axis.dims if mesh.shape[dim] > 1]
    stride = math.prod(mesh.shape[max(dims) + 1 :])
    if math.prod(mesh.shape[min(dims) :]) == stride * axis.size:
        return range(0, stride * axis.size, stride)
    return axis.ranks_of(0)
