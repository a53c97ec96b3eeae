"""The life of a rank. The main thread runs jobs; a second thread listens, reports and interrupts."""

import gc
import io
import linecache
import os
import queue
import random
import shutil
import signal
import sys
import threading
import time
import types
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from ..transport import shared, world
from . import link, wire
from .network import Network
from .tracebacks import format_error, is_deliberate, missing_variable

HEARTBEAT = 0.1  # seconds between a busy rank's reports
_PIECE = 1 << 18  # characters of a print in one message, so that the owner never needs room for more


class Settings(NamedTuple):
    size: int
    gpus: int
    threads: int
    timeout: float
    folder: Path


class Job(NamedTuple):
    """Its function and arguments follow it on the link."""

    path: list[str]
    cwd: str
    sources: dict[str, Any]  # notebook cells, so that tracebacks can quote them


class Reply(NamedTuple):
    """The result follows it on the link."""

    error: str | None = None
    time: float = 0.0
    connected: bool = True  # False if its process groups must be made again
    whole_error: str = ""  # if `error` leaves out lablib's frames
    missing: str | None = None  # the variable that it lacked
    names: tuple[str, ...] = ()  # of its variables, so that advice about them needs no further job


class Worker:
    current: "Worker"

    def __init__(self, rank: int, settings: Settings, owner: Connection) -> None:
        Worker.current = self
        self._link = owner
        self._settings = settings
        self._jobs: queue.SimpleQueue[tuple[Job, bytes | link.TooLarge] | None] = queue.SimpleQueue()
        self._received = self._answered = self._stopped = 0  # counts of jobs
        self._running = self._sending = self._interrupt_owed = False
        self._send_lock = threading.RLock()
        self._last_job = Job([], "", {})
        self.device = world.place(rank, settings.gpus)
        backend = world.backend_for(settings.size, settings.gpus)
        self.network = Network(rank, settings.size, backend, settings.timeout)

        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(self.device.index or 0), WORLD_SIZE=str(settings.size)
        )
        torch.set_num_threads(settings.threads)
        for reseed in torch.seed, random.seed, np.random.seed:  # forked ranks would share their parent's
            reseed()
        sys.modules["__main__"] = types.ModuleType("__main__")  # where the user's variables live
        sys.stdout = _Stream(self, "stdout", 1)
        sys.stderr = _Stream(self, "stderr", 2)
        signal.signal(signal.SIGINT, self._on_interrupt)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while order := self._jobs.get():
            reply = Reply()
            result = b""
            try:
                result = self._run(*order)
            except BaseException as error:
                self._running = False
                reply = _failure(error)
            del order
            self._answered += 1
            broken = self.network.guard is None or self.network.guard.broken or not shared.in_step()
            connected = dist.is_initialized() and not broken
            names = tuple(vars(sys.modules["__main__"]))
            self.send("reply", reply._replace(connected=connected, names=names), result)
            del result
        vars(sys.modules["__main__"]).clear()  # closes, and so flushes, the user's files
        gc.collect()
        self._exit()

    def _run(self, job: Job, payload: bytes | link.TooLarge) -> bytes:
        self._running = True
        self._interrupt_owed = False
        if self._stopped > self._answered:
            raise KeyboardInterrupt
        if job.path != self._last_job.path:
            sys.path[:] = job.path
        if job.cwd != self._last_job.cwd:
            os.chdir(job.cwd)
        self._last_job = job
        if self.network.guard:
            self.network.guard.begin_job()
        try:
            function, args, kwargs = wire.loads(payload, self.device)
        except link.TooLarge as error:
            advice = "Send it in parts, or make it on the ranks."
            raise ValueError(f"{error}, so this rank got none of it and ran nothing. {advice}") from None
        result = function(*args, **kwargs)
        try:
            value = wire.dumps(result)
        except MemoryError as error:
            raise ValueError(f"the result cannot leave the rank: {error}. Fetch it in parts.") from None
        except Exception as error:
            advice = "Return tensors or plain data, and keep the rest in a variable on the ranks."
            raise TypeError(
                f"this {type(result).__name__} cannot leave the rank ({error}). {advice}"
            ) from None
        self._running = False
        return value

    def _listen(self) -> None:
        try:
            while True:
                if self._link.poll(HEARTBEAT if self._received > self._answered else None):
                    self._take(*link.receive(self._link))
                elif self.network.guard:
                    self.send("status", self.network.guard.status())
        finally:
            # The owner is gone, or we can no longer hear it. An idle rank tidies up; a slow one is ended.
            self._jobs.put(None)
            self._stop()
            time.sleep(2)
            self._exit()

    def _take(self, message: Job | str, payload: bytes | link.TooLarge) -> None:
        if isinstance(message, Job):
            linecache.cache.update(message.sources)
            self._received += 1
            self._jobs.put((message, payload))
        else:
            self._stop()

    def _stop(self) -> None:
        self._stopped = self._received
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        self.network.cut()

    def _exit(self) -> NoReturn:
        shutil.rmtree(self._settings.folder, ignore_errors=True)  # in case the keeper was killed too
        os.killpg(0, signal.SIGKILL)  # ourselves, and any process that the user's code started
        raise SystemExit

    def _on_interrupt(self, *_: object) -> None:
        if self._running and self._sending:
            self._interrupt_owed = True  # half a message would garble the link
        elif self._running:
            raise KeyboardInterrupt

    def send(self, kind: str, content: Any, value: bytes = b"") -> None:
        main = threading.current_thread() is threading.main_thread()
        self._sending |= main
        try:
            with self._send_lock, suppress(OSError):
                link.send(self._link, (kind, content), value)
        finally:
            if main:
                self._sending = False
        if main and self._interrupt_owed:
            self._interrupt_owed = False
            self._on_interrupt()


def _failure(error: BaseException) -> Reply:
    whole = format_error(error, whole=True) if is_deliberate(error) else ""
    return Reply(format_error(error), time.time(), whole_error=whole, missing=missing_variable(error))


class _Stream(io.TextIOBase):
    """sys.stdout or sys.stderr: each write goes straight to the owner, so a crash loses nothing."""

    encoding = "utf-8"

    def __init__(self, worker: Worker, name: str, fd: int) -> None:
        self._worker = worker
        self._name = name
        self._fd = fd
        self._pid = os.getpid()
        self.buffer = os.fdopen(fd, "wb", buffering=0, closefd=False)

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # a child of ours must keep off the link
            self.buffer.write(text.encode(errors="replace"))
        elif text + "":  # raises for anything but a string
            for start in range(0, len(text), _PIECE):
                self._worker.send(self._name, text[start : start + _PIECE])
        return len(text)

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True


def connect(folder: Path) -> None:
    """The first job, and the first after each failure."""
    world.assign_device(Worker.current.device)
    Worker.current.network.connect(folder)


def get_variable(name: str) -> list[Any]:
    variables = vars(sys.modules["__main__"])
    return [variables[name]] if name in variables else []


def set_variable(name: str, value: Any) -> None:
    vars(sys.modules["__main__"])[name] = value
