"""Which exercises a learner has passed, kept in their own copy of the course.

Each pass is a file, so notebooks that run side by side lose none, and a damaged file costs only its own tick.
"""

import contextlib
import json
import os
from pathlib import Path

RECORD = ".lablib.json"  # `lablib lab` leaves it at the top of a copy, and nowhere else
STATE = ".lablib"  # the folder beside it, for what the learner has done and where they were


def record(name: str, solutions: str | Path | None, *, passed: bool) -> None:
    """Note a pass, if the exercise is in a learner's copy. `solutions` need not exist: it tells the lab's folder."""
    if not passed or solutions is None or not name.isidentifier():
        return
    with contextlib.suppress(OSError):  # a read-only folder or a full disk must not spoil a right answer
        lab = Path(solutions).absolute().parent
        if (lab.parent / RECORD).is_file() and not has_passed(lab, name):
            write_whole(_file(lab, name), json.dumps({"version": 1, "passed": True}).encode())


def has_passed(lab: Path, name: str) -> bool:
    try:
        return json.loads(_file(lab, name).read_bytes())["passed"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _file(lab: Path, name: str) -> Path:
    return lab.parent / STATE / "passed" / lab.name / f"{name}.json"


def write_whole(path: Path, content: bytes) -> None:
    """Wholly or not at all: half a file would pass for the learner's work, and never be mended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        with draft.open("rb") as file:  # or a power cut could keep the new name and lose the content
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
