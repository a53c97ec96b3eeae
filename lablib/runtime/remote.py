"""One rank, as the cluster's owner sees it."""

import codecs
import linecache
import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait

import psutil

from ..transport.sites import is_cell
from . import link
from .guard import Status
from .keeper import Keeper
from .output import Output
from .tracebacks import defines_code
from .worker import HEARTBEAT, Job, Reply


class Remote:
    """Two threads do the reading and writing, so neither Ctrl-C nor a stuck rank can catch us mid-message."""

    def __init__(self, rank: int, keeper: Keeper, news: queue.SimpleQueue[None]) -> None:
        self.rank = rank
        self.alive = True
        self.output = Output()
        self.reply = Reply()
        self.names: tuple[str, ...] = ()  # of its variables, after its last job
        self.result: bytes | link.TooLarge = b""
        self._status = Status()
        self._heard = time.monotonic()
        self._news = news
        self._asked = 0
        self._answered = 0
        self._sources: set[str] = set()
        self._outbox: queue.SimpleQueue[tuple[Job | str, bytes] | None] = queue.SimpleQueue()
        self._link, their_link = Pipe()
        self._native, their_output = socket.socketpair()  # what C++ and subprocesses print
        with their_link, their_output:
            self.pid = keeper.start(rank, their_link, their_output)
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    @property
    def busy(self) -> bool:
        return self.alive and self._answered < self._asked

    @property
    def status(self) -> Status:
        """The rank's last report, unless it has fallen silent because it was stopped."""
        if self.busy and (silent := time.monotonic() - self._heard) > 3 * HEARTBEAT:
            with suppress(psutil.Error):
                if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                    return Status(self._status.lines, stopped=silent)
        return self._status

    def begin(self, payload: bytes, on_cpu: bool = False) -> None:
        new = [name for name in list(linecache.cache) if name not in self._sources]
        self._sources.update(new)
        cells = filter(is_cell, new)
        sources = {n: linecache.cache[n] for n in cells if defines_code("".join(linecache.getlines(n)))}
        job = Job(list(sys.path), os.getcwd(), sources, on_cpu)
        self._status, self._heard = Status(), time.monotonic()
        self._asked += 1
        self._outbox.put((job, payload))

    def stop(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)  # a stopped rank must run in order to obey
        self._outbox.put(("stop", b""))

    def close(self) -> None:
        """Hang up. The rank takes that as its cue to exit."""
        with suppress(OSError), socket.socket(fileno=os.dup(self._link.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(1)
        self._link.close()
        self._native.close()

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._outbox.get():
                link.send(self._link, *message)
                del message

    def _read(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        sources: list[object] = [self._link, self._native]
        with suppress(Exception):  # a rank that we cannot hear, for any reason, is lost and must be replaced
            while True:
                ready = wait(sources)  # type: ignore[arg-type]
                if self._native in ready:
                    data = self._native.recv(1 << 20)
                    if data:
                        self.output.add("native", decoder.decode(data))
                    else:
                        sources.remove(self._native)
                if self._link in ready:
                    self._take(*link.receive(self._link))
        self.alive = False
        self._news.put(None)

    def _take(self, message: tuple[str, object], result: bytes | link.TooLarge) -> None:
        kind, content = message
        if isinstance(content, Status):
            self._status, self._heard = content, time.monotonic()
        elif isinstance(content, Reply):
            self.reply = content
            self.names = content.names
            self.result = result
            self._answered += 1
            self._news.put(None)
        else:
            self.output.add(kind, content)
