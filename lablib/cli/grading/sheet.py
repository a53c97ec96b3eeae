"""The marks, and the CSV file that holds them."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

MOST_CHARACTERS = 1000  # of a message
# Where the list separator is a semicolon, Excel starts a new cell after each one, even inside our quotes.
_BEFORE_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@＝＋－＠])')


class Result(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    NOT_ATTEMPTED = "not attempted"
    MISSING = "missing"
    ERROR = "error"
    TIMED_OUT = "timed out"
    NOT_GRADED = "not graded"


@dataclass(frozen=True)
class Mark:
    result: Result
    message: str = ""

    @property
    def score(self) -> int | None:
        return None if self.result == Result.NOT_GRADED else int(self.result == Result.CORRECT)


def check_writable(path: Path, notebooks: Sequence[Path]) -> None:
    real = os.path.realpath(path)
    if path.suffix.lower() in (".ipynb", ".py") or real in map(os.path.realpath, notebooks):
        raise ValueError(f"--csv would overwrite {path}: name a file for the marks, such as marks.csv")
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"{path} is not a file that you can write: name another with --csv")
        tempfile.TemporaryFile(dir=os.path.dirname(real)).close()
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error.strerror}): name another file with --csv") from None


def write_sheet(path: Path, rows: Iterable[tuple[str, str, str, Mark]]) -> None:
    """Wholly or not at all. A row is a file, a lesson, an exercise and its mark."""
    real = path.resolve()
    draft = real.with_name(f".lablib-grade.{os.getpid()}.part")
    try:
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        with draft.open("w", encoding="utf-8-sig", newline="") as file:
            if real.exists():
                shutil.copymode(real, draft)  # marks that were private stay so
            writer = csv.writer(file)
            writer.writerow(["file", "lesson", "exercise", "result", "score", "message"])
            for *names, mark in rows:
                message = _as_text(shorten(mark.message, MOST_CHARACTERS))
                writer.writerow([*map(_as_text, names), mark.result, mark.score, message])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _as_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running what follows as a formula."""
    return _BEFORE_FORMULA.sub(r"\1'", one_line(text))


def one_line(text: str) -> str:
    """With escapes for a terminal's control codes, and for the bytes of a file name that are not UTF-8."""
    spaced = re.sub(r"\s*[\r\n]\s*|\t", " ", text)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spaced)


def shorten(text: str, most: int) -> str:
    """Leaves out the middle: a traceback has its cause at the end."""
    if len(text) <= most:
        return text
    half = most // 2 - 2
    return f"{text[:half]} … {text[-half:]}"
