"""The cheapest way from one layout to another is a shortest path: specs are the vertices, and steps the edges."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..comm import Axis
from .cost import Cost, check_model, get_comm_cost, price
from .layout import Layout, check_block, explicit_dims, longest_chunk
from .machinery.search_limit import SearchLimit
from .spec import Axes, Dims, ShardingSpec
from .steps import COLLECTIVES, CommPattern, CommSpec, move_axes


def plan_reshard(
    layout: Layout, target: str | ShardingSpec, *, model: str = "physical", forward_only: bool = False
) -> "ReshardPlan":
    """The cheapest plan from `layout` to the spec `target`. Planning needs no ranks.

    model: the cost model. "physical" counts seconds, and "colossalai" uses that library's formulas.
    forward_only: leave out the cost of carrying the gradient back.
    """
    check_model(model)
    spec = Layout(layout.mesh, target, layout.shape).spec  # this refuses a target that does not fit
    goal = Vertex(spec.dims, spec.partial, explicit=frozenset())
    graph = SpecGraph(layout, may_owe=spec.partial, model=model, forward_only=forward_only)
    route = next(route for route in shortest_routes(graph) if route.end == goal)
    return ReshardPlan(layout, route.steps, model=model, forward_only=forward_only)


class Vertex(NamedTuple):
    """A spec as a bare tuple, because a search makes many thousands of them."""

    dims: Dims
    partial: Axes
    explicit: frozenset[int]  # the dimensions still cut at sizes that the user chose, such as between heads


class Route(NamedTuple):
    """Routes sort by cost, then by their number of steps, then by which was found first."""

    cost: float
    length: int
    order: int
    end: Vertex
    steps: tuple[CommSpec, ...]


def shortest_routes(graph: "SpecGraph") -> Iterator[Route]:
    """Dijkstra's algorithm: the cheapest route to each spec that can be reached, cheapest first."""
    order = itertools.count()
    best = {graph.start: Route(cost=0.0, length=0, order=next(order), end=graph.start, steps=())}
    frontier = [best[graph.start]]
    visited = set()
    while frontier:
        route = heapq.heappop(frontier)  # the cheapest one, so no other route to its end can beat it
        if route.end in visited:
            continue
        visited.add(route.end)
        yield route
        for step, neighbour in graph.edges(route.end):
            if neighbour in visited:
                continue
            cost = route.cost + graph.weight(step, route.end, neighbour)
            known = best.get(neighbour)
            if known is None or _is_better(cost, route.length + 1, than=known):
                better = Route(cost, route.length + 1, next(order), neighbour, (*route.steps, step))
                best[neighbour] = better
                heapq.heappush(frontier, better)


def _is_better(cost: float, length: int, than: Route) -> bool:
    if math.isclose(cost, than.cost, rel_tol=1e-12):  # equal but for rounding
        return length < than.length
    return cost < than.cost


class SpecGraph:
    """The specs of one tensor, and the steps between them. Only the axes in `may_owe` may come to owe a sum."""

    def __init__(self, source: Layout, *, may_owe: Axes, model: str, forward_only: bool) -> None:
        self.start = Vertex(source.spec.dims, source.spec.partial, explicit_dims(source))
        self._source = source
        self._mesh_axes = set(range(source.mesh.ndim))
        self._may_owe = set(may_owe)
        self._model = model
        self._forward_only = forward_only
        self._limit = SearchLimit(source)
        self._cached_block = functools.cache(self._largest_block)
        self._cached_price = functools.cache(self._price)

    def edges(self, vertex: Vertex) -> Iterator[tuple[CommSpec, Vertex]]:
        """Each step that can start from `vertex`, with the vertex that it leads to."""
        dims, partial, explicit = vertex
        steps = self._steps_from(dims, partial, explicit)
        self._limit.count(len(steps))  # raises if the search grows too large
        for step in steps:
            new_dims, new_partial = move_axes(step, dims, partial)
            if step.gather_dim in explicit:  # joining explicit blocks does away with them
                yield step, Vertex(new_dims, new_partial, explicit - {step.gather_dim})
            else:
                yield step, Vertex(new_dims, new_partial, explicit)

    def weight(self, step: CommSpec, before: Vertex, after: Vertex) -> float:
        """The cost of an edge: the block goes forward through the step, and the result's gradient comes back."""
        cost = self._cached_price(step.pattern.forward, self._cached_block(before), step.axes)
        if not self._forward_only:
            cost += self._cached_price(step.pattern.backward, self._cached_block(after), step.axes)
        return cost

    def _steps_from(self, dims: Dims, partial: Axes, explicit: frozenset[int]) -> list[CommSpec]:
        """A mesh axis splits a dimension, owes a sum, or holds copies. A step gives it another of these jobs."""
        # A dimension with explicit sizes or parts cannot be cut any further.
        can_cut = tuple(dim for dim in range(len(dims)) if dim not in explicit)
        steps: list[CommSpec] = []
        for dim, splitting in enumerate(dims):
            # Only the last axes can leave: S01 is cut by axis 0 and then by 1, so it can become S0 but not S1.
            # Explicit blocks must be joined all at once.
            counts = [len(splitting)] if dim in explicit else self._axis_counts(splitting)
            for count in counts:
                axes = splitting[-count:]
                steps += _steps_from_split(axes, dim, can_cut, self._may_owe.issuperset(axes))
        for count in self._axis_counts(partial):
            for axes in itertools.combinations(partial, count):
                steps += _steps_from_partial(axes, can_cut)
        holding_copies = self._mesh_axes.difference(partial, *dims)  # they neither owe a sum nor split
        for axis in sorted(holding_copies):
            steps += _steps_from_copies(axis, can_cut, axis in self._may_owe)
        return steps

    def _axis_counts(self, axes: Axes) -> range:
        """How many of these axes one step may use. ColossalAI's steps use only one."""
        if axes and self._model == "colossalai":
            return range(1, 2)
        return range(1, len(axes) + 1)

    def _largest_block(self, vertex: Vertex) -> int:
        """The number of elements on the fullest rank."""
        elements = 1
        for dim, length in enumerate(self._source.shape):
            if dim in vertex.explicit:
                elements *= max(self._source.block_sizes(dim))
            else:
                elements *= longest_chunk(length, vertex.dims[dim], self._source.mesh)
        return elements

    def _price(self, op: str, elements: int, axes: Axes) -> float:
        return price(op, elements, self._source.dtype, Axis(self._source.mesh, axes), self._model)


@functools.cache
def _steps_from_split(axes: Axes, dim: int, can_cut: tuple[int, ...], may_owe: bool) -> list[CommSpec]:
    over = _as_written(axes)  # (0,) becomes 0
    steps = [CommSpec(CommPattern.GATHER_FWD_SPLIT_BWD, over, gather_dim=dim)]
    for other in can_cut:
        if other != dim:
            steps.append(CommSpec(CommPattern.ALL2ALL_FWD_ALL2ALL_BWD, over, gather_dim=dim, shard_dim=other))
    if may_owe:  # the target owes a sum here
        steps.append(CommSpec(CommPattern.PAD_FWD_SPLIT_BWD, over, gather_dim=dim))
    return steps


@functools.cache
def _steps_from_partial(axes: Axes, can_cut: tuple[int, ...]) -> list[CommSpec]:
    over = _as_written(axes)  # (0,) becomes 0
    steps = [CommSpec(CommPattern.ALLREDUCE_FWD_IDENTITY_BWD, over)]
    steps += [CommSpec(CommPattern.REDUCESCATTER_FWD_GATHER_BWD, over, shard_dim=dim) for dim in can_cut]
    return steps


@functools.cache
def _steps_from_copies(axis: int, can_cut: tuple[int, ...], may_owe: bool) -> list[CommSpec]:
    steps = [CommSpec(CommPattern.SPLIT_FWD_GATHER_BWD, axis, shard_dim=dim) for dim in can_cut]
    if may_owe:  # the target owes a sum here
        steps.append(CommSpec(CommPattern.ZERO_FWD_IDENTITY_BWD, axis))
    return steps


def _as_written(axes: Axes) -> int | Axes:
    """A step over one axis has `axis=0`, not `axis=(0,)`."""
    return axes[0] if len(axes) == 1 else axes


@dataclass(frozen=True, init=False, repr=False)
class ReshardPlan:
    """Steps from a layout. Call it on this rank's block to run them; gradients run them in reverse."""

    steps: tuple[CommSpec, ...]
    layouts: tuple[Layout, ...]  # before each step, and after the last
    model: str
    forward_only: bool

    def __init__(
        self,
        source: Layout,
        steps: Sequence[CommSpec],
        *,
        model: str = "physical",
        forward_only: bool = False,
    ) -> None:
        check_model(model)
        steps = tuple(steps)
        layouts = [source]
        for step in steps:
            layouts.append(step.after(layouts[-1]))
        # A frozen dataclass refuses plain assignment.
        vars(self).update(steps=steps, layouts=tuple(layouts), model=model, forward_only=forward_only)

    def __call__(self, local: Tensor) -> Tensor:
        check_block(self.source, local)
        for step, before in zip(self.steps, self.layouts):  # the layout that each step starts from
            local = step(local, before)
        return local

    @property
    def source(self) -> Layout:
        return self.layouts[0]

    @property
    def target(self) -> Layout:
        return self.layouts[-1]

    @property
    def cost(self) -> Cost:
        """The sum of the steps' costs."""
        plan_cost = {"forward": 0.0, "backward": 0.0, "total": 0.0}
        for step, layout in zip(self.steps, self.layouts):
            step_cost = get_comm_cost(layout, step, forward_only=self.forward_only, model=self.model)
            for key in plan_cost:
                plan_cost[key] += step_cost[key]
        return plan_cost

    def nbytes(self, rank: int | None = None, *, backward: bool = False) -> int:
        """The bytes that `rank` passes to collectives in one direction: what a trace will report."""
        total = 0
        for step, before, after in zip(self.steps, self.layouts, self.layouts[1:]):
            op = step.pattern.backward if backward else step.pattern.forward
            passed = after if backward else before  # a gradient has the shape of the step's result
            if op in COLLECTIVES and passed.mesh[step.axes].size > 1:
                total += passed.nbytes(rank)
        return total

    def __repr__(self) -> str:
        total = self.cost["total"]
        if self.model == "physical":
            cost = f"{total * 1e6:,.1f} µs, modelled"
        else:
            cost = f"{total:,.3f} in ColossalAI's units"
        lines = [f"{self.source.spec} to {self.target.spec} in {len(self.steps)} step(s): {cost}"]
        for step, before, after in zip(self.steps, self.layouts, self.layouts[1:]):
            lines.append(f"  {before.spec} -> {after.spec}: {step}")
        return "\n".join(lines)
