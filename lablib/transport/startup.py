"""Connecting the ranks. A Cluster does it at once; under torchrun, the first message does."""

import atexit
import sys
from datetime import timedelta

import torch.distributed as dist

from . import launcher, nccl, shared, tap, world
from .torch_internals import default_group


def join() -> None:
    """Under torchrun, make the default process group if the program has not."""
    if default_group() is not None or not launcher.launched():
        return
    local = world.ranks_on_this_host()
    limit = launcher.timeout()
    world.assign_device(world.device())
    store = launcher.meet(local == world.world_size(), limit)
    gpus = world.choose_gpus(local) if world.device().type == "cuda" else 0
    backend = world.backend_for(local, gpus)
    start(backend, store, world.rank(), world.world_size(), limit)
    atexit.register(_leave)


def start(backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    tap.install()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if "nccl" in backend:
        nccl.connect(world.group_of(range(size)))
    shared.open_mail()


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # after an exception, peers may never answer
        dist.destroy_process_group()
