"""What a cluster raises."""

import sys
import traceback
from typing import Any

from .tracebacks import short_form


class _Explained(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        """For IPython, with or without the extension: short as it happens, and whole if %tb asks later."""
        if sys.exception() is self:
            return short_form(self)
        return "".join(traceback.format_exception(self)).splitlines()


class WholeTraceback(Exception):
    """The cause of a RankError whose message leaves out lablib's frames."""


class RankError(_Explained):
    """`rank` raised an exception, died, or kept its peers waiting past the cluster's timeout."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank
        self._missing: str | None = None  # the variable that the rank lacked

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, str(self))


class DeadlockError(_Explained):
    """The ranks' pending calls cannot match: they wait for each other, or disagree on what is sent."""
