"""A CPU rank keeps the memory that its tensors have freed, as torch's allocator does on a GPU.

glibc would hand each large tensor's pages back to the system, and the next step would fetch them again, one by one.
That can take longer than the step's arithmetic, and on a virtual machine its cost varies tenfold.
"""

import ctypes
import os
import platform
from contextlib import suppress

import psutil

from . import host

IDLE = 1.0  # seconds without a job, after which a rank gives back what it has kept
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's names for its settings
_NEVER = -1


class Heap:
    """It leaves other C libraries alone, and glibc too if the user has tuned it."""

    def __init__(self, ranks: int, on_cpu: bool) -> None:
        self._ranks = ranks
        is_tuned = any(name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ)
        is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
        self._keeps = on_cpu and platform.libc_ver()[0] == "glibc" and not is_tuned
        if self._keeps:
            self._libc = ctypes.CDLL(None)
            self._libc.mallopt(_MMAP_MAX, 0)
            self._libc.mallopt(_TRIM_THRESHOLD, _NEVER)

    def give_back(self) -> None:
        if self._keeps:
            self._libc.malloc_trim(ctypes.c_size_t(0))

    def give_back_if_scarce(self) -> None:
        with suppress(OSError, MemoryError, psutil.Error):  # a job may have used up this process's files
            if self._keeps and self._is_scarce():
                self.give_back()

    def _is_scarce(self) -> bool:
        """Do the ranks, if all are like this one, hold over half of what they could have?"""
        held = self._ranks * psutil.Process().memory_info().rss
        return held > host.free_memory() or any(2 * held > limit for limit in host.container_limits())
