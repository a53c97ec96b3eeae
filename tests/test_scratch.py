"""Notebook 3.2's gigabyte of checkpoints is never left behind."""

import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

LAB = Path(__file__).parents[1] / "labs/03_t5_policy"


def test_the_folder_goes_when_its_cell_is_run_again():
    scratch = runpy.run_path(str(LAB / "scratch.py"))["Scratch"]()
    folder = scratch.folder
    (folder / "weights").write_text("0")
    del scratch
    assert not folder.exists()


def test_the_folder_goes_when_the_kernel_is_killed():
    code = "from scratch import Scratch; kept = Scratch(); print(kept.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=LAB, start_new_session=True, **pipes) as kernel:
        folder = Path(kernel.stdout.readline().strip())
        (folder / "weights").write_text("0")
        os.killpg(kernel.pid, signal.SIGKILL)  # as Jupyter and nbval do
    deadline = time.monotonic() + 60
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not folder.exists()
