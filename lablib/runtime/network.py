"""On a rank: connect to the peers, cut the connections to free a stuck rank, and connect again."""

import functools
import gc
import inspect
import json
import os
import socket
import stat
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..transport import startup, tap, world
from ..transport.calls import new_call
from ..transport.torch_internals import (
    abort_nccl_groups,
    backends_of,
    group_registry,
    replace_group_maker,
    unbatch_plain_messages,
)
from .board import Board
from .guard import Guard


class Network:
    def __init__(self, rank: int, size: int, backend: str, timeout: float) -> None:
        self._rank = rank
        self._size = size
        self._backend = backend
        self._timeout = timedelta(seconds=timeout + 60)  # the cluster gives up first, and explains itself
        self._sockets: set[tuple[int, int]] = set()
        self.guard: Guard | None = None
        self._replaying = False
        self._make_group = replace_group_maker(self._make_watched_group)
        unbatch_plain_messages()  # so that the guard sees each, and each has a handle

    def connect(self, folder: Path) -> None:
        """Make the world's group, then again every group that there was. Old group objects keep working."""
        if self.guard is not None:
            self.guard.close()
        state = group_registry
        old = [(weakref.ref(g), state.pg_group_ranks.get(g, {}), known) for g, known in state.pg_map.items()]
        groups = {
            (name, tuple(state.pg_group_ranks[g]), str(dist.get_backend(g)))
            for g, name in state.pg_names.items()
            if g is not dist.group.WORLD and g in state.pg_group_ranks
        }
        count = state.group_count
        backends = [backends_of(g).get("cpu") for g in state.pg_map]
        tap.forget_calls()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._sockets.clear()

        tap.watcher = self.guard = Guard(Board(folder / "board"), nccl="nccl" in self._backend)
        store = dist.FileStore(str(folder / "store"), -1)
        startup.start(self._backend, store, self._rank, self._size, self._timeout)
        # A rank that was replaced, or that missed a new_group call, learns from the others.
        store.set(f"groups/{self._rank}", json.dumps([count, list(groups)]))
        known = [json.loads(store.get(f"groups/{peer}")) for peer in range(self._size)]
        state.group_count = max(1, *(count for count, _ in known))
        self._replaying = True
        for name, ranks, backend in sorted({(n, tuple(r), b) for _, groups in known for n, r, b in groups}):
            if self._rank in ranks:
                world.make_group(name, ranks, backend)
        self._replaying = False
        if old:
            gc.collect()
            # Freeing gloo waits for its threads, and one that lost half a message stays until its timeout.
            freeing = threading.Thread(target=backends.clear, daemon=True)
            freeing.start()
            freeing.join(0.2)
        for ref, members, backend_and_store in old:
            group = ref()
            if group is not None:  # still held by the user: the tap redirects its calls by name
                state.pg_group_ranks[group] = members
                state.pg_map[group] = backend_and_store

    def cut(self) -> None:
        """Make every pending call fail. Nothing gentler wakes a thread that waits inside gloo."""
        if self.guard is not None:
            self.guard.stopped = True
        for fd, _ in self._sockets & _open_sockets():
            with suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
                connection.getpeername()  # raises for a listener, which gloo must keep
                connection.shutdown(socket.SHUT_RDWR)
        if "nccl" in self._backend and dist.is_initialized():
            # It fails if the GPU has, or while groups are made again. The owner replaces a rank that stays stuck.
            with suppress(Exception):
                abort_nccl_groups()

    def _make_watched_group(self, *args: Any, **kwargs: Any) -> Any:
        """torch makes every group through this. Making one is a collective too, and can hang like one."""
        bound = inspect.signature(self._make_group).bind(*args, **kwargs)
        name = bound.arguments["group_name"]
        members = bound.arguments["global_ranks_in_group"]
        if members and self.guard is not None and not self._replaying:
            callers = range(self._size) if name.isdigit() else members  # torch numbers groups that need all
            call = new_call("new_group", callers, f"new {name}", str(list(members)), str(list(members)))
            self.guard.meet(tap.as_written(call))
        if bound.arguments.get("timeout") == dist.default_pg_timeout:
            bound.arguments["timeout"] = self._timeout
        if bound.arguments["backend"] == "nccl" and "nccl" in self._backend:
            bound.arguments["backend"] = dist.Backend(
                self._backend
            )  # plain sends and recvs need gloo beside it
        before = _open_sockets()
        make = functools.partial(self._make_group, *bound.args, **bound.kwargs)
        try:
            return self.guard.block(make) if self.guard else make()
        finally:
            self._sockets = self._sockets | (_open_sockets() - before)


def _open_sockets() -> set[tuple[int, int]]:
    """(descriptor, inode) pairs: a descriptor's number alone may be reused."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((info := os.fstat(fd)).st_mode):
                found.add((fd, info.st_ino))
    return found
