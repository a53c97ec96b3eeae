"""Common links between GPUs, for meshes that we can model but not run: `Mesh((2, 8), links=("infiniband", "nvlink"))`.

beta is one over the peak rate in one direction, which real traffic does not reach. The NVLink, PCIe and InfiniBand
rates are from https://alpha-one-index.github.io/ai-infra-index/specs/networking-interconnects.html.
alpha is the latency of one ring hop in the tuning model of NCCL 2.28 (`hwLatencies` in src/graph/tuning.cc: Ring,
Simple). It has one figure for all networks, which flatters Ethernet without RDMA.
"""

import math
from numbers import Real
from typing import Any, NamedTuple


class Link(NamedTuple):
    alpha: float  # seconds per message
    beta: float  # seconds per byte
    what: str


LINKS = {
    "nvlink": Link(3.4e-6, 1 / 450e9, "NVLink 4 (H100): 900 GB/s, both directions together"),
    "pcie": Link(5.7e-6, 1 / 64e9, "PCIe 5.0 x16: 64 GB/s"),
    "infiniband": Link(14e-6, 8 / 400e9, "InfiniBand NDR: 400 Gb/s"),
    "ethernet": Link(14e-6, 8 / 100e9, "100 Gb/s Ethernet, at its line rate"),
}


def alpha_and_beta(link: Any) -> tuple[float, float]:
    """Of a name in `LINKS`, a `Link` or a pair. Anything else is a ValueError."""
    named = LINKS.get(link) if isinstance(link, str) else link
    pair = named[:2] if isinstance(named, Link) else named
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_amount, pair))):
        raise ValueError(
            f"a link is one of {', '.join(map(repr, LINKS))}, or (alpha, beta) in seconds for a message and "
            f"seconds for a byte, such as (1e-3, 1e-8); got {link!r}"
        )
    return float(pair[0]), float(pair[1])


def is_amount(value: Any) -> bool:
    """Of seconds or bytes: a finite number from 0 up."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
