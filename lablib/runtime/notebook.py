"""The notebook that this process serves, if any. Nothing here imports IPython."""

import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

RUN_ABOVE = "Run > Run All Above Selected Cell"


class CellRun(NamedTuple):
    cell: str  # its id, which survives an edit. Where the front end sends none, its text
    run: str


def _shell() -> "InteractiveShell | None":
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def variables() -> dict[str, object]:
    shell = _shell()
    return shell.user_ns if shell else {}


def folder() -> Path | None:
    """The notebook's own, if the front end tells. VS Code does, and may start the kernel in another."""
    file = variables().get("__vsc_ipynb_file__")
    return Path(file).parent if isinstance(file, str) else None


def running_cell() -> CellRun | None:
    """Read from the request itself: IPython's events come too early for the cell that loads lablib."""
    request = getattr(_shell(), "parent_header", {})
    header = request.get("header", {})
    if header.get("msg_type") != "execute_request":  # a script, or a widget's callback
        return None
    if threading.current_thread() is not threading.main_thread():  # it may stem from any earlier cell
        return None
    metadata = request["metadata"]
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or request["content"]["code"]
    return CellRun(cell, header["msg_id"])
