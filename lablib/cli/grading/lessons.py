"""What was set: a lesson's exercises, read from its blank notebook, and how to recognize a student's copy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import course
from .notebooks import Cell, read_cells


@dataclass(frozen=True)
class Lesson:
    path: Path
    title: str
    exercises: dict[str, str]  # in the notebook's order: each one's name, and the module that defines it

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.stem}"


def course_lessons() -> list[Lesson]:
    labs = course.ORIGINAL / "labs"
    paths = [*labs.glob("*.ipynb"), *labs.glob("[!.]*/*.ipynb")]
    if not paths:
        raise FileNotFoundError(f"the course is missing from {labs.parent}: install lablib again")
    return [_read_lesson(path) for path in sorted(paths)]


def given_lesson(path: Path) -> Lesson:
    lesson = _read_lesson(path.absolute())
    if not lesson.exercises:
        raise ValueError(
            f"{path} sets no exercise. Each needs a line such as homework.NAME.check(NAME), "
            "with homework.py beside the notebook."
        )
    return lesson


def _read_lesson(path: Path) -> Lesson:
    try:
        cells = read_cells(path)
    except ValueError as error:
        raise ValueError(f"the lesson {path} {error}") from None
    code = "\n".join(cell.source for cell in cells if cell.is_code)
    modules = {alias: module for module, alias in re.findall(r"(?m)^import (\w+) as (\w+)", code)}
    exercises = {}
    for alias, name in re.findall(r"(?m)^[^#\n]*?\b(\w+)\.(\w+)\.check\(", code):
        module = modules.get(alias, alias)
        if path.with_name(f"{module}.py").is_file():
            exercises[name] = module
    return Lesson(path, _title(cells), exercises)


def _title(cells: Sequence[Cell]) -> str:
    text = "\n".join(cell.source for cell in cells if not cell.is_code)
    heading = re.search(r"(?m)^# .+", text)
    return heading[0] if heading else ""


def recognize(path: Path, cells: Sequence[Cell], lessons: Sequence[Lesson]) -> Lesson | None:
    """The one lesson that fits best: by its exercises and title, and only then by the file's name."""
    if len(lessons) == 1:
        return lessons[0]
    text = "\n".join(cell.source for cell in cells)

    def evidence(lesson: Lesson) -> tuple[int, bool]:
        exercises = sum(f"def {name}(" in text or f".{name}.check(" in text for name in lesson.exercises)
        has_title = bool(lesson.title) and lesson.title in text
        return exercises + has_title, lesson.path.stem in path.name

    scores = [evidence(lesson) for lesson in lessons]
    best = max(scores)
    return lessons[scores.index(best)] if scores.count(best) == 1 else None
