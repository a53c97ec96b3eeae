"""The cheapest way from one layout to another: a shortest path, with specs as places and steps as roads."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .cost import Cost, check_model, get_comm_cost, price
from .layout import Layout, longest_chunk
from .spec import ShardingSpec
from .steps import COLLECTIVES, CommPattern, CommSpec, Dims

_MAX_SEARCH = 9_000_000  # shared among the steps that a search tries, which are slower with more axes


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
        layouts = itertools.accumulate(steps, lambda layout, step: step.after(layout), initial=source)
        vars(self).update(steps=tuple(steps), layouts=tuple(layouts), model=model, forward_only=forward_only)

    @property
    def source(self) -> Layout:
        return self.layouts[0]

    @property
    def target(self) -> Layout:
        return self.layouts[-1]

    @property
    def cost(self) -> Cost:
        costs = [self._cost_of(i) for i in range(len(self.steps))]
        return {key: sum((cost[key] for cost in costs), 0.0) for key in ("forward", "backward", "total")}

    def _cost_of(self, i: int) -> Cost:
        return get_comm_cost(self.layouts[i], self.steps[i], forward_only=self.forward_only, model=self.model)

    def nbytes(self, rank: int | None = None, *, backward: bool = False) -> int:
        """The bytes that `rank` passes to collectives in one direction: what a trace will report."""
        return sum(
            layout.nbytes(rank)
            for step, layout in zip(self.steps, self.layouts[backward:])
            if step.pattern.value[backward] in COLLECTIVES and layout.mesh[step.axes].size > 1
        )

    def __call__(self, local: Tensor) -> Tensor:
        self.source._check(local)
        for step, layout in zip(self.steps, self.layouts):
            local = step(local, layout)
        return local

    def __repr__(self) -> str:
        total = self.cost["total"]
        physical = self.model == "physical"
        cost = f"{total * 1e6:,.1f} µs, modelled" if physical else f"{total:,.3f} in ColossalAI's units"
        lines = [f"{self.source.spec} to {self.target.spec} in {len(self.steps)} step(s): {cost}"]
        lines += [
            f"  {a.spec} -> {b.spec}: {step}"
            for step, a, b in zip(self.steps, self.layouts, self.layouts[1:])
        ]
        return "\n".join(lines)


def plan_reshard(
    layout: Layout, target: str | ShardingSpec, *, model: str = "physical", forward_only: bool = False
) -> ReshardPlan:
    """The plan from `layout` to the spec `target` with the least total cost. Planning needs no ranks."""
    check_model(model)
    goal = Layout(layout.mesh, target, layout.shape).spec
    routes = shortest_routes(Roads(layout, goal.partial, model, forward_only))
    steps = next(steps for place, _, steps in routes if place == (goal.dims, goal.partial, frozenset()))
    return ReshardPlan(layout, steps, model=model, forward_only=forward_only)


# A spec's two fields, and the dimensions that are still in the source's explicit blocks. Bare tuples keep it quick.
Place = tuple[Dims, tuple[int, ...], frozenset[int]]


def shortest_routes(roads: "Roads") -> Iterator[tuple[Place, float, tuple[CommSpec, ...]]]:
    """Dijkstra's algorithm: every place that can be reached, nearest first, with its cost and the steps to it."""
    order = itertools.count()  # among equal costs: fewer steps, then the first found
    frontier: list[Any] = [(0.0, 0, next(order), roads.start, ())]
    best, done = {roads.start: (0.0, 0)}, set()
    while frontier:
        cost, length, _, here, steps = heapq.heappop(frontier)
        if here in done:
            continue
        done.add(here)
        yield here, cost, steps
        for step, there in roads.leaving(here):
            if there in done:
                continue
            offer = cost + roads.toll(step, here, there), length + 1
            if there not in best or _beats(offer, best[there]):
                best[there] = offer
                heapq.heappush(frontier, (*offer, next(order), there, (*steps, step)))


def _beats(new: tuple[float, int], old: tuple[float, int]) -> bool:
    return new[1] < old[1] if math.isclose(new[0], old[0], rel_tol=1e-12) else new[0] < old[0]


class Roads:
    """The steps that leave each place, and their costs. Only the axes in `may_owe` may come to owe a sum."""

    def __init__(self, source: Layout, may_owe: tuple[int, ...], model: str, forward_only: bool) -> None:
        self._source, self._may_owe, self._forward_only = source, set(may_owe), forward_only
        self._merges = model != "colossalai"  # its steps each use one axis
        odd = frozenset(dim for dim, cuts in enumerate(source._cuts) if cuts)
        self.start: Place = source.spec.dims, source.spec.partial, odd
        self._tries_left = _MAX_SEARCH // (source.mesh.ndim**2 + len(source.shape))
        self._block = functools.cache(self._largest_block)
        self._price = functools.cache(
            lambda op, n, axes: price(op, n, source.dtype.itemsize, source.mesh, axes, model)
        )

    def _largest_block(self, place: Place) -> int:
        (dims, _, odd), source = place, self._source
        return math.prod(
            max(source.block_sizes(dim)) if dim in odd else longest_chunk(length, dims[dim], source.mesh)
            for dim, length in enumerate(source.shape)
        )

    def toll(self, step: CommSpec, here: Place, there: Place) -> float:
        forward = self._price(step.pattern.forward, self._block(here), step.axes)
        if self._forward_only:
            return forward
        return forward + self._price(step.pattern.backward, self._block(there), step.axes)

    def leaving(self, place: Place) -> Iterator[tuple[CommSpec, Place]]:
        dims, partial, odd = place
        for step in self._steps(dims, partial, odd):
            self._tries_left -= 1
            if self._tries_left < 0:
                raise ValueError(
                    f"there are too many ways to reshard {len(dims)} dimensions over {self._source.mesh.ndim} "
                    "mesh axes. Merge some axes, or give the steps yourself: ReshardPlan(layout, steps)."
                )
            if step.shard_dim not in odd and (self._merges or len(step.axes) == 1 or step.gather_dim in odd):
                yield step, (*step._move(dims, partial), odd and odd - {step.gather_dim})

    def _steps(self, dims: Dims, partial: tuple[int, ...], odd: frozenset[int]) -> Iterator[CommSpec]:
        everywhere = range(len(dims))
        for dim, own in enumerate(dims):
            for axes in [own] if dim in odd else [own[i:] for i in reversed(range(len(own)))]:
                yield _step("GATHER_FWD_SPLIT_BWD", axes, dim, None)
                yield from (_step("ALL2ALL_FWD_ALL2ALL_BWD", axes, dim, to) for to in everywhere if to != dim)
                if self._may_owe.issuperset(axes):
                    yield _step("PAD_FWD_SPLIT_BWD", axes, dim, None)
        for count in range(1, len(partial) + 1):
            for axes in itertools.combinations(partial, count):
                yield _step("ALLREDUCE_FWD_IDENTITY_BWD", axes, None, None)
                yield from (_step("REDUCESCATTER_FWD_GATHER_BWD", axes, None, to) for to in everywhere)
        for axis in sorted(set(range(self._source.mesh.ndim)).difference(partial, *dims)):
            yield from (_step("SPLIT_FWD_GATHER_BWD", (axis,), None, to) for to in everywhere)
            if axis in self._may_owe:
                yield _step("ZERO_FWD_IDENTITY_BWD", (axis,), None, None)


@functools.cache
def _step(pattern: str, axes: tuple[int, ...], gather_dim: int | None, shard_dim: int | None) -> CommSpec:
    return CommSpec(
        CommPattern[pattern], axes if len(axes) > 1 else axes[0], gather_dim=gather_dim, shard_dim=shard_dim
    )
