"""Reading a transformers config's tp plan: the layers that it names, grouped by the module that calls them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...policies.machinery.arguments import Count, count_of
from ...policies.machinery.patterns import without_numbers
from ...policies.machinery.plans import base_models, tp_plan_of
from ...policies.rules import KeyValueHeads, QueryHeads, Rule

_KEYS_AND_VALUES = ("k_proj", "v_proj")


@dataclass
class Block:
    """An attention or a feed-forward, with the names that its column and row layers have in it."""

    name: str
    module: nn.Module
    config: Any  # the whole model's
    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    plan_gathers: bool = False  # the plan itself asks for whole tensors between them

    @property
    def kind(self) -> type:
        return type(self.module)

    @property
    def is_attention(self) -> bool:
        return self.head_size is not None or "attention" in self.kind.__name__.lower()

    @property
    def head_size(self) -> int | None:
        return getattr(self.module, "head_dim", None) or getattr(self.module, "head_size", None)

    @property
    def dropout_rate(self) -> str:
        """The attribute with the rate of attention's dropout. If we know of none, any pass in training may drop."""
        has_a_rate = isinstance(getattr(self.module, "attention_dropout", None), int | float)
        return "attention_dropout" if has_a_rate else "training"

    @property
    def key_value_heads(self) -> int | str | None:
        """None if it has none that we can count. Layers may differ, so the config's number is only a name for it."""
        if self.head_size and "k_proj" in self.columns:
            return self._named(self.width("k_proj") // self.head_size, "num_key_value_heads")
        if self.head_size and self.columns == ["query_key_value"]:  # GPT-NeoX stores them head by head
            return self._named(self.width("query_key_value") // (3 * self.head_size), "num_attention_heads")
        return None

    @property
    def query_heads(self) -> QueryHeads | None:
        """Only if it has groups of queries that ranks can share out. All layers but k and v must go by query head."""
        groups = self.key_value_heads
        group_size = vars(self.module).get("num_key_value_groups", 1)
        if not groups or group_size == 1:
            return None
        count = count_of(groups, self.config) * group_size
        by_query = [layer for layer in self.columns + self.rows if layer not in _KEYS_AND_VALUES]
        if any(self.width(layer) % count for layer in by_query):
            return None
        return QueryHeads(self._named(count, "num_attention_heads"), groups)

    def heads_of(self, layer: str) -> Count:
        """The `heads=` of that layer's rule."""
        queries = self.query_heads
        if queries is None:
            return self.key_value_heads
        return KeyValueHeads(queries.groups) if layer in _KEYS_AND_VALUES else queries

    def width(self, layer: str) -> int:
        """The number of features along which the layer would be split."""
        return self.module.get_parameter(f"{layer}.weight").shape[0 if layer in self.columns else 1]

    def in_the_model(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        return {f"{self.name}.{name}".strip("."): rule for name, rule in rules.items()}

    def _named(self, count: int, name: str) -> int | str:
        return name if vars(self.config).get(name) == count else count


def planned_blocks(model: Any) -> list[Block]:
    """In the model's order. Entries for anything but a linear layer, such as experts, are passed over."""
    plan = tp_plan_of(model)
    blocks: dict[str, Block] = {}
    for prefix, base in base_models(model).items():
        for name, layer in base.named_modules():
            style = plan.get(without_numbers(name), "")
            if not re.search("colwise|rowwise", style) or not _is_linear(layer):
                continue
            parent, _, child = (prefix + name).rpartition(".")
            block = blocks.setdefault(parent, Block(parent, model.get_submodule(parent), model.config))
            side = block.columns if "colwise" in style else block.rows
            side.append(child)
            block.plan_gathers |= "gather" in style
    return list(blocks.values())


def _is_linear(layer: nn.Module) -> bool:
    """Not one of transformers' own subclasses, which do other things. A user's is for the rule to judge."""
    return isinstance(layer, nn.Linear) and not type(layer).__module__.startswith("transformers.")


def vocabulary_layers(model: Any) -> dict[str, nn.Module]:
    """The embedding, the head, and any layer that is tied to either. Nothing, if we cannot split one of them."""
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # it reads no tokens
        return {}
    weights = {weight for end in ends if end is not None for weight in end.parameters()}
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if weights & set(module.parameters(recurse=False)):
            layers[name] = module
    are_plain = all(isinstance(layer, nn.Embedding | nn.Linear) for layer in layers.values())
    return layers if are_plain else {}
