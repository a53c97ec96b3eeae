"""Measure each collective on live ranks, and fit its alpha and beta on each path that it can take."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from .. import comm
from ..comm import Axis, Mesh
from ..comm.mesh import all_ranks
from ..runtime import host
from ..runtime.cluster import Cluster, current_cluster
from ..transport import shared, world
from .cost import ring_cost
from .steps import COLLECTIVES

SIZES = tuple(4**i << 10 for i in range(1, 8))  # 4 KiB to 16 MiB
_MAX_TIMINGS = 2_000
_MAX_BYTES = 64 << 30
Fit = tuple[str, int, float, float]  # op, axis, alpha, beta


class Sample(NamedTuple):
    op: str
    axis: int
    nbytes: int  # of the tensor that each rank passed
    seconds: float
    shared_memory: bool = False


@dataclass(frozen=True, init=False, repr=False)
class CalibratedMesh(Mesh):
    """A mesh whose links were measured. `alpha` and `beta` are the backend's all-reduce; `link` has the rest."""

    fits: tuple[Fit, ...]  # through gloo or NCCL
    shared_fits: tuple[Fit, ...]  # through shared memory, on the axes that stay within a host
    samples: tuple[Sample, ...] = field(compare=False)

    def __init__(self, mesh: Mesh, samples: Sequence[Sample]) -> None:
        def fits(shared_memory: bool) -> tuple[Fit, ...]:
            path = [s for s in samples if s.shared_memory == shared_memory]
            return tuple(
                (op, axis, *fit([s for s in path if (s.op, s.axis) == (op, axis)], mesh.shape[axis]))
                for op, axis in dict.fromkeys((s.op, s.axis) for s in path)
            )

        vars(self).update(vars(mesh), fits=fits(False), shared_fits=fits(True), samples=tuple(samples))
        alpha, beta = zip(*(self.link(axis, "all_reduce") for axis in range(mesh.ndim)))
        vars(self).update(alpha=alpha, beta=beta)

    def link(self, axis: int, op: str, nbytes: float = math.inf) -> tuple[float, float]:
        fits = self.shared_fits + self.fits if nbytes <= shared.LIMIT else self.fits
        return next((fit[2:] for fit in fits if fit[:2] == (op, axis)), super().link(axis, op))


def fit(samples: Sequence[Sample], n: int) -> tuple[float, float]:
    """Least squares on the relative error, or the largest message would decide everything."""
    from scipy.optimize import nnls

    terms = np.array([np.array(ring_cost(s.op, s.nbytes, n)) / s.seconds for s in samples])
    scale = terms.max(axis=0)
    alpha, beta = nnls(terms / scale, np.ones(len(samples)))[0] / scale
    return float(alpha), float(beta)


def calibrate(
    mesh: Mesh, *, cluster: Cluster | None = None, sizes: Sequence[int] = SIZES, repeats: int = 7
) -> CalibratedMesh:
    """`mesh` with measured costs. Call it on every rank, or from the owner of a cluster (by default the newest).

    sizes: the bytes of the whole tensors to time. Each rank needs about four times the largest in memory.
    """
    if len(sizes) * max(repeats, 1) > _MAX_TIMINGS or sum(sizes) * repeats > _MAX_BYTES:
        raise ValueError(
            f"calibrate times up to {_MAX_TIMINGS:,} sizes × repeats, of {_MAX_BYTES >> 30} GiB in all: "
            "use fewer or smaller sizes, or fewer repeats"
        )
    if len(set(sizes)) < 2 or min(sizes) < 4 or repeats < 1:
        raise ValueError(
            f"a fit needs two or more sizes of 4 bytes or more, and a repeat; got {sizes} and {repeats}"
        )
    if cluster is None and mesh.size in (1, world.world_size()):
        return CalibratedMesh(mesh, measure(mesh, sizes, repeats))
    cluster = cluster or current_cluster(mesh.size)
    if cluster is None or cluster.size != mesh.size:
        raise ValueError(f"to calibrate {mesh}, start Cluster({mesh.size}) first")
    return CalibratedMesh(mesh, cluster.run(measure, mesh, sizes, repeats)[0])


def measure(mesh: Mesh, sizes: Sequence[int], repeats: int) -> list[Sample]:
    """On every rank. All get the same samples: for each call the slowest rank, then the median of the repeats."""
    everyone = all_ranks(mesh)
    _check_room(max(sizes), everyone)
    cases = [
        (op, axis, size, short_cut)
        for axis in range(mesh.ndim)
        if mesh.shape[axis] > 1
        for short_cut in {False, _has_short_cut(mesh[axis], everyone)}
        for size in sizes
        for op in COLLECTIVES
        if not short_cut or 4 * _elements(op, size, mesh[axis]) <= shared.LIMIT
    ]
    # Whole rounds, so that a busy moment spoils one repeat of many cases. The first round only warms up.
    rounds = [
        [_time(op, size, mesh[axis], everyone, short_cut) for op, axis, size, short_cut in cases]
        for _ in range(repeats + 1)
    ][1:]
    seconds = torch.tensor(rounds, dtype=torch.float64, device=world.device())
    typical = comm.all_reduce(seconds, everyone, op="max").median(0).values.tolist() if cases else []
    return [
        Sample(op, axis, 4 * _elements(op, size, mesh[axis]), taken, short_cut)
        for (op, axis, size, short_cut), taken in zip(cases, typical)
    ]


def _check_room(largest: int, everyone: Axis) -> None:
    """A GPU raises when it is full, but a host kills a rank. All go by the tightest host, so all refuse alike."""
    if everyone.size == 1 or world.device().type != "cpu":
        return
    own = torch.tensor(host.free_memory() // world.ranks_on_this_host(), device=world.device())
    most = int(comm.all_reduce(own, everyone, op="min")) // 4
    if largest > most:
        raise ValueError(
            f"free memory allows sizes of up to {most:,} bytes, not {largest:,}: use smaller ones"
        )


def _has_short_cut(axis: Axis, everyone: Axis) -> bool:
    """Does every group along the axis talk through shared memory?"""
    ours = world.device().type == "cpu" and shared.room_of(axis.ranks) is not None
    return bool(comm.all_reduce(torch.tensor(int(ours), device=world.device()), everyone, op="min"))


def _elements(op: str, size: int, axis: Axis) -> int:
    block = max(1, size // 4 // axis.size)
    return block if op == "all_gather" else block * axis.size


def _time(op: str, size: int, axis: Axis, everyone: Axis, short_cut: bool) -> float:
    x = torch.ones(_elements(op, size, axis), dtype=torch.float32, device=world.device())
    blocks = [_elements("all_gather", size, axis)] * axis.size
    known = {"all_gather": {"sizes": blocks}, "all_to_all": {"cat_sizes": blocks}}.get(op, {})
    calls = 10 if short_cut else 1  # one would be over before all ranks have left the barrier
    comm.barrier(everyone)
    with comm.shared_memory(short_cut):
        started = time.perf_counter()
        for _ in range(calls):
            result = getattr(comm, op)(x, axis, **known)
        result[0].item()  # reading a value waits for a GPU
        return (time.perf_counter() - started) / calls
