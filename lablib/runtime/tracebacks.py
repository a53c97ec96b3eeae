"""On a rank: an exception as text for its owner."""

import os
import sys
import traceback
from pathlib import Path

from ..transport import tap
from ..transport.sites import is_cell
from .output import HEAD, TAIL, cut

_HINTS = {
    "default process group twice": "A Cluster's ranks are connected already: leave out init_process_group.",
    "Connection closed by peer": "If this handle is from before an error, its message was dropped: send it again.",
}


def defines_code(source: str) -> bool:
    """Could a later traceback lead into this cell? Ranks keep the source of no other."""
    return "def " in source or "lambda" in source


def format_error(error: BaseException) -> str:
    """A traceback without the runtime's own frames or this machine's folders."""
    ours = (os.path.dirname(__file__), tap.__file__)
    roots = sorted((os.path.join(p, "") for p in sys.path if p), key=len, reverse=True)
    roots.append(os.path.join(Path(__file__).parents[2], ""))

    def shorten(name: str) -> str:
        root = next((root for root in roots if name.startswith(root)), "")
        return "<cell>" if is_cell(name) else name.removeprefix(root)

    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        frames = [
            (shorten(f.filename), f.lineno or 0, f.name, f.line)
            for f in link.stack
            if not f.filename.startswith(ours)
        ]
        link.stack = traceback.StackSummary.from_list(frames)
        link = link.__cause__ or link.__context__
    # Cut each message first, so that the tail of the whole has room for the last exception's name.
    text = "".join([*map(cut, report.format()), _hint(error, str(report))]).rstrip()
    return cut(text, tail=HEAD + 2 * TAIL)


def _hint(error: BaseException, message: str) -> str:
    if isinstance(error, NameError) and error.name in vars(sys.modules["__main__"]):
        return (
            f"The rank has {error.name!r}, but a function from the notebook sees only the notebook's variables. "
            "Pass it as an argument, or define the function in a %%ranks cell."
        )
    return next((hint for words, hint in _HINTS.items() if words in message), "")
