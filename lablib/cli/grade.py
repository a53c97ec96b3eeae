"""Run students' notebooks, check every exercise, and write the marks to a CSV file.

This runs the students' code with your rights: use a container or a spare account.
"""

import importlib.util
import math
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from .grading.lessons import course_lessons, given_lesson
from .grading.marking import mark_notebook
from .grading.sheet import Mark, Result, check_writable, one_line, write_sheet
from .grading.submission import Submission, read_submission


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", nargs="+", type=Path, metavar="NOTEBOOKS", help="notebooks, or folders of them")
    add("--csv", required=True, type=Path, metavar="FILE", help="where to write the marks")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for each cell and each check (120)")
    add("--lesson", type=Path, metavar="NOTEBOOK", help="the notebook that you set, if it is your own")


def run(args: Namespace) -> int:
    missing = [name for name in ("ipykernel", "nbformat") if not importlib.util.find_spec(name)]
    if missing:
        raise ValueError(
            f"grading needs more than the library: {sys.executable} -m pip install {' '.join(missing)}"
        )
    if not 0 < args.timeout < math.inf:
        raise ValueError(f"--timeout is a positive number of seconds, not {args.timeout:g}")
    paths = _find_notebooks(args.notebooks)
    sheet = args.csv.expanduser()
    check_writable(sheet, paths)
    lessons = [given_lesson(args.lesson.expanduser())] if args.lesson else course_lessons()
    submissions = [read_submission(path, lessons) for path in paths]

    try:
        with _exit_on_signals():
            for number, submission in enumerate(submissions, 1):
                _say(f"[{number}/{len(submissions)}] {submission.path}")
                _grade(submission, args.timeout)
                write_sheet(sheet, _rows(submissions))
    except BaseException:
        if any(submission.marks for submission in submissions):
            write_sheet(sheet, _rows(submissions))
            _say(f"Stopped early. The marks so far are in {sheet}")
        raise

    marks = [mark for submission in submissions for mark in submission.marks.values()]
    correct = sum(mark.result == Result.CORRECT for mark in marks)
    unread = sum(bool(submission.problem) for submission in submissions)
    _say(f"{correct} of {len(marks)} answers are correct. The marks are in {sheet}")
    if unread:
        _say(f"{unread} of {len(submissions)} files could not be graded: their rows say why.")
    return 1 if unread else 0


def _grade(submission: Submission, timeout: float) -> None:
    if submission.lesson is None or submission.problem:
        _say(f"{Result.NOT_GRADED}: {submission.problem}", indent=2)
    elif not submission.lesson.exercises:
        _say("this lesson has no exercises", indent=2)
    else:
        with closing(mark_notebook(submission.lesson, submission.cells, timeout)) as marks:
            for name, mark in marks:
                submission.marks[name] = mark
                _say(f"{name}: {mark.result}", indent=2)


def _rows(submissions: Sequence[Submission]) -> Iterator[tuple[str, str, str, Mark]]:
    """A row for every exercise, also for those whose turn has not come."""
    for submission in submissions:
        file = str(submission.path)
        unmarked = Mark(Result.NOT_GRADED, submission.problem or "Grading stopped before this exercise.")
        if submission.lesson is None:
            yield file, "", "", unmarked
        else:
            for name in submission.lesson.exercises:
                yield file, submission.lesson.name, name, submission.marks.get(name, unmarked)


def _find_notebooks(arguments: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for argument in map(Path.expanduser, arguments):
        if not os.path.lexists(argument):
            raise ValueError(f"there is no file or folder {argument}")
        paths = sorted(_notebooks_under(argument)) if argument.is_dir() else [argument]
        if not paths:
            raise ValueError(
                f"{argument} holds no .ipynb file: if the notebooks are in an archive, unpack it"
            )
        for path in paths:
            found.setdefault(path.absolute(), path)
    return list(found.values())


def _notebooks_under(top: Path) -> Iterator[Path]:
    """Without hidden ones, such as the copies in Jupyter's .ipynb_checkpoints."""

    def refuse(error: OSError) -> None:  # or a student would be left out without a word
        raise ValueError(f"cannot look into {error.filename}: {error.strerror}")

    for folder, subfolders, names in os.walk(top, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            if name.lower().endswith(".ipynb") and not name.startswith("."):
                yield Path(folder, name)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """So that `kill` and a closed terminal clean up as Ctrl-C does."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _say(text: str, indent: int = 0) -> None:
    print(" " * indent + one_line(text), file=sys.stderr, flush=True)
