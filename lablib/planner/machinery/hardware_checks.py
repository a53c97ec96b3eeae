"""The figures that a `Hardware` refuses."""

from numbers import Real
from typing import Any

from ...comm.links import alpha_and_beta, is_amount


def check_hardware(hardware: Any) -> None:
    for name in "memory", "flops", "bandwidth", "efficiency", "per_server", "link_efficiency":
        _check_positive(name, getattr(hardware, name))
    for name in "float32_flops", "bandwidth_efficiency":
        if getattr(hardware, name) is not None:
            _check_positive(name, getattr(hardware, name))
    for name in "launch", "kernel_overhead", "paging":
        if not is_amount(getattr(hardware, name)):
            raise ValueError(f"{name} is a number of seconds from 0 up, not {getattr(hardware, name)!r}")
    if not (isinstance(hardware.fusion, Real) and 0 <= float(hardware.fusion) <= 1):
        raise ValueError(f"fusion is a share from 0 to 1, not {hardware.fusion!r}")
    for link in hardware.inside, hardware.between, hardware.shared_memory or hardware.inside:
        alpha_and_beta(link)
        if isinstance(link, list):  # a Hardware is a key in caches
            raise ValueError(f"write a link as a tuple: {tuple(link)}")


def _check_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and float(value) > 0):
        raise ValueError(f"{name} is a positive number, not {value!r}")
