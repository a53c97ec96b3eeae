"""Read a learner's result as the type that a judge expects: 432.0 as 432, and an array as a list."""

import math
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

_NOUNS = {int: "whole number", float: "finite number", str: "string", Tensor: "tensor", object: "value"}
_MOST_ITEMS = 100_000  # a generator may have no end
_LARGEST = 1e300  # a judge's arithmetic must not overflow
_LONGEST = 200  # characters of a value in a message


class Unreadable(Exception):
    """Its argument is the part of the result that does not fit."""


def read(value: object, kind: object) -> object:
    """`kind` is a type such as `list[tuple[int, int]]`, `tuple[float, ...]` or `int | None`."""
    if isinstance(kind, types.UnionType):
        return _read_either(value, typing.get_args(kind))
    if kind is Tensor:
        return _read_tensor(value)
    if isinstance(value, Tensor | np.ndarray | np.generic) and not _holds_tensors(kind):
        value = value.tolist()
    if typing.get_origin(kind) in (list, tuple):
        return _read_sequence(value, kind)
    if kind in (int, float):
        return _read_number(value, whole=kind is int)
    if isinstance(kind, type) and isinstance(value, kind):
        return value
    raise Unreadable(value)


def _holds_tensors(kind: object) -> bool:
    return kind is Tensor or any(_holds_tensors(part) for part in typing.get_args(kind))


def _read_either(value: object, kinds: Sequence[object]) -> object:
    for kind in kinds:
        try:
            return read(value, kind)
        except Unreadable:
            continue
    raise Unreadable(value)


def _read_tensor(value: object) -> Tensor:
    try:
        return torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise Unreadable(value) from None


def _read_number(value: object, whole: bool) -> float:
    if not isinstance(value, int | float | Fraction) or isinstance(value, bool):
        raise Unreadable(value)
    if not -_LARGEST < value < _LARGEST:  # NaN fails this too
        raise Unreadable(value)
    if not whole:
        return float(value)
    if value != math.floor(value):
        raise Unreadable(value)
    return math.floor(value)


def _read_sequence(value: object, kind: object) -> Sequence[object]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | Iterator | Tensor | np.ndarray):
        raise Unreadable(value)
    if getattr(value, "ndim", 1) == 0:
        raise Unreadable(value)
    items = [item for _, item in zip(range(_MOST_ITEMS), value)]
    parts = typing.get_args(kind)
    if _is_open_ended(kind):
        parts = parts[:1] * len(items)
    if len(items) != len(parts):
        raise Unreadable(value)
    items = [read(item, part) for item, part in zip(items, parts)]
    return items if typing.get_origin(kind) is list else tuple(items)


def _is_open_ended(kind: object) -> bool:
    return typing.get_origin(kind) is list or ... in typing.get_args(kind)


def in_words(kind: object, plural: bool = False) -> str:
    """`list[int]` is "a list of whole numbers"."""
    parts = typing.get_args(kind)
    if kind is types.NoneType:
        return "None"
    if isinstance(kind, types.UnionType):
        return " or ".join(in_words(part, plural) for part in parts)
    head = typing.get_origin(kind) or kind
    noun = _NOUNS.get(head, head.__name__) if isinstance(head, type) else str(head)
    noun = f"{noun}s" if plural else f"a {noun}"
    if not parts:
        return noun
    if _is_open_ended(kind):
        return f"{noun} of {in_words(parts[0], plural=True)}"
    if len(set(parts)) == 1:
        return f"{noun} of {len(parts)} {in_words(parts[0], plural=True)}"
    return f"{noun} of {' and '.join(in_words(part) for part in parts)}"


def brief(value: object) -> str:
    """Its repr, on one line of bounded length."""
    text = " ".join(_shown(value, depth=2).split())
    if len(text) <= _LONGEST:
        return text
    if isinstance(value, Mapping):
        return f"<{type(value).__name__} of {len(value)} entries>"
    return f"{text[:_LONGEST]}..."


def _shown(value: object, depth: int) -> str:
    if isinstance(value, types.FunctionType):
        return value.__name__
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) > 4:
        return f"<{type(value).__name__} of shape {list(value.shape)}>"
    if type(value) is float and 1e6 <= value == float(f"{value:g}"):
        return f"{value:g}"  # 4e+10, not 40000000000.0
    if isinstance(value, list | tuple) and len(value) > 1 and depth:
        items = ", ".join(_shown(item, depth - 1) for item in value[:_LONGEST])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value)
