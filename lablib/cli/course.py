"""A learner's own copy of the course. It follows new versions of lablib, except where the learner has written."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..exercises.progress import RECORD, write_whole
from ..runtime.labs import ORIGINAL

_PARTS = "labs", "docs", "examples"
TOUR = "00_start_here.ipynb"
_FROM_LABS = re.compile(rb"(\]\((?:\.\./)*)\.\./(?=docs/|examples/)")
_TO_LABS = re.compile(rb"(\]\(\.\./)labs/")
_TO_SOURCE = re.compile(rb"\[([^][]+)\]\((?:\.\./)+(?:lablib|tests|benchmarks)/[^)]*\)")  # a copy has none
_CHECK = re.compile(r"\bexercises\.(\w+)\.check\(")


def copy_course(folder: Path, solutions: bool | None) -> list[str]:
    """Add what is missing and update what is untouched. Returns what the learner should be told.

    `solutions=None` means as last time, and with solutions the first time.
    """
    if not (ORIGINAL / "labs" / TOUR).is_file():
        raise FileNotFoundError(f"the course is missing from {ORIGINAL}: install lablib again")
    real = folder.resolve()
    if real == ORIGINAL or any(real.is_relative_to(ORIGINAL / part) for part in _PARTS):
        raise ValueError(f"{folder} is in the original of the course: name another folder for your copy")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: name a folder")
    written, had_solutions = _read_record(folder)
    solutions = had_solutions if solutions is None else solutions
    try:
        return _update(folder, written, solutions)
    finally:  # also if it breaks off, or a later version would take the files just written for the learner's
        record = {"version": 1, "solutions": solutions, "files": written}
        write_whole(folder / RECORD, json.dumps(record, indent=1).encode())


def _update(folder: Path, written: dict[str, Any], solutions: bool) -> list[str]:
    """Bring each file up to date, and note its checksum in `written`."""
    notes = []
    for name, original in _originals():
        path = folder / name
        there = os.path.lexists(path)
        wanted = solutions or not name.endswith("solutions.py")
        found = _checksum(path.read_bytes()) if path.is_file() else None
        if there and (found is None or found not in (written.get(name), _checksum(original))):
            if not wanted:
                notes.append(f"Kept {name}, which you have changed. Delete it before you hand this copy out.")
            elif written.get(name) != _checksum(original):
                notes.append(
                    f"Kept your {name}. To get the course's version, rename yours and run this again."
                )
        elif wanted:
            if found != _checksum(original):
                write_whole(path, original)
            written[name] = _checksum(original)
        elif there:
            path.unlink()
    return notes


def exercises_by_notebook() -> dict[str, list[str]]:
    """The names of the exercises that each of the course's notebooks checks."""
    found = {}
    for name, content in _originals():
        if name.endswith(".ipynb"):
            checked = _CHECK.findall(content.decode(errors="replace"))
            found[name] = list(dict.fromkeys(checked))
    return found


def last_saved(folder: Path) -> str | None:
    """The notebook that the learner has saved last. One that is as we wrote it does not count, however new."""
    written, _ = _read_record(folder)
    saved = {}
    for path in [*folder.glob("*.ipynb"), *folder.glob("*/*.ipynb")]:
        name = path.relative_to(folder).as_posix()
        if name.startswith(".") or "/." in name or not path.is_file():
            continue
        with contextlib.suppress(OSError):
            if _checksum(path.read_bytes()) != written.get(name):
                saved[name] = path.stat().st_mtime_ns
    return max(saved, key=lambda name: saved[name], default=None)


def _originals() -> Iterator[tuple[str, bytes]]:
    """Each file's name and content in a copy. The labs come to the top, so links to and from them change."""
    for path in sorted(path for part in _PARTS for path in (ORIGINAL / part).rglob("*")):
        name = path.relative_to(ORIGINAL)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            moved = _FROM_LABS if name.parts[0] == "labs" else _TO_LABS
            content = _TO_SOURCE.sub(rb"\1", moved.sub(rb"\1", path.read_bytes()))
            yield name.as_posix().removeprefix("labs/"), content


def _read_record(folder: Path) -> tuple[dict[str, Any], bool]:
    """A checksum of each file as we wrote it, which tells ours from the learner's; and whether with solutions."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return dict(record["files"]), bool(record["solutions"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}, True  # so whatever differs from the course is the learner's


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
