"""Marking one notebook: run its cells, whatever they do, and then check each answer."""

import json
import re
import shutil
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path

from .kernel import Kernel, Outcome
from .lessons import Lesson
from .notebooks import Cell
from .sheet import Mark, Result, shorten

_STARTUP = 300  # seconds
_EXAMINER = f"{__package__}.examiner"
_LIBRARY = str(Path(__file__).resolve().parents[3])


def mark_notebook(
    lesson: Lesson, cells: Sequence[Cell], timeout: float
) -> Generator[tuple[str, Mark], None, None]:
    """Each exercise's name and mark, as soon as it is known."""
    failures: dict[Cell, Outcome] = {}
    waiting = list(lesson.exercises)
    while waiting:  # once for each kernel. Every kernel that is lost rules out a cell or settles an exercise
        with ExitStack() as cleanup:
            kernel = _start_kernel(lesson, cleanup)
            alive = _run_cells(kernel, cells, failures, timeout)
            while alive and waiting:
                name = waiting.pop(0)
                mark, alive = _check(kernel, name, timeout)
                yield name, _explain(mark, name, failures, timeout)


def _start_kernel(lesson: Lesson, cleanup: ExitStack) -> Kernel:
    """In an empty folder with the lesson's own modules, so that nothing beside the student's file counts."""
    scratch = Path(
        cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lablib-", ignore_cleanup_errors=True))
    )
    folder = scratch / "lesson"
    folder.mkdir()
    for module in lesson.path.parent.glob("*.py"):
        if not module.name.endswith("solutions.py"):
            shutil.copyfile(module, folder / module.name)
    kernel = Kernel(folder, scratch)
    cleanup.callback(kernel.close)
    setup = f"""
import sys
if {_LIBRARY!r} not in sys.path:
    sys.path.insert(0, {_LIBRARY!r})
from {_EXAMINER} import prepare
prepare({str(folder)!r}, {lesson.exercises!r})
"""
    outcome = kernel.run(f"exec({setup!r}, {{}})", _STARTUP)  # so that it leaves no names in the notebook
    if outcome != Outcome():
        cause = outcome.error or "no kernel started. Try `lablib doctor`."
        raise OSError(f"cannot load the checks of {lesson.path}: {cause}")
    return kernel


def _run_cells(kernel: Kernel, cells: Sequence[Cell], failures: dict[Cell, Outcome], timeout: float) -> bool:
    """Adds to `failures`, and leaves out the cells that have cost a kernel before. False if one costs this."""
    for cell in cells:
        if failures.get(cell, Outcome()).lost:
            continue
        outcome = kernel.run(cell.source, timeout)
        deliberate = cell.may_fail and outcome.error
        if outcome != Outcome() and not deliberate:
            failures[cell] = outcome
        if outcome.lost:
            return False
    return True


def _defines(cell: Cell, name: str) -> bool:
    return bool(re.search(rf"(?m)\bdef +{name}\b|^{name} *=", cell.source))


def _check(kernel: Kernel, name: str, timeout: float) -> tuple[Mark, bool]:
    """The mark, and whether the kernel has survived."""
    report = kernel.scratch / f"{name}.json"
    examiner = f"__import__('sys').modules[{_EXAMINER!r}]"
    outcome = kernel.run(f"{examiner}.examine({name!r}, {str(report)!r})", timeout)
    if outcome != Outcome():
        return _failed("The check", outcome, timeout), not outcome.lost
    result, message = json.loads(report.read_text())
    return Mark(Result(result), message), True


def _failed(what: str, outcome: Outcome, timeout: float) -> Mark:
    if outcome.timed_out:
        return Mark(Result.TIMED_OUT, f"{what} took more than {timeout:g} s.")
    if outcome.lost:
        return Mark(Result.ERROR, f"{what} killed the kernel.")
    return Mark(Result.ERROR, f"{what} raised {shorten(outcome.error, 300)}")


def _explain(mark: Mark, name: str, failures: dict[Cell, Outcome], timeout: float) -> Mark:
    """A cell that failed may be why an answer is absent or wrong: the answer's own, or else the first."""
    if mark.result == Result.CORRECT or not failures:
        return mark
    own = [cell for cell in failures if _defines(cell, name)]
    cell = own[-1] if own else next(iter(failures))
    failure = _failed(f"Cell {cell.number}", failures[cell], timeout)
    if own and mark.result == Result.MISSING:
        return failure
    return Mark(mark.result, f"{mark.message} Note: {failure.message}".lstrip())
