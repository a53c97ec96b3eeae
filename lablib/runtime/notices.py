"""Say why the user must wait. A notebook keeps none of it, so its outputs are the same on the next run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .notebook import in_notebook
from .output import PassingDisplay
from .worker import Worker


@contextmanager
def notice(line: str) -> Iterator[None]:
    display = PassingDisplay()
    if hasattr(Worker, "current"):
        Worker.current.notices.write(f"{line}\n")
    elif in_notebook():
        display.update(line)
    else:
        print(line, file=sys.stderr, flush=True)
    try:
        yield
    finally:
        display.clear()
