"""A cluster in a few numbers.

The presets have peak rates for dense arithmetic. docs/replay.md gives the source of each figure.
"""

import math
from dataclasses import dataclass, replace

from ..comm import LINKS, Mesh
from ..comm.links import alpha_and_beta
from ..comm.ops import Operation
from .machinery.hardware_checks import check_hardware

LARGE_BLOCK = 32 << 20  # bytes. From this size up, glibc's malloc always asks the system for new pages


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of device, `per_server` to a server. A link is a name in `comm.LINKS`, or (alpha, beta)."""

    memory: float  # bytes
    flops: float  # multiplications and additions per second
    bandwidth: float  # bytes per second, from the device's own memory
    efficiency: float = 0.6  # the share of those two rates that a real model reaches
    per_server: int = 8
    inside: str | tuple[float, float] = "nvlink"
    between: str | tuple[float, float] = "infiniband"

    float32_flops: float | None = None  # if it differs from `flops`, which is for 16 bits
    bandwidth_efficiency: float | None = None  # if it differs from `efficiency`
    link_efficiency: float = 1.0  # the share of a link's rate that a call reaches
    launch: float = 0.0  # seconds that the host spends on each operation or call
    kernel_overhead: float = 0.0  # seconds that the device spends on a kernel, however small
    fusion: float = 0.0  # the share of elementwise operations' time that fused kernels would save
    trees: bool = False  # as under NCCL: a collective waits for log2(n) hops, not for a ring's n - 1
    synchronous: bool = False  # as on a CPU: the host is the device, so it cannot launch ahead
    paging: float = 0.0  # on a CPU, seconds per byte for the fresh pages of a large tensor
    shared_memory: tuple[float, float] | None = None  # on a CPU, the link of calls that skip the backend

    def __post_init__(self) -> None:
        check_hardware(self)

    def seconds(self, flops: float, nbytes: float) -> float:
        """The roofline: arithmetic and reading overlap, so the slower of the two decides."""
        arithmetic = flops / self.flops / self.efficiency
        reading = nbytes / self.bandwidth / (self.bandwidth_efficiency or self.efficiency)
        return max(arithmetic, reading)

    def kernel(self, op: Operation) -> tuple[float, str]:
        """The device's seconds for one operation, and what bounds it: "arithmetic" or "memory"."""
        arithmetic = self.seconds(op.flops, 0)
        if self.float32_flops and op.dtype in ("float32", "float64"):
            arithmetic = op.flops / self.float32_flops / self.efficiency
        memory = self.seconds(0, op.read + op.written)
        seconds = self.kernel_overhead + max(arithmetic, memory)
        if op.flops == 0:  # elementwise, so it could be a part of its neighbour
            seconds *= 1 - self.fusion
        return seconds, "arithmetic" if arithmetic > memory else "memory"

    def transfer(self, link: str, messages: int, nbytes: float) -> float:
        """Seconds to send so many messages, of `nbytes` in all, on the link "inside" or "between"."""
        alpha, beta = alpha_and_beta(self.inside if link == "inside" else self.between)
        return messages * alpha + nbytes * beta / self.link_efficiency

    def mesh(self, dp: int, pp: int, tp: int, *, ep: int | None = None, cp: int | None = None) -> Mesh:
        """Ranks fill the servers in order. An axis gets the fast link if none of its groups leaves a server."""
        given = {"dp": dp, "ep": ep, "pp": pp, "cp": cp, "tp": tp}
        sizes = {name: size for name, size in given.items() if size is not None}
        devices = math.prod(sizes.values())
        alphas = []
        betas = []
        span = devices  # each group along the axis lies within so many adjacent ranks
        for size in sizes.values():
            stays_inside = devices <= self.per_server or self.per_server % span == 0
            link = self.inside if stays_inside else self.between
            alpha, beta = alpha_and_beta(link)
            alphas.append(alpha)
            betas.append(beta)
            span //= size
        return Mesh(tuple(sizes.values()), names=tuple(sizes), alpha=alphas, beta=betas)


_PCIE_4 = LINKS["pcie"].alpha, 1 / 32e9
_H100 = Hardware(
    memory=80e9,
    flops=989e12,
    float32_flops=67e12,
    bandwidth=3.35e12,
    trees=True,
    # tools/fit_hardware.py fits these six, and the A100's four, to published runs.
    efficiency=0.461,
    bandwidth_efficiency=0.768,
    link_efficiency=0.958,
    kernel_overhead=12.2e-6,
    launch=33.2e-6,
    fusion=0.657,
)
_A100 = replace(
    _H100,
    flops=312e12,
    float32_flops=19.5e12,
    bandwidth=2.039e12,
    inside=(3.4e-6, 1 / 300e9),
    efficiency=0.752,
    bandwidth_efficiency=0.808,
    link_efficiency=0.322,
    kernel_overhead=19e-6,
)

HARDWARE = {
    "H100": _H100,
    "H100, Ethernet": replace(_H100, between="ethernet"),
    "A100 40 GB": replace(_A100, memory=40e9, bandwidth=1.555e12),
    "A100 80 GB": _A100,
    "H200": replace(_H100, memory=141e9, bandwidth=4.8e12),
    "B200": replace(
        _H100, memory=180e9, flops=2250e12, float32_flops=80e12, bandwidth=8e12, inside=(3.4e-6, 1 / 900e9)
    ),
    "MI300X": replace(
        _H100, memory=192e9, flops=1300e12, float32_flops=163e12, bandwidth=5.3e12, inside=(3.4e-6, 1 / 448e9)
    ),
    "L40S": replace(_A100, memory=48e9, flops=362e12, float32_flops=91.6e12, bandwidth=864e9, inside=_PCIE_4),
    "RTX 4090": replace(
        _A100, memory=24e9, flops=165e12, float32_flops=82.6e12, bandwidth=1.008e12, inside=_PCIE_4
    ),
}


def find_hardware(hardware: str | Hardware) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware in HARDWARE:
        return HARDWARE[hardware]
    raise ValueError(f"hardware is a Hardware(...) or one of {list(HARDWARE)}, not {hardware!r}")
