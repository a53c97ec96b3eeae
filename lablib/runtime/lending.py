"""In the owner: which of the notebook's names the ranks have copies of, and whether those have changed."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

from . import borrowing, notebook, wire
from .borrowing import globals_read, is_code

_ABSENT = object()
_METHODS = (FunctionType, staticmethod, classmethod, property)


class _Version:
    """What a name stood for. It is compared by identity, so that a job pays next to nothing for the check."""

    def __init__(self, value: object) -> None:
        self.is_code = is_code(value)
        self._value = _reference(value)
        self._type = type(value)  # tells None from a reference that has died
        self._methods = _methods(value)

    def matches(self, value: object) -> bool:
        return self._value() is value and self._type is type(value) and self._methods == _methods(value)


def _methods(value: object) -> list[object]:
    """One of the notebook's classes also changes if it is given another method."""
    if isinstance(value, type) and value.__module__ == "__main__":
        return [method for method in vars(value).values() if isinstance(method, _METHODS)]
    return []


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)  # so that `del model` still frees it
    except TypeError:
        return lambda: value


class Lender:
    """Keeps one cluster's copies of the notebook's code, and of the globals that it reads, up to date."""

    def __init__(self) -> None:
        self._lent: dict[str, _Version] = {}

    def pack(self, value: object) -> bytes:
        """`wire.dumps`, noting the notebook's functions and classes that go along."""
        variables = notebook.variables()
        names: set[str] = set()

        def note(code: FunctionType | type, recipe: wire.Recipe) -> wire.Recipe:
            if isinstance(code, FunctionType) and code.__globals__ is variables:
                names.update(globals_read(code.__code__))
            elif isinstance(code, type) and variables.get(code.__name__) is code:
                names.add(code.__name__)
            else:
                return recipe
            return borrowing.arrive, recipe[:2], *recipe[2:]

        pickled = wire.dumps(value, note)
        self._follow(names)
        return pickled

    def pack_code(self, names: Collection[str]) -> dict[str, bytes]:
        """The notebook's modules, functions and classes among the names that a cell reads."""
        variables = notebook.variables()
        code = [name for name in names if is_code(variables.get(name))]
        unknown = [name for name in names if name not in variables]  # a later cell may define them
        self._follow(code + unknown)
        packed = {name: self._try_to_pack(variables[name]) for name in code}
        return {name: pickled for name, pickled in packed.items() if pickled}

    def renew(self, on_all_ranks: Callable[..., list[Any]]) -> None:
        """Send what has changed since the last job, if a rank can still reach it."""
        changed = self._changed()
        present = {name: value for name, value in changed.items() if value is not _ABSENT}
        if present:
            code = [name for name, value in present.items() if is_code(value)]
            wanted = set().union(*on_all_ranks(borrowing.in_use, list(present), code))
            if wanted:
                packed = {name: self._try_to_pack(present[name]) for name in wanted}
                on_all_ranks(borrowing.renew, packed, code)
        for name, value in changed.items():
            self._lent[name] = _Version(value)

    def _changed(self) -> dict[str, object]:
        variables = notebook.variables()
        changed = {}
        for name, version in list(self._lent.items()):
            value = variables.get(name, _ABSENT)
            if version.matches(value):
                continue
            # `for rank in range(4)` in a plain cell is no new version of the function `rank`.
            if not version.is_code or callable(value) or is_code(value):
                changed[name] = value
        return changed

    def _follow(self, names: Iterable[str]) -> None:
        variables = notebook.variables()
        for name in names:
            if name not in self._lent:
                self._lent[name] = _Version(variables.get(name, _ABSENT))

    def _try_to_pack(self, value: object) -> bytes | None:
        with suppress(Exception):  # then it counts as data, and a NameError says how to send it
            return self.pack(value)
        return None
