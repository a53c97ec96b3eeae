"""Ranks that torchrun started: how they find each other, on one host or on several."""

import math
import os
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist


def launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def position() -> tuple[int, int]:
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched() else (0, 1)


def timeout() -> timedelta:
    text = os.environ.get("LABLIB_TIMEOUT") or "600"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ValueError(f"LABLIB_TIMEOUT={text!r} is not a positive number of seconds")


def loopback() -> str:
    """The name of the interface that stays within the host: lo on Linux, lo0 on macOS."""
    return "lo0" if "lo0" in psutil.net_if_addrs() else "lo"


def interface_to(host: str) -> str | None:
    """The interface by which we reach another host. gloo would go by our own name, which often means loopback."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # this picks a route, and sends nothing
            ours = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if name != loopback() and any(each.address == ours for each in addresses):
                return name
    return None


def meet(one_host: bool, limit: timedelta) -> dist.Store:
    """A key-value store that all ranks share, in which gloo and NCCL will swap addresses.

    torchrun's store outlives a restart, with the addresses of dead ranks in it. So rank 0 names a clean corner of it,
    and tells each rank that asks. The restart count would not do as the name: hosts can disagree on that.
    """
    name = loopback() if one_host else interface_to(os.environ["MASTER_ADDR"])
    if name:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    store, rank, size = next(dist.rendezvous("env://", timeout=limit))
    deadline = time.monotonic() + limit.total_seconds()
    corner = uuid.uuid4().hex
    answered = 0
    if rank > 0:
        answer = f"lablib/answer {store.add('lablib/asked', 1)}"
        while not store.check([answer]):
            _pause(deadline, "rank 0 has not joined")
        corner = store.get(answer).decode()
    store.add(corner, 1)
    while rank == 0 and (present := store.add(corner, 0)) < size:
        while answered < store.add("lablib/asked", 0):
            store.set(f"lablib/answer {(answered := answered + 1)}", corner)
        _pause(deadline, f"only {present} of {size} ranks have joined")
    return dist.PrefixStore(corner, store)


def _pause(deadline: float, problem: str) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(
            f"{problem} after {timeout().total_seconds():g} s. Ranks connect at their first message, "
            "so each must send one. If some are just slow, raise LABLIB_TIMEOUT."
        )
    time.sleep(0.02)
