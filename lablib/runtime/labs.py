"""Let a notebook import its lab's modules, such as `exercises`, when its folder is not the working one."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from . import notebook
from .cluster import open_clusters

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the course inside the package, and a checkout beside it.
ORIGINAL = _PACKAGE / "course" if (_PACKAGE / "course").is_dir() else _PACKAGE.parent
_INSTALLED = ORIGINAL / "labs"
_COURSES = ".", "..", "lablib-course", "labs"  # where a learner's labs may be, seen from a folder of theirs
_chosen: list[str] = []  # what we have put on sys.path


def choose(lab: str) -> Path:
    """From now on, import from this lab alone. It is given by its number, a notebook's number, or its folder."""
    folder = _find(lab)
    for earlier in _chosen:
        if earlier in sys.path:
            sys.path.remove(earlier)
    _chosen[:] = [str(folder)]
    sys.path.insert(0, str(folder))  # before the working folder, which may be another lab's
    _forget_other_labs(folder)
    for cluster in open_clusters():
        cluster.run(_forget_other_labs, folder)
    return folder


def follow_the_notebook() -> None:
    """Where the front end tells which notebook it runs, no one need say which lab that is in."""
    folder = notebook.folder()
    if folder and not _chosen and _is_a_lab(folder):
        choose(str(folder))


def chosen() -> Path | None:
    return Path(_chosen[0]) if _chosen else None


def module_names() -> set[str]:
    return {path.stem for path in _INSTALLED.glob("*/*.py")}


def listing() -> str:
    return ", ".join(f"{number} ({name})" for number, name in _names().items())


def _names() -> dict[int, str]:
    return {int(path.name[:2]): path.name for path in sorted(_INSTALLED.glob("[0-9][0-9]_*/"))}


def _find(lab: str) -> Path:
    numbered = re.fullmatch(r"(\d{1,9})(?:\.\d+)?", lab)
    if not numbered:
        folder = Path(os.path.realpath(os.path.expanduser(lab)))
        if not _is_a_lab(folder):
            raise ValueError(
                f"there is no exercises.py in {folder}. Name a lab's folder, or its number: {listing()}."
            )
        return folder
    name = _names().get(int(numbered[1]))
    if name is None:
        raise ValueError(f"there is no lab {numbered[1]}. The labs are {listing()}. The tour needs none.")
    starts = filter(None, [notebook.folder(), Path.cwd()])
    own = [start / course / name for start in starts for course in _COURSES]
    return next(filter(_is_a_lab, own), _INSTALLED / name).resolve()


def _is_a_lab(folder: Path) -> bool:
    return os.path.isfile(folder / "exercises.py")  # unlike Path's, it does not raise for a locked folder


def _forget_other_labs(folder: Path) -> None:
    """In the notebook, or on a rank. Python would answer the next `import exercises` with the last one."""
    variables = vars(sys.modules["__main__"])
    for name in module_names() & sys.modules.keys():
        module = sys.modules[name]
        if _folder_of(module) != folder:
            del sys.modules[name]
            for alias in [alias for alias, value in variables.items() if value is module]:
                del variables[alias]
    importlib.invalidate_caches()


def _folder_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).parent.resolve() if file else None
