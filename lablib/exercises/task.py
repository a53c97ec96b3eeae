"""What every exercise offers: a verdict, hints and a solution. A `Puzzle` is the kind that needs no ranks."""

import ast
import dis
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import progress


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
    def __init__(self, name: str, hints: Sequence[str], solutions: str | Path | None) -> None:
        self.name = name
        self._hints = hints
        self._solutions = solutions
        self._hints_given = 0

    def _problem(self, answer: Callable[..., Any]) -> str | None:
        raise NotImplementedError

    def check(self, answer: Callable[..., Any], *, strict: bool | None = None) -> Verdict:
        """Test `answer`. With `strict`, or LABLIB_STRICT=1 in the environment, anything but a pass raises."""
        if not callable(answer):
            raise TypeError(
                f"pass the function itself, as in check({self.name}), not the result of calling it"
            )
        try:
            if _is_empty(answer):
                raise NotImplementedError
            problem = self._problem(answer)
        except NotImplementedError:
            verdict = Verdict(
                False, f"○ {self.name}: not attempted yet. Fill it in, then run this cell again."
            )
        else:
            wrong = f"✗ {self.name}: {problem}\n  Stuck? Ask for .hint(), and then .solution()."
            verdict = Verdict(not problem, wrong if problem else f"✓ {self.name}: correct.")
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


def _is_empty(function: Any) -> bool:
    """Is its body only `...`, `pass` or a docstring?"""
    if not hasattr(function, "__code__"):
        return False
    idle = "RESUME", "NOP", "RETURN_VALUE"
    steps = [step for step in dis.get_instructions(function) if step.opname not in idle]
    return len(steps) == 1 and steps[0].opname.endswith("_CONST") and steps[0].argval is None


class Puzzle(Task):
    """The learner writes a plain function, which is tried on `trials` cases.

    cases: given a `random.Random`, returns the arguments of one case.
    judge: given the learner's result and those arguments, returns what is wrong, or None.
    """

    def __init__(
        self,
        name: str,
        *,
        cases: Callable[[random.Random], tuple[Any, ...]],
        judge: Callable[..., str | None],
        trials: int = 100,
        hints: Sequence[str] = (),
        solutions: str | Path | None = None,
    ) -> None:
        super().__init__(name, hints, solutions)
        self._cases = cases
        self._judge = judge
        self._trials = trials

    def _problem(self, answer: Callable[..., Any]) -> str | None:
        source = random.Random()
        for _ in range(self._trials):
            arguments = self._cases(source)
            call = f"{self.name}({', '.join(map(repr, arguments))})"
            try:
                result = answer(*arguments)
                problem = self._judge(result, *arguments)
                if problem:
                    return f"{call} gives {result!r}, but {problem}"
            except NotImplementedError:
                raise
            except Exception as error:
                return f"{call} leads to {type(error).__name__}: {error}"
        return None
