"""What limits a decoder: how fast this device reads, and how fast it multiplies."""

import time
from collections.abc import Callable

import numpy as np
import torch

from ..transport import world

Probe = tuple[Callable[[], object], float]  # some work to time, and its bytes or operations


def measure_roofline(nbytes: int) -> tuple[float, float]:
    """The bytes that this device reads in a second, and the float32 operations that it does in one.

    It reads `nbytes` again and again. Give a model's size, because a few bytes would stay in the processor's caches.
    """
    if type(nbytes) is not int or nbytes < 1:
        raise ValueError(f"nbytes is a whole number from 1 up, not {nbytes!r}")
    return _best_rate(reading(nbytes, 2)), _best_rate(multiplying())


def _best_rate(probe: Probe) -> float:
    work, amount = probe
    work()  # the first run may have to compile
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return amount / min(times)


def reading(nbytes: int, times: int = 10) -> Probe:
    """Read `nbytes`, `times` over."""
    threads = torch.get_num_threads()
    numbers = torch.ones(threads, 8, -(-nbytes // (32 * threads)), device=world.device())
    if numbers.is_cuda:
        return lambda: torch.stack([numbers.sum() for _ in range(times)]).cpu(), times * numbers.nbytes
    from . import cpu, cpu_probes

    out = np.zeros((threads, cpu_probes.LANES), np.float32)
    cpu.use_torchs_threads()
    return lambda: [cpu_probes.read(numbers.numpy(), out) for _ in range(times)], times * numbers.nbytes


def multiplying() -> Probe:
    """Multiply and add in float32."""
    if world.device().type == "cuda":
        matrix = torch.ones(4096, 4096, device=world.device())
        return lambda: float((matrix @ matrix)[0, 0]), 2 * 4096**3
    from . import cpu, cpu_probes

    out, steps = np.zeros((cpu.use_torchs_threads(), cpu_probes.LANES), np.float32), 20_000_000
    return lambda: cpu_probes.multiply(steps, out), 2 * cpu_probes.SUMS * out.size * steps
