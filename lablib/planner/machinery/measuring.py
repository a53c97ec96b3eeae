"""Time a few kernels and calls on this machine, and describe it as a `Hardware`."""

import statistics
import time
from collections.abc import Callable

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from ... import comm
from ...comm import Axis, Mesh
from ...runtime import host
from ...runtime.cluster import Cluster
from ...sharding.machinery.link_fitting import fit_links
from ...sharding.machinery.link_timing import Sample, measure
from ...transport import world
from ..hardware import LARGE_BLOCK, Hardware

_ROUNDS = 10
_WARM_UP = 2  # of those
_MESSAGES = 1 << 12, 1 << 17, 1 << 21, 1 << 24  # bytes. Two of them fit in shared memory
Probe = tuple[Callable[[], object], float]  # some work, and its flops, bytes or launches


def measure_hardware(cluster: Cluster | None = None) -> Hardware:
    """This process's device, or with `cluster` its ranks' devices and links. In a script, call it on every rank.

    The rates are those that kernels reached while all ranks ran them at once, so `efficiency` is 1.
    """
    if cluster is not None:
        if not isinstance(cluster, Cluster):
            raise ValueError(f"measure_hardware takes a Cluster or nothing, not {repr(cluster)[:80]}")
        measured: list[Hardware] = cluster.run(measure_hardware)
        return measured[0]  # every rank returns the same
    on_gpu = world.device().type == "cuda"
    everyone = Mesh(world.world_size())[0]
    per_server = _ranks_per_server(everyone)
    with torch.inference_mode(False), torch.enable_grad():
        probes = [_products(torch.bfloat16), _products(torch.float32), _elementwise(), _tiny_layers()]
        flops, float32_flops, bandwidth, launches, new_bytes = _rates([*probes, _new_tensors()], everyone)
    mesh = Mesh((everyone.size // per_server, per_server))
    samples = measure(mesh, _MESSAGES, repeats=5)
    return Hardware(
        memory=-_most(-_memory(per_server), everyone),
        flops=flops,
        float32_flops=float32_flops,
        bandwidth=bandwidth,
        efficiency=1,
        launch=1 / launches,
        kernel_overhead=_most(_kernel_overhead(), everyone) if on_gpu else 0.0,
        synchronous=not on_gpu,
        paging=0.0 if on_gpu else max(0.0, 1 / new_bytes - 1 / bandwidth),
        per_server=per_server,
        inside=_link(samples, mesh, axis=1) or Hardware.inside,
        between=_link(samples, mesh, axis=0) or Hardware.between,
        shared_memory=_link(samples, mesh, axis=1, shared_memory=True),
    )


def _most(value: float, everyone: Axis) -> float:
    own = torch.tensor(value, dtype=torch.float64, device=world.device())
    return float(comm.all_reduce(own, everyone, op="max"))


def _ranks_per_server(everyone: Axis) -> int:
    here = world.ranks_on_this_host()
    if _most(here, everyone) != -_most(-here, everyone):
        raise ValueError("a Hardware has as many devices in each server: start as many ranks on each host")
    return here


def _memory(per_server: int) -> float:
    if world.device().type == "cuda":
        sharers = -(-per_server // torch.cuda.device_count())
        return float(torch.cuda.get_device_properties(world.device()).total_memory // sharers)
    own = psutil.Process().memory_info().rss
    return float(own + host.free_memory() // per_server)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if world.device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _rates(probes: list[Probe], everyone: Axis) -> list[float]:
    """A step is too long to run at a probe's best, and keeps waiting for whichever rank is slowest just then."""
    rounds = []
    for _ in range(_ROUNDS):
        comm.barrier(everyone)
        rounds.append([_seconds(work) / amount for work, amount in probes])
    own = torch.tensor(rounds[_WARM_UP:], dtype=torch.float64, device=world.device())
    slowest = comm.all_reduce(own, everyone, op="max")
    means = slowest.sort(0).values[:-1].mean(0)  # the worst round may be a mishap
    return [1 / seconds for seconds in means.tolist()]


def _ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, device=world.device())


def _filled(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Varied numbers, which a GPU multiplies more slowly than equal ones. The user's random stream is left alone."""
    return _ones(*shape).cumsum(-1).add_(_ones(shape[0], 1).cumsum(0)).sin_().to(dtype)


def _products(dtype: torch.dtype) -> Probe:
    """A linear layer's three products. It grows until they take a while: some CPUs only emulate 16 bits."""
    width = 64
    while True:
        work = _linear_layer(width, dtype)
        if width == 4096 or min(_seconds(work), _seconds(work)) > 0.015:
            return work, 3 * 2 * 2 * width**3
        width *= 2


def _linear_layer(width: int, dtype: torch.dtype) -> Callable[[], object]:
    x = _filled(width, width, dtype=dtype)
    weight = _filled(2 * width, width, dtype=dtype)
    grad = _filled(width, 2 * width, dtype=dtype)
    return lambda: (x @ weight.T, grad @ weight, grad.T @ x)


def _elementwise() -> Probe:
    """As in a model, tensors come from memory and are then used a few times, in place and not."""
    rows, count = (32768, 2) if world.device().type == "cuda" else (512, 48)
    pattern = _filled(rows, 1024)
    pairs = [(pattern.clone(), pattern.clone()) for _ in range(count)]

    def work() -> None:
        for gate, up in pairs:
            (F.silu(gate) * up).softmax(-1)
            gate.lerp_(up, 0.1)

    in_place = 3 if world.device().type == "cuda" else 2  # as a replay counts it
    tensors_moved = 2 + 3 + 2 + in_place
    return work, count * tensors_moved * pattern.nbytes


def _new_tensors() -> Probe:
    """Large ones, each filled and freed."""

    def work() -> None:
        for _ in range(2):
            _ones(LARGE_BLOCK // 4)

    return work, 2 * LARGE_BLOCK


def _tiny_layers() -> Probe:
    """Modules and autograd around kernels that have next to nothing to do."""
    layer = nn.Linear(8, 8, bias=False, device="meta")
    layer.weight = nn.Parameter(_ones(8, 8) / 8)
    model = nn.Sequential(*[layer, nn.SiLU()] * 100)
    x = _ones(1, 2, 8).requires_grad_()
    launches = 2 + 3 + 1  # forward, backward, and the sum of the weight's gradients
    return lambda: model(x).sum().backward(), 100 * launches


def _kernel_overhead() -> float:
    """Tiny kernels queue up behind long ones, so that the GPU runs them without waiting for the host."""
    long_kernels = _linear_layer(4096, torch.float32)
    x = _ones(8)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    long_kernels()
    start.record()
    for _ in range(200):
        x.add_(1)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / 200


def _link(
    samples: list[Sample], mesh: Mesh, axis: int, shared_memory: bool = False
) -> tuple[float, float] | None:
    """One alpha and beta for all collectives, if the ranks have such a link."""
    on_link = [sample for sample in samples if sample.axis == axis and sample.shared_memory == shared_memory]
    if not on_link:
        return None
    fits = fit_links(on_link, mesh)
    return statistics.median(fit.alpha for fit in fits), statistics.median(fit.beta for fit in fits)
