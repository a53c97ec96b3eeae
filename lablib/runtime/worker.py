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

from ..transport import shared, tap, world
from ..transport.observers import unseen
from ..transport.slow_link import SlowLink
from ..transport.torch_internals import end_open_batches
from . import link, wire
from .heap import IDLE, Heap
from .memory_limit import MemoryLimit
from .network import Network
from .tracebacks import format_error, is_deliberate, missing_variable

HEARTBEAT = 0.1  # seconds between a busy rank's reports
_PIECE = 1 << 18  # characters of a print in one message, so that the owner never needs room for more
_FAILED_KERNEL = (
    "A kernel failed on the GPU, most often from an index that is out of range. A GPU reports that late, so any line "
    "above may be innocent. To see the right one, set LABLIB_DEVICE=cpu and start the cluster again."
)


class Settings(NamedTuple):
    size: int
    gpus: int
    threads: int
    timeout: float
    folder: Path
    memory: int | None = None  # bytes of tensors
    link: tuple[float, float] | None = None  # alpha and beta


class Job(NamedTuple):
    """Its function and arguments follow it on the link."""

    path: list[str]
    cwd: str
    sources: dict[str, Any]  # notebook cells, so that tracebacks can quote them
    on_cpu: bool = False  # `device()` is the CPU during this job


class Reply(NamedTuple):
    """The result follows it on the link."""

    error: str | None = None
    time: float = 0.0
    connected: bool = True  # False if its process groups must be made again
    whole_error: str = ""  # if `error` leaves out lablib's frames
    missing: str | None = None  # the variable that it lacked
    names: tuple[str, ...] = ()  # of its variables, so that advice about them needs no further job
    gpu_fault: str = ""  # why this process can no longer use its GPU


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
        self._gpu_fault = ""
        self._memory_limit: MemoryLimit | None = None
        if settings.link:
            tap.link = SlowLink(*settings.link, still_alive=lambda: tap.watcher.still_alive())
        self.device = world.place(rank, settings.gpus)
        self._heap = Heap(settings.size, on_cpu=self.device.type == "cpu")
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
        self.notices = _Stream(self, "notice", 2)
        signal.signal(signal.SIGINT, self._on_interrupt)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while order := self._next_job():
            reply = Reply()
            result = b""
            try:
                result = self._run(*order)
            except BaseException as error:
                self._running = False
                reply = self._with_gpu_fault(_failure(error), error)
            del order
            self._answered += 1
            broken = self.network.guard is None or self.network.guard.broken or not shared.in_step()
            broken |= end_open_batches() or bool(self._gpu_fault)
            connected = dist.is_initialized() and not broken
            names = tuple(vars(sys.modules["__main__"]))
            reply = reply._replace(connected=connected, names=names, gpu_fault=self._gpu_fault)
            self.send("reply", reply, result)
            del result
        vars(sys.modules["__main__"]).clear()  # closes, and so flushes, the user's files
        gc.collect()
        self._exit()

    def _next_job(self) -> tuple[Job, bytes | link.TooLarge] | None:
        with suppress(queue.Empty):
            return self._jobs.get(timeout=IDLE)
        self._heap.give_back()
        return self._jobs.get()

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
        world.keep_to_cpu(job.on_cpu)
        if self.network.guard:
            self.network.guard.begin_job()
        if tap.link:
            tap.link.clear()
        if self._memory_limit:
            self._memory_limit.recount()
        try:
            function, args, kwargs = wire.loads(payload, self.device)
        except link.TooLarge as error:
            advice = "Send it in parts, or make it on the ranks."
            raise ValueError(f"{error}, so this rank got none of it and ran nothing. {advice}") from None
        result = function(*args, **kwargs)
        _wait_for_gpu()
        try:
            with unseen:  # the copy that travels is none of the rank's tensors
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

    def limit_memory(self) -> None:
        if self._settings.memory and not self._memory_limit:
            self._memory_limit = MemoryLimit(self._settings.memory)
            self._memory_limit.start()

    def _with_gpu_fault(self, reply: Reply, error: BaseException) -> Reply:
        """After a failed kernel, every CUDA call of this process raises, for good. So the owner must replace it."""
        if isinstance(error, world.GPUFault):
            self._gpu_fault = str(error)
            return reply
        try:
            _wait_for_gpu()
        except RuntimeError as failure:
            self._gpu_fault = world.first_sentence(failure)
            return reply._replace(error=f"{reply.error}\n{_FAILED_KERNEL}")
        return reply

    def _listen(self) -> None:
        try:
            while True:
                if self._link.poll(HEARTBEAT if self._received > self._answered else None):
                    self._take(*link.receive(self._link))
                elif self.network.guard:
                    self.send("status", self.network.guard.status())
                    self._heap.give_back_if_scarce()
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


def _wait_for_gpu() -> None:
    """A kernel's failure shows only at a wait. Not for the whole device: a send may still lack its partner."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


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
    device = Worker.current.device
    with unseen:  # a rank that is full must still recover
        if device.type == "cuda":
            world.try_a_kernel(device)
        world.assign_device(device)
        Worker.current.network.connect(folder)
    Worker.current.limit_memory()


def get_variable(name: str) -> list[Any]:
    variables = vars(sys.modules["__main__"])
    return [variables[name]] if name in variables else []


def set_variable(name: str, value: Any) -> None:
    vars(sys.modules["__main__"])[name] = value
