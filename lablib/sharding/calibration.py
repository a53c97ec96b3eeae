"""Measure each collective on live ranks, and fit the alpha and beta that explain its times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..comm import Mesh
from ..runtime.cluster import Cluster, current_cluster
from ..transport import shared, world
from .machinery.link_fitting import Fit, fit_links
from .machinery.link_timing import Sample, check_workload, measure

SIZES = tuple(1024 * 4**power for power in range(1, 8))  # 4 KiB to 16 MiB


def calibrate(
    mesh: Mesh, *, cluster: Cluster | None = None, sizes: Sequence[int] = SIZES, repeats: int = 7
) -> "CalibratedMesh":
    """`mesh` with measured costs. Call it on every rank, or from the owner of a cluster (by default the newest).

    sizes: the bytes of the whole tensors to time. Each rank needs about four times the largest in memory.
    """
    check_workload(sizes, repeats)
    is_a_rank = cluster is None and mesh.size in (1, world.world_size())
    if is_a_rank:
        return CalibratedMesh(mesh, measure(mesh, sizes, repeats))
    cluster = cluster or current_cluster(mesh.size)
    if cluster is None or cluster.size != mesh.size:
        raise ValueError(f"to calibrate {mesh}, start Cluster({mesh.size}) first")
    samples = cluster.run(measure, mesh, sizes, repeats)[0]  # every rank returns the same ones
    return CalibratedMesh(mesh, samples)


@dataclass(frozen=True, init=False, repr=False)
class CalibratedMesh(Mesh):
    """A mesh whose links were measured. `alpha` and `beta` are the backend's all-reduce; `link` has the rest."""

    fits: tuple[Fit, ...]  # through gloo or NCCL
    shared_fits: tuple[Fit, ...]  # through shared memory, on the axes that stay within a host
    samples: tuple[Sample, ...] = field(compare=False)

    def __init__(self, mesh: Mesh, samples: Sequence[Sample]) -> None:
        fits = fit_links([sample for sample in samples if not sample.shared_memory], mesh)
        shared_fits = fit_links([sample for sample in samples if sample.shared_memory], mesh)
        vars(self).update(vars(mesh))  # a frozen dataclass refuses plain assignment
        vars(self).update(fits=fits, shared_fits=shared_fits, samples=tuple(samples))
        links = [self.link(axis, "all_reduce") for axis in range(mesh.ndim)]
        vars(self).update(alpha=tuple(alpha for alpha, _ in links), beta=tuple(beta for _, beta in links))

    def link(self, axis: int, op: str, nbytes: float = math.inf) -> tuple[float, float]:
        """The alpha and beta of `op` along one axis, on the path that a message of `nbytes` would take."""
        fits = self.fits
        if nbytes <= shared.LIMIT:  # a small message goes through shared memory, where there is any
            fits = self.shared_fits + fits
        for fit in fits:
            if fit.op == op and fit.axis == axis:
                return fit.alpha, fit.beta
        return super().link(axis, op)
