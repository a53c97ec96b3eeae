"""A cluster in a few numbers.

The presets are peak rates for dense 16-bit arithmetic, from https://glennklockwood.com/garden/processors/h100
and https://glennklockwood.com/garden/processors/A100. Their efficiency is an assumption, not a measurement.
"""

from dataclasses import dataclass

from ..comm import LINKS, Mesh
from .machinery.checks import check_link, check_positive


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

    def __post_init__(self) -> None:
        for name in "memory", "flops", "bandwidth", "efficiency", "per_server":
            check_positive(name, getattr(self, name))
        check_link(self.inside)
        check_link(self.between)

    def seconds(self, flops: float, nbytes: float) -> float:
        """The roofline: arithmetic and reading overlap, so the slower of the two decides."""
        arithmetic = flops / self.flops
        reading = nbytes / self.bandwidth
        return max(arithmetic, reading) / self.efficiency

    def mesh(self, dp: int, pp: int, tp: int) -> Mesh:
        """Ranks fill the servers in order. An axis gets the fast link if none of its groups leaves a server."""
        size = dp * pp * tp
        alphas = []
        betas = []
        for span in size, pp * tp, tp:  # each group of "dp", "pp" or "tp" lies within so many adjacent ranks
            stays_inside = size <= self.per_server or self.per_server % span == 0
            link = self.inside if stays_inside else self.between
            alpha, beta = _alpha_and_beta(link)
            alphas.append(alpha)
            betas.append(beta)
        return Mesh(dp=dp, pp=pp, tp=tp, alpha=alphas, beta=betas)


HARDWARE = {
    "H100": Hardware(memory=80e9, flops=989e12, bandwidth=3.35e12),
    "H100, Ethernet": Hardware(memory=80e9, flops=989e12, bandwidth=3.35e12, between="ethernet"),
    "A100 40 GB": Hardware(memory=40e9, flops=312e12, bandwidth=1.555e12, inside=(3.4e-6, 1 / 300e9)),
}


def find_hardware(hardware: str | Hardware) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware in HARDWARE:
        return HARDWARE[hardware]
    raise ValueError(f"hardware is a Hardware(...) or one of {list(HARDWARE)}, not {hardware!r}")


def _alpha_and_beta(link: str | tuple[float, float]) -> tuple[float, float]:
    if isinstance(link, str):
        return LINKS[link].alpha, LINKS[link].beta
    return link
