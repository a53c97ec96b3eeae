"""What every exercise offers: a verdict, hints and a solution."""

import ast
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import progress
from .answers import Answer, describe, holds_only_stubs, is_blank

FIXED_SEED = 0  # of the trials that are the same at every check


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the answer passed."""

    passed: bool
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


class Task:
    def __init__(
        self, name: str, hints: Sequence[str], solutions: str | Path | None, forbid: Sequence[str] = ()
    ) -> None:
        self.name = name
        self._hints = hints
        self._solutions = solutions
        self._forbid = [forbid] if isinstance(forbid, str) else list(forbid)
        self._hints_given = 0

    def _problem(self, answer: Answer) -> str | None:
        raise NotImplementedError

    def _fresh_seed(self) -> int:
        """For the trials that nobody can learn by heart. No seed that a notebook has set reaches it."""
        return secrets.randbits(63)

    def _verdict(self, answer: Answer) -> Verdict:
        blank = Verdict(False, f"○ {self.name}: not attempted yet. Fill it in, then run this cell again.")
        if is_blank(answer):
            return blank
        try:
            problem = self._problem(answer)
        except NotImplementedError as error:
            if holds_only_stubs(answer):
                return blank
            problem = f"your function {describe(error, answer)}"
        if problem:
            return Verdict(
                False, f"✗ {self.name}: {problem}\n  Stuck? Ask for .hint(), and then .solution()."
            )
        return Verdict(True, f"✓ {self.name}: correct.")

    def check(self, answer: Answer, *, strict: bool | None = None) -> Verdict:
        """Test `answer`. With `strict`, or LABLIB_STRICT=1 in the environment, anything but a pass raises."""
        if not callable(answer):
            raise TypeError(
                f"pass the function itself, as in check({self.name}), not the result of calling it"
            )
        verdict = self._verdict(answer)
        if strict is None:
            strict = os.environ.get("LABLIB_STRICT", "") not in ("", "0")
        if strict and not verdict:
            raise AssertionError(verdict.message)
        progress.record(self.name, self._solutions, passed=verdict.passed)
        return verdict

    def hint(self) -> None:
        """Print one more hint than last time."""
        self._hints_given += 1
        for number, hint in enumerate(self._hints[: self._hints_given], 1):
            print(f"Hint {number} of {len(self._hints)}: {hint}")
        if self._hints_given > len(self._hints):
            print("There are no more hints. Ask for .solution() to see an answer.")

    def solution(self) -> Any:
        """The function or class of our name in the solutions file."""
        from ..widgets.source import Source  # not at the top: ranks import this file, and need no widgets

        if self._solutions is None or not Path(self._solutions).exists():
            raise FileNotFoundError(f"this copy of the course has no solution to {self.name}")
        text = Path(self._solutions).read_text(encoding="utf-8-sig")
        for node in ast.parse(text).body:
            if getattr(node, "name", None) == self.name:
                return Source({f"one solution to {self.name}": f"{ast.get_source_segment(text, node)}\n"})
        raise LookupError(f"{Path(self._solutions).name} defines nothing called {self.name}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: use .check(function), .hint() or .solution()>"
