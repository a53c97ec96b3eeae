"""Which line of the user's own code is running?"""

import contextlib
import functools
import gc
import inspect
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

_LIBRARIES = tuple(
    {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
    | {str(Path(__file__).parents[1]) + os.sep, str(Path(torch.__file__).parent) + os.sep, "<frozen"}
)
_OURS = Path(__file__).parents[1]
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OUR_PLUMBING = (
    "transport",
    "comm",
    "runtime/memory_limit.py",
    "layers/machinery/gathering.py",
    "sharding/machinery/readings.py",
)
_PLUMBING = _TORCH, contextlib.__file__, *(str(_OURS / part) for part in _OUR_PLUMBING)
_looking = threading.RLock()  # or one thread could restore the threshold of 0 that another had set
# What %%ranks, IPython, ipykernel and Colab call a cell.
_CELL = re.compile(r"^<(ranks-cell|ipython-input)-|ipykernel_\d+[/\\]\d+\.py$|/ipython-input-[\d-]+\.py$")


def is_cell(filename: str) -> bool:
    return bool(_CELL.search(filename))


@functools.lru_cache(maxsize=1024)
def _label(filename: str) -> str | None:
    if is_cell(filename):
        return "cell"
    library = filename.startswith(_LIBRARIES) or "site-packages" in filename
    return None if library else os.path.basename(filename)


def main_frame() -> FrameType | None:
    """The main thread's innermost frame, which another thread can then safely follow outwards.

    Python makes a frame's object when it is first asked for. In 3.11 that can start a collection, whose finalizers
    let the main thread return from that very frame, and the process crashes. So make them all now, with none.
    """
    if threading.current_thread() is threading.main_thread():
        here = inspect.currentframe()
        caller = here and here.f_back
        del here  # or this frame would hold itself, and its callers' tensors, until the next collection
        return caller
    with _looking:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)  # not gc.disable(), which the user's code may be switching meanwhile
        try:
            innermost = frame = sys._current_frames().get(threading.main_thread().ident or 0)
            while frame is not None:
                frame = frame.f_back
            return innermost
        finally:
            gc.set_threshold(*thresholds)


def asking_line(frame: FrameType | None) -> str:
    """The innermost line outside torch and `comm`. It may be a library's, such as a line of transformers' model."""
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            return _line(frame.f_code.co_filename, frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return ""


@functools.lru_cache(maxsize=4096)
def _line(filename: str, code: CodeType, number: int) -> str:
    label = "cell" if is_cell(filename) else os.path.basename(filename)
    source = linecache.getline(filename, number or 0).strip()[:100]
    return f"{label}, line {number}" + (f": {source}" if source else "")


def is_called_by_optimizer() -> bool:
    """Is the innermost code outside `comm` and torch's dispatcher that of one of torch's optimisers?"""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        if frame.f_globals["__name__"].startswith("torch.optim."):
            return True
        frame = frame.f_back
    return False


def user_lines(frame: FrameType | None) -> list[str]:
    """The user's lines on the stack, innermost first: 'cell, line 3: dist.send(x, 1)'."""
    lines = []
    while frame is not None:
        filename = frame.f_code.co_filename
        label = _label(filename)
        if label and frame.f_lineno:
            source = linecache.getline(filename, frame.f_lineno).strip()[:100]
            lines.append(f"{label}, line {frame.f_lineno}" + (f": {source}" if source else ""))
        elif frame.f_globals.get("__name__") == "lablib.runtime.worker":
            break  # what lies above is the rank's own start-up
        frame = frame.f_back
    return lines


def calling_modules(skip: int = 0) -> Iterator[str]:
    """The modules whose code is on the stack, from the caller's outwards."""
    here = inspect.currentframe()
    frame = here and here.f_back
    del here  # or this frame would hold itself
    while frame is not None:
        if skip <= 0:
            yield frame.f_globals.get("__name__", "")
        skip -= 1
        frame = frame.f_back


def is_users(filename: str) -> bool:
    return _label(filename) is not None
