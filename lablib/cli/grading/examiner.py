"""The part of grading that runs inside the student's kernel."""

import importlib
import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from IPython.core.interactiveshell import InteractiveShell

from ...exercises.task import Task, Verdict
from .sheet import Result

_tasks: dict[str, Task] = {}
_offered: dict[str, object] = {}  # what the notebook last passed to each exercise's `check`
_stand_ins = ExitStack()


def prepare(folder: str, exercises: Mapping[str, str]) -> None:
    """Load the checks before any cell runs. The notebook's own calls of them only note the answer."""
    sys.path.insert(0, folder)
    for name, module in exercises.items():
        _tasks[name] = getattr(importlib.import_module(module), name)
    for kind in {type(task) for task in _tasks.values()}:
        _stand_ins.enter_context(patch.object(kind, "check", _note))
        _stand_ins.enter_context(patch.object(kind, "solution", lambda task: None))  # there are none here
    # A cell's exit() would end the kernel a moment later, and the next cell would take the blame.
    _stand_ins.enter_context(patch.object(InteractiveShell.instance(), "ask_exit", lambda: None))


def _note(task: Task, answer: object, *, strict: bool | None = None) -> Verdict:
    _offered[task.name] = answer
    return Verdict(True, f"{task.name} is checked after the last cell.")


def examine(name: str, report: str) -> None:
    """Write the result and its message to the file `report`: a notebook can change how values are displayed."""
    _stand_ins.close()
    task = _tasks[name]
    named = InteractiveShell.instance().user_ns.get(name)
    offered = _offered.get(task.name)
    result = Result.MISSING
    message = f"The notebook defines no function {name}."
    if callable(named):
        result, message = _check(task, named)
    # The student may have left the blank as it was, and answered under another name.
    if result in (Result.MISSING, Result.NOT_ATTEMPTED) and callable(offered) and offered is not named:
        result, message = _check(task, offered)
    Path(report).write_text(json.dumps([result, message]))


def _check(task: Task, answer: Callable[..., object]) -> tuple[Result, str]:
    verdict = task.check(answer, strict=False)
    if verdict.passed:
        return Result.CORRECT, ""
    if verdict.message.startswith("○"):
        return Result.NOT_ATTEMPTED, ""
    reason = verdict.message.removeprefix(f"✗ {task.name}: ")
    return Result.WRONG, re.sub(r"\n *Stuck\?.*", "", reason)  # that advice is for the learner
