"""Check that a dependency still has the private parts that we use, so that a new version fails plainly."""

from collections.abc import Iterable
from types import ModuleType


def require(package: ModuleType, known: str, features: Iterable[tuple[object, str]]) -> None:
    """features: an object, and the attributes that it must have, separated by spaces. known: a range of versions."""
    missing = [
        path for owner, paths in features for path in paths.split() if not _has(owner, path.split("."))
    ]
    if missing:
        name = package.__name__
        raise ImportError(
            f"lablib does not know this version of {name} ({package.__version__}), which lacks "
            f"{', '.join(missing)}. Update lablib, or pip install '{name}{known}'."
        )


def _has(owner: object, path: list[str]) -> bool:
    return not path or (hasattr(owner, path[0]) and _has(getattr(owner, path[0]), path[1:]))
