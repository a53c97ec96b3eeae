"""The meshes that a search tries."""

import functools
import math

from ...comm import Mesh
from ...policies.machinery.checks import check_mesh
from ..hardware import Hardware
from .limits import limit_meshes


@functools.lru_cache(maxsize=64)
def meshes_of(devices: int, hardware: Hardware, experts: int = 0) -> list[Mesh]:
    """Every (dp, pp, tp). For a model with experts, every (dp, ep, pp, tp) that deals them out evenly."""
    small = [n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0]
    divisors = sorted({*small, *(devices // n for n in small)})
    shapes = []
    for tp in divisors:
        for pp in (n for n in divisors if devices // tp % n == 0):
            replicas = devices // tp // pp
            along_ep = [n for n in divisors if math.gcd(replicas, experts) % n == 0] if experts else [None]
            shapes += [(replicas // (ep or 1), ep, pp, tp) for ep in along_ep]
        limit_meshes(len(shapes))
    return [hardware.mesh(dp, pp, tp, ep=ep) for dp, ep, pp, tp in shapes]


def given_mesh(mesh: Mesh, devices: int, hardware: Hardware) -> Mesh:
    """Its sizes, with the axes in their usual order and the hardware's links."""
    check_mesh(mesh, "the planner", ("dp", "ep", "pp", "cp", "tp"))
    if mesh.size != devices:
        raise ValueError(f"{mesh} has {mesh.size:,} ranks, and devices is {devices:,}: make them equal")
    rare = {axis: mesh[axis].size for axis in ("ep", "cp") if axis in (mesh.names or ())}
    return hardware.mesh(mesh["dp"].size, mesh["pp"].size, mesh["tp"].size, **rare)
