"""On a rank: run one `%%ranks` cell as IPython would, figures and last expression included."""

import ast
import functools
import io
import linecache
import os
import sys
import tokenize
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .borrowing import borrow
from .output import bounded
from .tracebacks import defines_code
from .worker import Worker


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> None:
        Worker.current.send("display", bounded(data, metadata or {}))

    def clear_output(self, wait: bool = False) -> None:
        """Nothing is shown until the cell ends, so there is nothing to clear."""


class _Shell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """Inline figures need no event loop."""


@functools.cache
def _shell() -> Any:
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    config = Config({"HistoryManager": {"enabled": False}})
    main = sys.modules["__main__"]
    shell = _Shell.instance(config=config, user_module=main, display_pub_class=_Publisher)
    shell.run_line_magic("load_ext", "lablib")
    return shell


def _ends_with_a_semicolon(source: str) -> bool:
    """IPython 7 can tell that only of its own last cell."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return words[-1] == ";"


def run_cell(source: str, filename: str, names: set[str], code: dict[str, bytes]) -> None:
    """`code` holds the notebook's modules, functions and classes among the `names` that the cell reads."""
    shell = _shell()
    variables = vars(sys.modules["__main__"])
    borrow(names, code)

    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    tree: Any = compile(source, "<cell>", "exec", ast.PyCF_ONLY_AST)
    last = tree.body[-1] if tree.body else None
    shown = isinstance(last, ast.Expr) and not _ends_with_a_semicolon(source)
    try:
        exec(compile(ast.Module(tree.body[:-1] if shown else tree.body, []), filename, "exec"), variables)
        if shown and isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), filename, "eval"), variables)
            if value is not None and (bundle := shell.display_formatter.format(value))[0]:
                Worker.current.send("result", bounded(*bundle))
        if not defines_code(source):
            linecache.cache.pop(filename, None)
    finally:
        shell.events.trigger("post_execute")  # shows the figures that are still open
