"""From a rule for each module to a table that is short enough to read."""

import fnmatch
from collections.abc import Mapping

from torch import nn

from ..rules import Rule


def as_patterns(rules: Mapping[str, Rule], model: nn.Module) -> dict[str, Rule]:
    """The same rules in a shorter table: one pattern for all layers, unless they differ."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    suits_all: dict[str, bool] = {}
    table = {}
    for name, rule in rules.items():
        pattern = without_numbers(name)
        if pattern not in suits_all:
            suits_all[pattern] = all(rules.get(match) == rule for match in fnmatch.filter(names, pattern))
        table[pattern if suits_all[pattern] else name] = rule
    return table


def without_numbers(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
