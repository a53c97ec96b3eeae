"""A stand-in for GPUs: it makes torch's CPU build believe in "cuda" devices. See README.md."""

import ctypes
import functools
import os
from pathlib import Path

from . import build


def environment(gpus, **more):
    """The variables under which a new Python process, and each of its children, has `gpus` stand-in GPUs.

    Add them to `os.environ`. It builds the stand-in if need be, and skips the test if that cannot be done here.
    """
    obstacle = build.obstacle()
    if obstacle:
        import pytest

        pytest.skip(obstacle)
    folders = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH")]
    return {
        "STAND_IN_GPUS": str(gpus),
        "STAND_IN_LIBRARY": str(build.library()),
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        **more,
    }


def is_active():
    """Does this process run on the stand-in?"""
    return native.cache_info().currsize > 0


def waits():
    """How often this process has waited for a device so far, on any thread. Take the difference of two readings."""
    return native().stand_in_waits()


def uploads():
    """Likewise for blocking copies to a device, such as `torch.tensor([1], device="cuda")`, which wait too."""
    return native().stand_in_uploads()


@functools.cache
def native():
    if "STAND_IN_LIBRARY" not in os.environ:
        raise RuntimeError("this process does not run on the stand-in: start it with stand_in.environment(n)")
    return ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
