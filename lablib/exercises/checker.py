"""An `Exercise` runs the learner's function on live ranks, on fresh random inputs, within a `Budget`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..comm import Event, Mesh, Trace, trace
from ..runtime.cluster import cluster_of
from ..runtime.errors import DeadlockError, RankError
from ..sharding.cost import ring_cost
from ..sharding.layout import Layout
from ..sharding.machinery.explain import explain, settled
from ..sharding.steps import COLLECTIVES
from ..transport import world
from .task import Task


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on each rank, forward and backward together. Bytes are those that the ring algorithms would send."""

    nbytes: float | None = None
    calls: int | None = None
    ops: Sequence[str] | None = None  # the only calls allowed
    peers: int | None = None  # how many ranks it may send to

    def _problem(self, traces: Sequence[Trace]) -> str | None:
        for record in traces:
            banned = [e.op for e in record.events if self.ops is not None and e.op not in self.ops]
            if banned:
                allowed = f"only {', '.join(self.ops)}" if self.ops else "no messages at all"
                return f"rank {record.rank} calls {banned[0]}, and this exercise allows {allowed}."
            if self.nbytes is not None and (sent := sum(map(_sent, record.events))) > self.nbytes + 0.5:
                return f"rank {record.rank} sends {sent:,.0f} bytes, and the budget is {self.nbytes:,.0f}."
            to = {e.peer for e in record.events if e.op == "send"}
            if self.peers is not None and len(to) > self.peers:
                return f"rank {record.rank} sends to {len(to)} different ranks, and may send to only {self.peers}."
            if self.calls is not None and len(record.events) > self.calls:
                return f"rank {record.rank} makes {len(record.events)} calls, and the budget is {self.calls}."
        return None


def _sent(event: Event) -> float:
    if event.op in COLLECTIVES:
        return ring_cost(event.op, event.nbytes, len(event.group))[1]
    return 0 if event.op == "recv" else event.nbytes


class Exercise(Task):
    """The learner writes `f(*blocks, mesh)`. It must give each rank its block of `reference(*whole_tensors)`.

    inputs: a name and a layout for each argument. Floats are normal, times `scale`, in float64.
        Integers are below `ids`.
    output: the spec of the result, or its whole layout.
    gradients: also check each float input's gradient, under a random upstream gradient.
    solutions: a Python file that defines a function called `name`.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Mapping[str, Layout],
        output: str | Layout,
        reference: Callable[..., Tensor],
        budget: Budget,
        gradients: bool = True,
        ids: int = 2,
        scale: float = 1.0,
        hints: Sequence[str] = (),
        solutions: str | Path | None = None,
    ) -> None:
        super().__init__(name, hints, solutions)
        if len({layout.mesh for layout in inputs.values()}) != 1:
            raise ValueError("an exercise needs one or more inputs, all on the same mesh")
        self.mesh = next(iter(inputs.values())).mesh
        self._inputs = inputs
        self._output = output
        self._reference = reference
        self._budget = budget
        self._gradients = gradients
        self._ids = ids
        self._scale = scale

    def _problem(self, answer: Callable[..., Any]) -> str | None:
        generator = torch.Generator()
        generator.seed()

        def draw(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
            if dtype.is_floating_point:
                return torch.randn(shape, generator=generator, dtype=torch.float64) * self._scale
            return torch.randint(self._ids, tuple(shape), generator=generator, dtype=dtype)

        layouts = list(self._inputs.values())
        wholes = [
            draw(x.shape, x.dtype).requires_grad_(self._gradients and x.dtype.is_floating_point)
            for x in layouts
        ]
        expected = self._reference(*wholes)
        output = self._output
        if not isinstance(output, Layout):
            output = Layout(self.mesh, output, expected.shape)
        upstream = draw(expected.shape)
        blocks = [_deal(whole.detach(), layout, draw) for whole, layout in zip(wholes, layouts)]
        upstreams = _deal(upstream, settled(output), draw) if self._gradients else None
        try:
            with cluster_of(self.mesh.size) as cluster:
                results, grads, traces = zip(*cluster.run(_attempt, answer, self.mesh, blocks, upstreams))
        except (RankError, DeadlockError) as error:
            if re.search(r"^NotImplementedError", str(error), re.MULTILINE):
                raise NotImplementedError from None
            return f"{type(error).__name__}: {error}"

        problem = explain("your result", dict(enumerate(results)), expected.detach(), output)
        if problem:
            return problem
        if self._gradients:
            expected.backward(upstream)
        for name, whole, layout, theirs in zip(self._inputs, wholes, layouts, zip(*grads)):
            if whole.grad is None:
                continue
            if any(grad is None for grad in theirs):
                return f"the values are right, but no gradient reaches {name}. Autograd does not see plain comm calls."
            problem = explain(f"the gradient of {name}", dict(enumerate(theirs)), whole.grad, settled(layout))
            if problem:
                return f"the values are right, but {problem}"
        problem = self._budget._problem(traces)
        return problem and f"the answer is right, but {problem}"


def _deal(whole: Tensor, layout: Layout, draw: Callable[..., Tensor]) -> list[Tensor]:
    """Every rank's block. Where a sum is owed, each gets a random term of it."""
    owed = layout.mesh[layout.spec.partial]
    terms = [draw(whole.shape) for _ in range(owed.size - 1)]
    terms.append(whole - sum(terms))
    return [settled(layout).shard(terms[owed.index_of(rank)], rank) for rank in range(layout.mesh.size)]


def _attempt(
    answer: Callable[..., Any], mesh: Mesh, blocks: list[list[Tensor]], upstreams: list[Tensor] | None
) -> Any:
    """On each rank."""
    rank = world.rank()
    device = world.device()
    leaves = [
        each[rank].to(device).requires_grad_(bool(upstreams) and each[rank].is_floating_point())
        for each in blocks
    ]
    with trace() as record:
        result = answer(*(leaf.clone() for leaf in leaves), mesh)
        if upstreams and isinstance(result, Tensor) and result.requires_grad:
            # With a wrong shape, still go back: our peers may be waiting there.
            fits = result.shape == upstreams[rank].shape
            result.backward(upstreams[rank].to(result) if fits else torch.zeros_like(result))
    return result.detach() if isinstance(result, Tensor) else result, [leaf.grad for leaf in leaves], record
