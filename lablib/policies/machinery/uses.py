"""List all that a module's code does with the blocks that its column layers give."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from ...comm import Axis
from ..rules import Row, Rule
from .dataflow import Value, parse
from .parents import Parent, read_parents

CHUNK_OF_A_HEAD = "chunk of a head"  # as where each head has its query and its gate side by side


@dataclass
class Uses:
    """Layers and weights go by their names within the module."""

    operations: set[str] = field(default_factory=set)  # the names of the functions that meet a block
    on_whole_tensors: set[str] = field(default_factory=set)  # and of the others
    children: dict[str, nn.Module] = field(
        default_factory=dict
    )  # those without a rule that are given a block
    into_rows: set[str] = field(default_factory=set)  # the column layers whose blocks reach a row layer
    owing: set[str] = field(default_factory=set)  # whole weights whose gradients will be summed
    unreadable: bool = False


def uses_of_blocks(module: nn.Module, rules: Mapping[str, Rule], config: object, axis: Axis) -> Uses:
    """Raises where a preview would. In `rules`, "" is the module itself."""
    split = set()
    for name, rule in rules.items():
        layouts = rule.layouts(module.get_submodule(name), config, axis)
        split |= {f"{name}.{key}" for key in layouts}
    listing = _Listing(module, "", rules, split, config)
    listing.call_method(Value(module), "forward", {"*": Value(from_the_input=True)})
    listing.uses.owing = listing.owing
    listing.uses.unreadable = bool(listing.unreadable)
    if any("." in name for name in rules):  # the modules in between have code too
        read_parents(module, rules, split)
    return listing.uses


class _Listing(Parent):
    def __init__(
        self, model: nn.Module, name: str, rules: Mapping[str, Rule], split: set[str], config: object
    ) -> None:
        super().__init__(model, name, rules, split)
        self.config = config
        self.uses = Uses()
        self._in_heads: set[str] = set()  # the column layers whose outputs have been viewed head by head

    def call_child(self, child: Value, given: Value) -> Value:
        if isinstance(self.rules.get(child.path), Row):
            self.uses.into_rows |= given.columns
        elif given.columns:
            self.uses.children[child.path] = child.thing
        return super().call_child(child, given)

    def operate(self, name: str, operands: Sequence[Value]) -> None:
        super().operate(name, operands)
        columns = {column for operand in operands for column in operand.columns}
        if name == "view":
            self._in_heads |= columns
        if name == "chunk" and columns and columns <= self._in_heads and self._chunks_last_dimensions():
            name = CHUNK_OF_A_HEAD
        (self.uses.operations if columns else self.uses.on_whole_tensors).add(name)

    def _chunks_last_dimensions(self) -> bool:
        tree = parse(inspect.unwrap(type(self.model).forward))
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
        chunks = [ast.unparse(call) for call in calls if getattr(call.func, "attr", "") == "chunk"]
        return bool(chunks) and all(chunk.endswith("dim=-1)") for chunk in chunks)

    def index(self, value: Value) -> None:
        if value.columns:
            self.uses.operations.add("[]")
