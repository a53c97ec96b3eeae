"""A Jupyter kernel that can be held to a time limit, and that leaves nothing behind.

It listens only for the kernel's replies. What cells print is never collected, however much it is.
"""

import os
import queue
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

GRACE = 10  # seconds that interrupted code has to stop
_OPTIONS = "--HistoryManager.enabled=False", "--InteractiveShell.xmode=Minimal"  # nobody reads its tracebacks


@dataclass(frozen=True)
class Outcome:
    """How a cell ended. `Outcome()` is a success."""

    error: str = ""
    timed_out: bool = False
    lost: bool = False  # the kernel died, or would not stop


class Kernel:
    """Always this Python's, whichever kernel a notebook names. All its files go under `scratch`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        # Not at the top: the other commands work without Jupyter.
        from jupyter_client.blocking.client import BlockingKernelClient
        from jupyter_client.connect import write_connection_file
        from jupyter_client.launcher import launch_kernel

        self.scratch = scratch
        key = secrets.token_hex().encode()
        connection, _ = write_connection_file(str(scratch / "kernel.json"), ip="127.0.0.1", key=key)
        self._client = BlockingKernelClient(connection_file=connection)
        self._client.load_connection_file()
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self._descendants: set[psutil.Process] = set()
        self._process = launch_kernel(
            [sys.executable, "-m", "ipykernel_launcher", "-f", connection, *_OPTIONS],
            cwd=str(folder),
            env=os.environ | {"TMPDIR": str(scratch), "IPYTHONDIR": str(scratch / "ipython")},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def run(self, source: str, timeout: float) -> Outcome:
        request = self._client.execute(source, allow_stdin=False, stop_on_error=False)
        outcome = self._wait(request, timeout)
        if outcome is not None:
            return outcome
        self._signal(signal.SIGINT)
        outcome = self._wait(request, GRACE)
        return Outcome(timed_out=True, lost=outcome is None or outcome.lost)

    def _wait(self, request: str, timeout: float) -> Outcome | None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self._note_descendants()
            try:
                reply = self._client.shell_channel.get_msg(timeout=0.2)
            except queue.Empty:
                if self._process.poll() is not None:
                    return Outcome(lost=True)
                continue
            if reply["parent_header"].get("msg_id") == request:
                content = reply["content"]
                if content["status"] == "ok":
                    return Outcome()
                return Outcome(error=f"{content.get('ename')}: {content.get('evalue')}")
        return None

    def _note_descendants(self) -> None:
        """Ranks have sessions of their own, and cannot be traced to a kernel that has died."""
        if self._process.poll() is None:
            with suppress(psutil.Error):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)  # the kernel leads a group that holds its shell commands

    def close(self) -> None:
        self._note_descendants()
        self._signal(signal.SIGKILL)
        for process in self._descendants:
            with suppress(psutil.Error):  # psutil refuses if the id has passed to another process
                process.kill()
        self._process.wait()
        self._client.context.destroy(linger=0)
