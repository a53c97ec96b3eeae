"""The keeper: one process per cluster, which starts the ranks and outlives their owner to clean up.

It imports torch once and forks each rank, so ranks start fast and share that memory. They are never
forked from the notebook, which may hold threads or CUDA, and the user's script is never run again.
"""

import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import torch.multiprocessing as mp

from ..transport.launcher import loopback
from .worker import Settings, Worker


class Keeper:
    """The owner's end."""

    def __init__(self, settings: Settings, preload: list[str]) -> None:
        self._folder = settings.folder
        self._owner = os.getpid()
        self._link, theirs = mp.Pipe()
        preload = preload + ["IPython.core.interactiveshell"] * ("IPython" in sys.modules)
        path = [os.fspath(p) for p in sys.path]
        code = f"import sys; sys.path[:] = {path!r}; import {__name__} as k; k.keep({theirs.fileno()})"
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                env=_environment(settings),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the owner, who decides what the ranks should do
            )
        self._link.send((self._owner, settings, preload))

    def start(self, rank: int, link: Connection, output: socket.socket) -> int:
        """Start a rank that talks over `link` and prints to `output`. Returns its process id."""
        return self._ask("start", rank, link.fileno(), output.fileno())

    def end(self, rank: int) -> int:
        """Kill a rank, if it still lives. Returns its exit code."""
        return self._ask("end", rank)

    def _ask(self, verb: str, rank: int, *fds: int) -> int:
        with suppress(EOFError, OSError):
            self._link.send((verb, rank))
            for fd in fds:
                send_handle(self._link, fd, self._process.pid)
            if self._link.poll(120):
                return self._link.recv()
        self._log.seek(0)
        words = self._log.read()[-2000:]
        raise RuntimeError(
            f"the process that starts the ranks is gone; start a new Cluster.\n{words}".strip()
        )

    def close(self) -> None:
        with suppress(OSError):
            self._link.send(("close", 0))
        self._link.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _environment(settings: Settings) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if k not in ("MASTER_ADDR", "MASTER_PORT")}
    threads = dict.fromkeys(
        ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(settings.threads)
    )
    return inherited | threads | {
        "GLOO_SOCKET_IFNAME": loopback(),
        "NCCL_SOCKET_IFNAME": loopback(),
        "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # we abort communicators ourselves, and keep the process
        "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS ends a forked rank that uses a system library
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for GPUs must not initialise CUDA before the fork
    }  # fmt: skip


def keep(fd: int) -> None:
    """The keeper's own main function."""
    link = Connection(fd)
    owner, settings, preload = link.recv()
    for module in preload:
        importlib.import_module(module)
    ranks: dict[int, Any] = {}
    swept: set[int] = set()
    gc.freeze()  # so that a rank's garbage collector leaves the shared pages shared

    def kill(rank: int) -> int:
        process = ranks[rank]
        if rank not in swept:
            swept.add(rank)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # the rank leads a group that holds its children
            process.kill()
        process.join()
        return process.exitcode

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        settings.folder.mkdir(0o700)  # here, so that it never exists without someone who will remove it
        while os.getppid() == owner:
            for rank in [rank for rank, process in ranks.items() if not process.is_alive()]:
                kill(rank)
            if not link.poll(0.5):
                continue
            verb, rank = link.recv()
            if verb == "close":
                break
            if verb == "end":
                link.send(kill(rank))
                continue
            fds = recv_handle(link), recv_handle(link)
            ranks[rank] = mp.get_context("fork").Process(
                target=_become_rank, args=(link, rank, settings, *fds)
            )
            ranks[rank].start()
            swept.discard(rank)
            for passed in fds:
                os.close(passed)
            link.send(ranks[rank].pid)
    except Exception:
        traceback.print_exc()  # for the owner to show, if it still lives
    finally:
        deadline = time.monotonic() + 1
        for rank, process in ranks.items():
            process.join(max(0, deadline - time.monotonic()))
            kill(rank)
        shutil.rmtree(settings.folder, ignore_errors=True)
        os._exit(0)  # unloading torch takes a good part of a second


def _become_rank(keeper_link: Connection, rank: int, settings: Settings, link: int, output: int) -> None:
    keeper_link.close()
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # gloo's I/O thread spins on a lock that the thread it just preempted holds. Batch scheduling ends
    # that preemption, which makes small collectives three times as fast when ranks outnumber cores.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.set_inheritable(link, False)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    faulthandler.enable(2, all_threads=False)
    Worker(rank, settings, Connection(link)).serve()
