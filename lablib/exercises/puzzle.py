"""A `Puzzle` tries a plain function on edge cases and on random ones, and has a judge read each result."""

import copy
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..runtime.errors import DeadlockError, RankError
from .answers import Answer, at, describe, holds_only_stubs
from .results import Unreadable, brief, in_words, read
from .task import FIXED_SEED, Task
from .watching import Watch, homes_of

Arguments = tuple[object, ...]


class Puzzle(Task):
    """The learner writes a plain function, which is tried on the `edge_cases` and then on `trials` more.

    cases: given a `random.Random`, returns the arguments of one case. Half are the same at every check.
    judge: given the learner's result and those arguments, returns what is wrong, or None.
    returns: the type as which the judge gets the result, such as `list[int]`. What does not fit is refused.
    forbid: dotted names of the modules, classes and functions that the answer must not call.
    prepare: turns the answer into the function to try, once for each check. It may compile it, say.
    """

    def __init__(
        self,
        name: str,
        *,
        cases: Callable[[random.Random], Arguments],
        judge: Callable[..., str | None],
        trials: int = 100,
        hints: Sequence[str] = (),
        solutions: str | Path | None = None,
        edge_cases: Sequence[Arguments] = (),
        returns: object = None,
        forbid: Sequence[str] = (),
        prepare: Callable[[Answer], Answer] | None = None,
    ) -> None:
        super().__init__(name, hints, solutions, forbid)
        self._cases = cases
        self._judge = judge
        self._trials = trials
        self._edge_cases = list(edge_cases)
        self._returns = returns
        self._prepare = prepare

    def _problem(self, answer: Answer) -> str | None:
        watch = Watch(answer, homes_of(self._forbid))
        function = self._prepare(answer) if self._prepare else answer
        for arguments in self._every_case():
            call = f"{self.name}({', '.join(map(brief, arguments))})"
            as_given = tuple(copy.deepcopy(x) if isinstance(x, list | dict) else x for x in arguments)
            try:
                with watch.running():
                    result = function(*arguments)
                    if self._returns is not None and isinstance(result, Iterator):
                        result = read(result, list[object])  # a generator's code runs only now
            except (Exception, SystemExit) as error:
                if isinstance(error, NotImplementedError) and holds_only_stubs(answer):
                    raise
                return watch.borrowed or f"{call} {describe(error, answer)}"
            if watch.borrowed:
                return watch.borrowed
            works_in_place = result is None and self._returns is None
            problem = self._judged(result, arguments if works_in_place else as_given)
            if problem:
                return f"{call} gives {brief(result)}, but {problem}{at(watch.returned_at)}"
        return None

    def _every_case(self) -> Iterator[Arguments]:
        yield from copy.deepcopy(self._edge_cases)
        fixed = random.Random(FIXED_SEED)
        for _ in range(self._trials // 2):
            yield self._cases(fixed)
        fresh = random.Random(self._fresh_seed())
        for _ in range(self._trials - self._trials // 2):
            yield self._cases(fresh)

    def _judged(self, result: object, arguments: Arguments) -> str | None:
        no_return = " Is a `return` missing?" if result is None else ""
        if self._returns is not None:
            try:
                result = read(result, self._returns)
            except Unreadable as error:
                misfit = brief(error.args[0])
                part = "" if misfit == brief(result) else f" Look at the {misfit} in it."
                return f"it should give {in_words(self._returns)}.{part}{no_return}"
        try:
            return self._judge(result, *arguments)
        except (RankError, DeadlockError) as error:
            return f"on the ranks it leads to this: {_without_frames(str(error))}"
        except Exception as error:
            if _is_a_refusal(error):
                return f"{str(error).rstrip('.')}.{no_return}"
            return f"that is not the kind of result that is asked for: check its type and length.{no_return}"


def _is_a_refusal(error: Exception) -> bool:
    """If lablib turns down what a judge passes on, as a schedule that would deadlock, its words are for users."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    module = frame.f_globals.get("__name__", "")
    in_the_library = module.startswith("lablib.") and not module.startswith("lablib.exercises.")
    return in_the_library and isinstance(error, ValueError | TypeError)


def _without_frames(report: str) -> str:
    lines = [line for line in report.splitlines() if not line.startswith(("  ", "Traceback"))]
    return " ".join(lines)
