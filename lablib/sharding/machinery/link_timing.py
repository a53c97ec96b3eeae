"""Time every collective on live ranks, at several sizes, through the backend and through shared memory."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from ... import comm
from ...comm import Axis, Mesh
from ...comm.mesh import all_ranks
from ...runtime import host
from ...transport import nccl, shared, tap, world
from ..steps import COLLECTIVES

_MAX_TIMINGS = 2_000
_MAX_BYTES = 64 << 30
_DTYPE = torch.float32


class Sample(NamedTuple):
    op: str
    axis: int
    nbytes: int  # of the tensor that each rank passed
    seconds: float
    shared_memory: bool = False


class _Case(NamedTuple):
    """One call to time."""

    op: str
    axis: int
    block: int  # the elements in one rank's block of the whole tensor
    elements: int  # in the tensor that each rank passes
    shared_memory: bool

    @property
    def nbytes(self) -> int:
        return self.elements * _DTYPE.itemsize


def measure(mesh: Mesh, sizes: Sequence[int], repeats: int) -> list[Sample]:
    """Call it on every rank. All get the same samples: the slowest rank's time, as a median of the repeats."""
    everyone = all_ranks(mesh)
    _check_free_memory(max(sizes), everyone)
    cases = []
    for axis in range(mesh.ndim):
        if mesh.shape[axis] > 1:
            cases += _cases_along(mesh, axis, sizes)
    if not cases:
        return []

    # Whole rounds, so that a busy moment spoils one repeat of many cases. The first round only warms up.
    rounds: list[list[float]] = []
    for _ in range(repeats + 1):
        rounds.append([_time(case, mesh[case.axis], everyone, warm=bool(rounds)) for case in cases])
    own_seconds = torch.tensor(rounds[1:], dtype=torch.float64, device=world.device())
    slowest = comm.all_reduce(own_seconds, everyone, op="max")
    medians = slowest.median(0).values.tolist()
    return [
        Sample(case.op, case.axis, case.nbytes, seconds, case.shared_memory)
        for case, seconds in zip(cases, medians)
    ]


def _cases_along(mesh: Mesh, axis: int, sizes: Sequence[int]) -> list[_Case]:
    ranks = mesh.shape[axis]
    cases = []
    for size in sizes:
        block = max(1, size // _DTYPE.itemsize // ranks)
        for op in COLLECTIVES:
            elements = block if op == "all_gather" else block * ranks
            cases.append(_Case(op, axis, block, elements, shared_memory=False))
    if _has_shared_memory(mesh[axis], all_ranks(mesh)):
        cases += [case._replace(shared_memory=True) for case in cases if case.nbytes <= shared.LIMIT]
    return cases


def _has_shared_memory(axis: Axis, everyone: Axis) -> bool:
    """Does every group along the axis talk through shared memory?"""
    ours = world.device().type == "cpu" and shared.room_of(axis.ranks) is not None
    return bool(comm.all_reduce(torch.tensor(int(ours), device=world.device()), everyone, op="min"))


def _time(case: _Case, axis: Axis, everyone: Axis, warm: bool) -> float:
    x = torch.ones(case.elements, dtype=_DTYPE, device=world.device())
    collective = getattr(comm, case.op)
    known_sizes = {}  # without them, the ranks would first have to tell each other
    if case.op == "all_gather":
        known_sizes["sizes"] = [case.block] * axis.size
    if case.op == "all_to_all":
        known_sizes["cat_sizes"] = [case.block] * axis.size
    calls = 10 if case.shared_memory else 1  # one would be over before all ranks have left the barrier
    comm.barrier(everyone)
    # The guard polls until all have called, which takes longer than NCCL's latency. It has seen this call match.
    watching = tap.unwatched() if warm and nccl.carries(x) else nullcontext()
    with comm.shared_memory(case.shared_memory), watching:
        started = time.perf_counter()
        for _ in range(calls):
            result = collective(x, axis, **known_sizes)
        result[0].item()  # reading a value waits for a GPU
        return (time.perf_counter() - started) / calls


def check_workload(sizes: Sequence[int], repeats: int) -> None:
    if len(sizes) * max(repeats, 1) > _MAX_TIMINGS or sum(sizes) * repeats > _MAX_BYTES:
        raise ValueError(
            f"calibrate times up to {_MAX_TIMINGS:,} sizes × repeats, of {_MAX_BYTES >> 30} GiB in all: "
            "use fewer or smaller sizes, or fewer repeats"
        )
    if len(set(sizes)) < 2 or min(sizes) < 4 or repeats < 1:
        raise ValueError(
            f"a fit needs two or more sizes of 4 bytes or more, and a repeat; got {sizes} and {repeats}"
        )


def _check_free_memory(largest: int, everyone: Axis) -> None:
    """A GPU raises when it is full, but a host kills a rank. All go by the tightest host, so all refuse alike."""
    if everyone.size == 1 or world.device().type != "cpu":
        return
    own_share = torch.tensor(host.free_memory() // world.ranks_on_this_host(), device=world.device())
    most = int(comm.all_reduce(own_share, everyone, op="min")) // 4  # a call needs about four copies
    if largest > most:
        raise ValueError(
            f"free memory allows sizes of up to {most:,} bytes, not {largest:,}: use smaller ones"
        )
