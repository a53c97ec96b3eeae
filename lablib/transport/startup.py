"""Connecting the ranks. A Cluster does it at once; under torchrun, the first message does."""

import atexit
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from . import launcher, shared, tap, world
from .torch_internals import default_group


def join() -> None:
    """Under torchrun, make the default process group if the program has not."""
    if default_group() is not None or not launcher.launched():
        return
    local = world.ranks_on_this_host()
    limit = launcher.timeout()
    world.assign_device(world.device())
    store = launcher.meet(local == world.world_size(), limit)
    backend = world.backend_for(local, world.choose_gpus(local))
    start(backend, store, world.rank(), world.world_size(), limit)
    atexit.register(_leave)


def start(backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    tap.install()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if "nccl" in backend:  # NCCL connects at first use, which must involve every rank
        with tap.untraced():
            dist.all_reduce(torch.zeros(1, device=world.device()))
    shared.open_mail()


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # after an exception, peers may never answer
        dist.destroy_process_group()
