"""Which line of the user's own code is running?"""

import functools
import linecache
import os
import re
import sysconfig
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(
    {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
    | {str(Path(__file__).parents[1]) + os.sep, str(Path(torch.__file__).parent) + os.sep, "<frozen"}
)


def is_cell(filename: str) -> bool:
    return bool(re.search(r"^<(ranks-cell|ipython-input)-|ipykernel_\d+[/\\]\d+\.py$", filename))


@functools.lru_cache(maxsize=1024)
def _label(filename: str) -> str | None:
    if is_cell(filename):
        return "cell"
    library = filename.startswith(_LIBRARIES) or "site-packages" in filename
    return None if library else os.path.basename(filename)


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
