"""What `verify` returns."""

import textwrap
from dataclasses import dataclass

_STEPS = ("inputs", "weights", "outputs", "gradients")


@dataclass(frozen=True, repr=False)
class Findings:
    """What `verify` found. It is the same on every rank, and true if it passed.

    first: the first module or weight that differs; or "(inputs)"; or "(model)" for the model's own code.
    cause: what is wrong there, in words.
    """

    first: str | None = None
    cause: str = ""
    _step: str | None = None  # the one that failed

    @property
    def passed(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        failed = _STEPS.index(self._step) if self._step else len(_STEPS)
        lines = []
        for position, step in enumerate(_STEPS):
            if position < failed:
                verdict = "✓ the same"
            elif position == failed:
                verdict = f"✗ first differs at {self.first}"
            else:
                verdict = "  not compared"
            lines.append(f"{step:<10} {verdict}")
        lines += textwrap.wrap(self.cause, 100, break_long_words=False, break_on_hyphens=False)
        return "\n".join(lines)
