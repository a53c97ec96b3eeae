"""How fast the links and the kernels are. A stand-in runs the same code on little data, and gives no figures."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from ...comm import Mesh
from ...kernels import Kernels, choose_kernels, roofline
from ...kernels.reference import make_rotary_table
from ...sharding.calibration import calibrate
from ...transport import world
from .decoder import kernels_for
from .machine import Machine

_NO_FIGURES = "the measurements ran, but a stand-in's times say nothing about a GPU and are left out"
_SMALL = 4 << 10
_LARGE = 32 << 20
_WIDTH = 2048  # pythia-1.4b's
_HEAD_SIZE = 128
_LAYERS = 8  # their weights together are too big for a GPU's cache


def links(machine: Machine) -> Iterator[str]:
    cluster = machine.ranks()
    large = 2 * _SMALL if machine.is_stand_in else _LARGE
    samples = calibrate(Mesh(cluster.size), cluster=cluster, sizes=(_SMALL, large), repeats=3).samples
    lines = [f"{machine.describe(cluster)}; {_SMALL >> 10} KiB and {large >> 20} MiB in all"]
    for op in dict.fromkeys(sample.op for sample in samples):
        quick, slow = (sample.seconds for sample in samples if sample.op == op)
        lines.append(
            f"{op}: {quick * 1e6:,.0f} us, and {slow * 1e3:,.2f} ms or {large / slow / 1e9:,.1f} GB/s"
        )
    lines += cluster.run(_host_link, large)[0]
    yield from [_NO_FIGURES] if machine.is_stand_in else lines


def _host_link(nbytes: int) -> list[str]:
    if world.rank() > 0:
        return []
    on_host = torch.zeros(nbytes, dtype=torch.uint8)
    on_device = on_host.to(world.device())
    up = nbytes / _seconds(partial(on_device.copy_, on_host)) / 1e9
    down = nbytes / _seconds(partial(on_host.copy_, on_device)) / 1e9
    return [f"host to device 0: {up:,.1f} GB/s, and back: {down:,.1f} GB/s, from pageable memory"]


def kernels(machine: Machine) -> Iterator[str]:
    width = _HEAD_SIZE if machine.is_stand_in else _WIDTH
    (lines,) = machine.ranks(1).run(_time_kernels, kernels_for(machine), width)
    yield from [_NO_FIGURES] if machine.is_stand_in else lines


def _time_kernels(name: str, width: int) -> list[str]:
    """In float16, beside the reference kernels, which call torch's own."""
    read, nbytes = roofline.reading(_LAYERS * 8 * width**2)
    lines = [f"device 0 reads {nbytes / _seconds(read) / 1e9:,.0f} GB/s"]
    for each in dict.fromkeys([name, "torch"]):
        ops = choose_kernels(each, world.device(), torch.float16)
        weights = 4 * width**2
        one_row = 2 * weights / _linear(ops, 1, width) / 1e9
        many_rows = 2 * 512 * weights / _linear(ops, 512, width) / 1e12
        lines.append(
            f"{each}: linear {one_row:,.0f} GB/s at 1 row and {many_rows:,.1f} TFLOP/s at 512; "
            f"attention {_attention(ops, 1024, width) * 1e6:,.0f} us for a token after 1,023"
        )
    return lines


def _linear(ops: Kernels, rows: int, width: int) -> float:
    """The seconds of one launch of an MLP's first layer."""
    x = torch.randn(rows, width, device=ops.device).to(ops.activations)
    out = x.new_empty(rows, 4 * width)
    launches = []
    for _ in range(_LAYERS):
        weight = torch.randn(4 * width, width, device=ops.device) / width
        launches.append(ops.linear(x, ops.pack(weight, None), out))
    return _seconds(ops.capture(launches, communicates=False)) / _LAYERS


def _attention(ops: Kernels, length: int, width: int) -> float:
    """The seconds of one launch, for the last token of a row of that length."""
    qkv = torch.randn(1, 3 * width, device=ops.device).to(ops.activations)
    table = torch.arange(length, dtype=torch.int32, device=ops.device)[None]
    rows = table.new_zeros(1)
    rotary_table = make_rotary_table(length, _HEAD_SIZE // 4, 10_000, ops.device)
    out = qkv.new_empty(1, width)
    launches = []
    for _ in range(_LAYERS):
        keys, values = torch.randn(2, width // _HEAD_SIZE, length, _HEAD_SIZE, device=ops.device).to(
            ops.dtype
        )
        launches.append(ops.attention(qkv, keys, values, table, rows, rows + length - 1, rotary_table, out))
    return _seconds(ops.capture(launches, communicates=False)) / _LAYERS


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])  # the first run compiles, and the second records a graph
