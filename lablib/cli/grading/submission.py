"""What was handed in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .lessons import Lesson, recognize
from .notebooks import Cell, read_cells
from .sheet import Mark


@dataclass
class Submission:
    path: Path
    lesson: Lesson | None
    cells: list[Cell]  # only those with code
    problem: str = ""  # why it cannot be graded
    marks: dict[str, Mark] = field(default_factory=dict)


def read_submission(path: Path, lessons: Sequence[Lesson]) -> Submission:
    try:
        cells = read_cells(path)
    except ValueError as error:
        return Submission(path, recognize(path, [], lessons), [], f"The file {error}.")
    lesson = recognize(path, cells, lessons)
    if lesson is None:
        return Submission(path, None, [], "Cannot tell which lesson this is: name it with --lesson.")
    return Submission(path, lesson, [cell for cell in cells if cell.is_code])
