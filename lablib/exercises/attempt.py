"""One run of an answer on the ranks, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm import Mesh, Trace, trace
from ..runtime.cluster import Cluster
from ..runtime.errors import DeadlockError, RankError
from ..transport import world
from .answers import Answer, describe, holds_only_stubs
from .watching import Watch


class Outcome(NamedTuple):
    """Of one rank."""

    result: Tensor | str  # for anything but a tensor, the name of its type: it might not travel
    gradients: list[Tensor | None]
    trace: Trace
    borrowed: str | None
    returned_at: str


class Stopped(Exception):
    """The answer raised an error, or its ranks waited for each other. The message is for the learner."""


class _Failure(NamedTuple):
    problem: str
    unfinished: bool


# On a rank. The error itself must be raised, to free the peers, so the owner fetches its description afterwards.
_failures: list[_Failure] = []


def attempt(
    cluster: Cluster,
    answer: Answer,
    mesh: Mesh,
    blocks: Sequence[Sequence[Tensor]],
    upstreams: Sequence[Tensor] | None,
    forbidden: tuple[str, ...],
) -> list[Outcome]:
    """blocks: for each input, every rank's. upstreams: every rank's gradient of its result, if one is wanted."""
    try:
        return cluster.run(_on_a_rank, answer, mesh, blocks, upstreams, forbidden)
    except DeadlockError as error:
        cluster.run(_take_failure)
        raise Stopped(f"the ranks are stuck: {error}") from None
    except RankError as error:
        failure = cluster.run(_take_failure)[error.rank]
        if failure is None:  # the rank died, or the answer never reached it
            raise Stopped(str(error)) from None
        if failure.unfinished and holds_only_stubs(answer):
            raise NotImplementedError from None
        raise Stopped(failure.problem) from None


def _take_failure() -> _Failure | None:
    return _failures.pop() if _failures else None


def _on_a_rank(
    answer: Answer,
    mesh: Mesh,
    blocks: Sequence[Sequence[Tensor]],
    upstreams: Sequence[Tensor] | None,
    forbidden: tuple[str, ...],
) -> Outcome:
    _failures.clear()
    rank = world.rank()
    leaves = [each[rank] for each in blocks]
    for leaf in leaves:
        leaf.requires_grad_(upstreams is not None and leaf.is_floating_point())
    watch = Watch(answer, forbidden)
    doing = "your function"
    try:
        with trace() as record, watch.running():
            result = answer(*(leaf.clone() for leaf in leaves), mesh)
            doing = "the backward pass"
            if upstreams is not None and isinstance(result, Tensor) and result.requires_grad:
                # With a wrong shape, still go back: our peers may be waiting there.
                fits = result.shape == upstreams[rank].shape
                result.backward(upstreams[rank].to(result) if fits else torch.zeros_like(result))
    except (Exception, SystemExit) as error:
        problem = watch.borrowed or f"on rank {rank}, {doing} {describe(error, answer)}"
        _failures.append(_Failure(problem, isinstance(error, NotImplementedError)))
        raise
    gradients = [leaf.grad for leaf in leaves]
    if watch.borrowed:
        result = None  # it may be a DTensor, which cannot leave its rank
    return Outcome(_for_the_trip(result), gradients, record, watch.borrowed, watch.returned_at)


def _for_the_trip(result: object) -> Tensor | str:
    if isinstance(result, Tensor):
        return result.detach()
    if isinstance(result, int | float):
        return torch.tensor(result, dtype=torch.float64)
    return "None" if result is None else type(result).__name__
