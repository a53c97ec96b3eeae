"""What limits a decoder: how fast this device reads, and how fast it multiplies."""

import time
from collections.abc import Callable

import numpy as np
import torch

from ..transport import world

Probe = tuple[Callable[[], object], float]  # some work to time, and its bytes or operations


def measure_roofline(nbytes: int, *, device: str | torch.device | None = None) -> tuple[float, float]:
    """The bytes that a device reads in a second, and the float32 operations that it does in one.

    It reads `nbytes` again and again. Give a model's size, because a few bytes would stay in the processor's caches.
    device: by default this rank's.
    """
    if type(nbytes) is not int or nbytes < 1:
        raise ValueError(f"nbytes is a whole number from 1 up, not {nbytes!r}")
    where = world.device() if device is None else torch.device(device)
    if where.type not in ("cpu", "cuda"):
        raise ValueError(f"device is 'cpu' or a GPU, not {device!r}")
    return _best_rate(reading(nbytes, 2, where)), _best_rate(multiplying(where))


def _best_rate(probe: Probe) -> float:
    work, amount = probe
    work()  # the first run may have to compile
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return amount / min(times)


def reading(nbytes: int, times: int = 10, device: torch.device | None = None) -> Probe:
    """Read `nbytes`, `times` over."""
    threads = torch.get_num_threads()
    numbers = torch.ones(threads, 8, -(-nbytes // (32 * threads)), device=device or world.device())
    if numbers.is_cuda:
        return lambda: torch.stack([numbers.sum() for _ in range(times)]).cpu(), times * numbers.nbytes
    from . import cpu, cpu_probes

    out = np.zeros((threads, cpu_probes.LANES), np.float32)
    cpu.use_torchs_threads()
    return lambda: [cpu_probes.read(numbers.numpy(), out) for _ in range(times)], times * numbers.nbytes


def multiplying(device: torch.device | None = None) -> Probe:
    """Multiply and add in float32."""
    device = device or world.device()
    if device.type == "cuda":
        matrix = torch.ones(4096, 4096, device=device)
        return lambda: float((matrix @ matrix)[0, 0]), 2 * 4096**3
    from . import cpu, cpu_probes

    out, steps = np.zeros((cpu.use_torchs_threads(), cpu_probes.LANES), np.float32), 20_000_000
    return lambda: cpu_probes.multiply(steps, out), 2 * cpu_probes.SUMS * out.size * steps
