"""The process in which the checks run. A driver can hang or crash it, so it is not the one that reports."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn

import psutil

from ...runtime.errors import RankError
from .collectives import collectives
from .decoder import decoder
from .machine import Machine, Wrong, devices
from .recovery import recovery
from .speed import kernels, links
from .step import step

# Recovery comes last, since its ranks are the worse for it.
CHECKS = {check.__name__: check for check in (devices, decoder, kernels, collectives, links, step, recovery)}
_SETTINGS = {
    "LABLIB_DEVICE": "cpu",  # for the answers to compare with. The clusters ask for "cuda" by name
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # NVIDIA's containers turn TF32 on, which would look like a fault
    "NVIDIA_TF32_OVERRIDE": "0",
    "HF_HUB_OFFLINE": "1",
}
_TIDYING = 4.0  # seconds that the clusters have to end their ranks, once the examiner is gone


class Outcome(NamedTuple):
    lines: list[str]
    problem: str | None


class Examiner:
    """The reporter's end."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="lablib-doctor-")
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._link, theirs = Pipe()
        path = [os.fspath(p) for p in sys.path]
        code = f"import sys; sys.path[:] = {path!r}; import {__name__} as e; e.serve({theirs.fileno()})"
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-X", "faulthandler", "-c", code],
                pass_fds=[theirs.fileno()],
                env=os.environ | _SETTINGS | {"TMPDIR": self._folder},
                stdin=subprocess.PIPE,  # which closes if we die
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the reporter
            )
        self._descendants: set[psutil.Process] = set()

    def run(self, name: str, limit: float) -> Outcome:
        lines: list[str] = []
        deadline = time.monotonic() + limit
        try:
            self._link.send(name)
            while time.monotonic() < deadline:
                self._note_descendants()
                if self._link.poll(0.2):
                    kind, text = self._link.recv()
                    if kind == "end":
                        return Outcome(lines, text)
                    lines.append(text)
            problem = (
                f"it did not finish in the {limit:.0f} s left for it. It may only need a longer --timeout"
            )
        except (EOFError, OSError):
            problem = "the process that ran it died"
        self._log.seek(0)
        return Outcome(lines, "\n".join([problem, *self._log.read().splitlines()[-10:]]))

    def _note_descendants(self) -> None:
        """While they can be found: if the examiner dies, they are no longer its children."""
        with suppress(psutil.Error):
            self._descendants.update(self._process.children(recursive=True))

    def close(self) -> None:
        self._note_descendants()
        with suppress(psutil.Error):
            self._process.kill()
        with suppress(psutil.TimeoutExpired):
            self._process.wait(_TIDYING)
        self._await_descendants(_TIDYING)
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()  # psutil makes sure that the id has not gone to another process
        self._await_descendants(1)
        for file in self._process.stdin, self._link, self._log:
            file.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _await_descendants(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, self._descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def serve(fd: int) -> None:
    """The examiner's own main function."""
    threading.Thread(target=_end_with_the_reporter, daemon=True).start()
    link = Connection(fd)
    machine = None
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            check = CHECKS[link.recv()]
            problem = None
            try:
                machine = machine or Machine()
                for line in check(machine):
                    link.send(("line", line))
            except Exception as error:
                problem = _in_words(error)
            link.send(("end", problem))
    _end_with_the_reporter()


def _end_with_the_reporter() -> NoReturn:
    os.read(0, 1)
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    os._exit(1)  # the clusters' keepers see that, and end their ranks


def _in_words(error: Exception) -> str:
    if isinstance(error, Wrong):
        return str(error)
    _, is_a_finding, finding = str(error).partition(f"{Wrong.__name__}: ")
    if isinstance(error, RankError) and is_a_finding:  # it needs no traceback
        return f"on rank {error.rank}, {finding.splitlines()[0]}"
    return f"{type(error).__name__}: {error}"
