"""What this machine has room for."""

import os
import resource
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import psutil
import torch

_RANK_BYTES = 50 << 20  # the least that an idle rank needs
_CONTEXT_BYTES = 250 * 10**6  # of a card, for each process on it. torch's developers measured 287 MB
_RANK_FILES, _OTHER_FILES = 4, 64  # that a process holds open for each rank, and for all else
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """In bytes. Inside a container the system reports the whole machine's, so heed the container's limit too."""
    return min([psutil.virtual_memory().available, *container_limits()])


def container_limits() -> list[int]:
    """On memory, in bytes. Outside a container there are none."""
    limits = []
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return limits


def check_room_for(size: int) -> None:
    advice = "Start fewer: meshes, layouts and costs of any size work without ranks."
    if size > (fit := free_memory() // _RANK_BYTES):
        needed = Decimal(size * _RANK_BYTES) / 10**9  # a float may not hold it
        raise ValueError(f"{size} ranks need {needed:.1f} GB, and free memory holds {fit} at most. {advice}")
    files = size * _RANK_FILES + _OTHER_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files > limit != resource.RLIM_INFINITY:
        raise ValueError(f"{size} ranks need {files} open files, and `ulimit -n` allows {limit}. {advice}")


def check_room_on_gpus(size: int, gpus: int) -> None:
    """For ranks that share cards. It goes by a card's whole memory: to ask what is free would cost us a context too."""
    for index in range(gpus if size > gpus else 0):
        sharers = len(range(index, size, gpus))
        try:
            memory = torch.cuda.get_device_properties(index).total_memory
        except RuntimeError:  # the ranks will say what is wrong
            return
        if sharers * _CONTEXT_BYTES >= memory:
            raise ValueError(
                f"{sharers} ranks on one GPU need {sharers * _CONTEXT_BYTES / 1e9:.1f} GB for their CUDA contexts "
                f"alone, and it has {memory / 1e9:.1f} GB. Start fewer, or set LABLIB_DEVICE=cpu."
            )
