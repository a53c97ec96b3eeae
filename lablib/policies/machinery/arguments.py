"""Reading and checking what a built-in rule is given: its fields, and the module that it is to replace."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from torch import nn

from ...layers.heads import Heads, KeyValueHeads, QueryHeads
from ...layers.machinery.takeover import stock_class

Count = Heads | str  # a number, or the name of one in the model's config
Module = TypeVar("Module", bound=nn.Module)


def count_of(value: Count, config: object) -> Any:
    """The number itself, looked up in `config` if it is given by name. Grouped heads get numbers for their names."""
    if isinstance(value, QueryHeads | KeyValueHeads):
        return dataclasses.replace(
            value, **{key: count_of(each, config) for key, each in vars(value).items()}
        )
    if not isinstance(value, str):
        return value
    if not hasattr(config, value):
        raise ValueError(f"the model's config has no {value!r}; name one of its attributes, or give a number")
    return getattr(config, value)


def expect(module: nn.Module, kind: type[Module]) -> Module:
    """`module`, if it does the work of a `kind`. Raises if not."""
    if not isinstance(module, stock_class(module, kind)):
        raise ValueError(f"this rule is for an nn.{kind.__name__}, not a {type(module).__name__}")
    return cast(Module, module)


def check_attributes(module: nn.Module, dropout: str | None, shrink: Sequence[str], heads: Count) -> None:
    """The module must have every attribute that an `Attention` rule names."""
    if shrink and heads is None:
        raise ValueError("to shrink attributes, the rule needs heads=")
    if shrink and isinstance(heads, QueryHeads | KeyValueHeads):
        raise ValueError("to shrink attributes, heads= must be a number or its name")
    for name in filter(None, (dropout, *shrink)):
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            raise ValueError(f"a {type(module).__name__} has no attribute {name!r}") from None


def check_shrinkable(module: nn.Module, shrink: Sequence[str], heads: int | None) -> None:
    for name in shrink:
        if not isinstance(vars(module).get(name), int) or getattr(module, name) % heads:
            raise ValueError(f"to shrink, {name!r} must be the module's own, and a multiple of {heads} heads")
