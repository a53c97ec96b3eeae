"""An `Exercise` runs the learner's function on live ranks, on fixed and fresh inputs, within a `Budget`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.cluster import Cluster, cluster_of
from ..sharding.layout import Layout
from ..sharding.machinery.explain import Close, explain, nearly_equal, settled
from .answers import Answer, at
from .attempt import Outcome, Stopped, attempt
from .budget import Budget
from .task import FIXED_SEED, Task
from .watching import homes_of

Changes = Mapping[str, Callable[[Tensor], Tensor]]  # by the name of an input


class _Trial(NamedTuple):
    when: str  # what is special about it, to open a message
    seed: int
    scale: float
    changes: Changes
    close: Close = nearly_equal


class Exercise(Task):
    """The learner writes `f(*blocks, mesh)`. It must give each rank its block of `reference(*whole_tensors)`.

    inputs: a name and a layout for each argument. Floats are normal, in float64. Integers are below `ids`.
    output: the spec of the result, or its whole layout.
    gradients: also check each float input's gradient, under a random upstream gradient.
    scale: multiplies the floats. If it is above 1, it does so in one trial, since large inputs hide small terms.
    solutions: a Python file that defines a function called `name`.
    edge_cases: more trials, such as `{"x is negative": {"x": lambda x: -x.abs()}}`, which change the drawn inputs.
    near_misses: from a likely cause to the reference that has that mistake.
    forbid: dotted names of the modules, classes and functions that the answer must not call.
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
        edge_cases: Mapping[str, Changes] | None = None,
        near_misses: Mapping[str, Callable[..., Tensor]] | None = None,
        forbid: Sequence[str] = (),
    ) -> None:
        super().__init__(name, hints, solutions, forbid)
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
        self._edge_cases = edge_cases or {}
        self._near_misses = near_misses or {}
        for words, changes in self._edge_cases.items():
            unknown = sorted(set(changes) - set(inputs))
            if unknown:
                raise ValueError(
                    f"the edge case {words!r} changes {unknown}, but the inputs are {list(inputs)}"
                )

    def _problem(self, answer: Answer) -> str | None:
        over_budget = None
        with cluster_of(self.mesh.size) as cluster:
            for trial in self._every_trial():
                try:
                    problem, outcomes = self._try(cluster, answer, trial)
                except Stopped as error:
                    return f"{trial.when}{error}"
                if problem:
                    return f"{trial.when}{problem}"
                spent = self._budget._problem([outcome.trace for outcome in outcomes])
                if spent and not over_budget:
                    over_budget = f"the answer is right, but {trial.when}{spent}"
        return over_budget

    def _every_trial(self) -> Iterator[_Trial]:
        """All but the last are the same at every check, so that it is never luck that catches a mistake."""
        usual = min(self._scale, 1.0)
        yield _Trial("", FIXED_SEED, usual, {})
        if self._scale > usual:
            yield _Trial("when the inputs are large, ", FIXED_SEED, self._scale, {})
        for words, changes in self._edge_cases.items():
            yield _Trial(f"when {words}, ", FIXED_SEED, usual, changes)
        yield _Trial("", self._fresh_seed(), usual, {}, _roughly_equal)

    def _try(self, cluster: Cluster, answer: Answer, trial: _Trial) -> tuple[str | None, list[Outcome]]:
        generator = torch.Generator().manual_seed(trial.seed)

        def draw(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
            if dtype.is_floating_point:
                return torch.randn(shape, generator=generator, dtype=torch.float64) * trial.scale
            return torch.randint(self._ids, tuple(shape), generator=generator, dtype=dtype)

        wholes = []
        blocks = []
        for name, layout in self._inputs.items():
            whole = draw(layout.shape, layout.dtype)
            if name in trial.changes:
                whole = trial.changes[name](whole).to(whole.dtype, copy=True)
            blocks.append(_deal(whole, layout, draw))
            wholes.append(whole.clone().requires_grad_(self._gradients and whole.is_floating_point()))
        expected = self._reference(*wholes)
        output = self._output
        if not isinstance(output, Layout):
            output = Layout(self.mesh, output, expected.shape)
        upstreams = None
        if self._gradients:
            upstream = draw(expected.shape)
            upstreams = _deal(upstream, settled(output), draw)
            expected.backward(upstream)

        outcomes = attempt(cluster, answer, self.mesh, blocks, upstreams, homes_of(self._forbid))
        problem = (
            next((outcome.borrowed for outcome in outcomes if outcome.borrowed), None)
            or self._wrong_result(outcomes, wholes, expected.detach(), output, trial.close)
            or self._wrong_gradient(outcomes, wholes, trial.close)
        )
        return problem, outcomes

    def _wrong_result(
        self, outcomes: list[Outcome], wholes: list[Tensor], expected: Tensor, output: Layout, close: Close
    ) -> str | None:
        results = {}
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome.result, str):
                no_return = " Is a `return` missing?" if outcome.result == "None" else ""
                problem = f"your result on rank {rank} is not a tensor, but {outcome.result}."
                return problem + no_return + at(outcome.returned_at)
            results[rank] = outcome.result
        wrong = explain("your result", results, expected, output, close)
        if wrong is None:
            return None
        for cause, mistaken in self._near_misses.items():
            if explain("", results, mistaken(*wholes).detach(), output, close) is None:
                wrong += f" Likely cause: {cause}"
                break
        if "NaN" in wrong:
            wrong += " Look for an exp of a large number, a log of 0, or a division by 0."
        exits = dict.fromkeys(outcome.returned_at for outcome in outcomes)
        return wrong + "".join(at(line) for line in exits)

    def _wrong_gradient(self, outcomes: list[Outcome], wholes: list[Tensor], close: Close) -> str | None:
        problems = {}
        for index, (name, layout) in enumerate(self._inputs.items()):
            right = wholes[index].grad
            theirs = [outcome.gradients[index] for outcome in outcomes]
            problem = (
                None if right is None else _gradient_problem(name, theirs, right, settled(layout), close)
            )
            if problem:
                problems[name] = problem
        if not problems:
            return None
        first, *others = problems
        too = f" Other gradients are wrong too: {', '.join(others)}." if others else ""
        return f"the values are right, but {problems[first]}{too}"


def _gradient_problem(
    name: str, theirs: list[Tensor | None], right: Tensor, layout: Layout, close: Close
) -> str | None:
    gradients = {}
    for rank, gradient in enumerate(theirs):
        block = layout.shard(right, rank)
        if gradient is None and block.any():  # for a block that nothing used, none is as good as zeros
            if any(other is not None for other in theirs):
                return f"no gradient reaches {name} on rank {rank}, though one does on another. Every rank must use it."
            return f"no gradient reaches {name}. Autograd does not see plain comm calls."
        gradients[rank] = block if gradient is None else gradient
    return explain(f"the gradient of {name}", gradients, right, layout, close)


def _roughly_equal(a: Tensor, b: Tensor) -> bool:
    """For fresh inputs. The fixed ones have judged precision, and an unlucky draw must not fail a right answer."""
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-3, atol=1e-3)


def _deal(whole: Tensor, layout: Layout, draw: Callable[..., Tensor]) -> list[Tensor]:
    """Every rank's block. Where a sum is owed, each gets a random term of it."""
    owed = layout.mesh[layout.spec.partial]
    # With float32's few digits the terms add up exactly, so a zero stays a zero.
    terms = [draw(whole.shape).float().double() for _ in range(owed.size - 1)]
    terms.append(whole - sum(terms))
    return [settled(layout).shard(terms[owed.index_of(rank)], rank) for rank in range(layout.mesh.size)]
