"""On a rank: the code that came from the notebook, and how a newer version takes its place."""

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import CodeType, FunctionType

from . import wire
from .worker import Worker

_arrived: weakref.WeakSet[FunctionType | type] = weakref.WeakSet()  # each function has globals of its own
_named: set[str] = set()  # what cells have read, also inside the functions that they define
_borrowed: dict[str, object] = {}  # those of the rank's variables that stand for the notebook's
_LOST = object()


def is_code(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)


@functools.lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> frozenset[str]:
    names = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return names.union(*(globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def arrive(make: Callable[..., FunctionType | type], arguments: tuple[object, ...]) -> FunctionType | type:
    """A pickle calls this for each function and class of the notebook's."""
    made = make(*arguments)
    _arrived.add(made)
    return made


def borrow(names: Iterable[str], code: dict[str, bytes]) -> None:
    """Before a cell that reads `names`, take those that are `code` in the notebook."""
    _named.update(names)
    for name, pickled in code.items():
        if _is_borrowable(name):
            _keep(name, wire.loads(pickled, Worker.current.device))


def in_use(names: Iterable[str], code: Collection[str]) -> set[str]:
    """Which of the notebook's `names` could something on this rank reach? Those in `code` are no data."""
    classes = {made.__name__ for made in _arrived if isinstance(made, type)}
    used = set()
    for name in names:
        for_cells = _is_borrowable(name) and (name in code or name in _borrowed)
        if for_cells or name in classes or _readers(name):
            used.add(name)
    return used


def renew(values: dict[str, bytes | None], code: Collection[str]) -> None:
    """A value that cannot get here takes the old one away, since a NameError is better than a stale result."""
    for name in in_use(values, code):
        readers = _readers(name)
        borrowable = _is_borrowable(name)
        if borrowable:
            _variables().pop(name, None)
            _borrowed.pop(name, None)
        value = _load(values[name])  # a class that is here already is brought up to date by this alone
        if borrowable and name in code and value is not _LOST:
            _keep(name, value)
        for function in readers:
            if value is _LOST:
                function.__globals__.pop(name, None)
            else:
                function.__globals__[name] = value


def _load(pickled: bytes | None) -> object:
    if pickled is not None:
        with suppress(Exception):  # the job that is about to run may have no need of it
            return wire.loads(pickled, Worker.current.device)
    return _LOST


def _readers(name: str) -> list[FunctionType]:
    functions = [made for made in _arrived if isinstance(made, FunctionType)]
    return [function for function in functions if name in globals_read(function.__code__)]


def _is_borrowable(name: str) -> bool:
    """A variable that the rank made itself, or was sent, wins over the notebook's."""
    is_own = name in _variables() and _variables()[name] is not _borrowed.get(name, _LOST)
    return name in _named and not is_own


def _keep(name: str, value: object) -> None:
    _variables()[name] = value
    _borrowed[name] = value


def _variables() -> dict[str, object]:
    return vars(sys.modules["__main__"])
