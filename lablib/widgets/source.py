"""The library's own source, pulled live into a notebook."""

import inspect
import pkgutil
import textwrap
from typing import Any


class Source:
    def __init__(self, code_by_title: dict[str, str]) -> None:
        self._code = code_by_title

    def _repr_markdown_(self) -> str:
        body = "\n".join(f"# {title}\n{code}" for title, code in self._code.items())
        return f"````python\n{body}````"

    def __str__(self) -> str:
        return "\n".join(self._code.values())

    def __repr__(self) -> str:
        return f"<source of {', '.join(self._code)}>"


def show_source(*things: Any) -> Source:
    """Display the source of functions, methods or classes, as it is now. Each may be given by its dotted name."""
    found = [pkgutil.resolve_name(thing) if isinstance(thing, str) else thing for thing in things]
    return Source({f"{t.__module__}.{t.__qualname__}": textwrap.dedent(inspect.getsource(t)) for t in found})
