"""LoRA, as peft adds it to a model: y = W x + B A x, where A and B are small and W is frozen.

The model keeps its own policy. Of A and B, the one that meets a block is split as W is, and the other stays whole:

W         A                        B
column    whole                    column, like W. Its backward all-reduce gives A the whole gradient
row       row, like W              whole. It gets the finished sum of A's outputs
"""

from torch import nn

from ..policies.machinery.adapters import Wrapper, register_adapting
from ..policies.rules import Column, Dropout, Row, Rule


def rules_with_adapters(wrapper: Wrapper, rule: Rule) -> dict[str, Rule]:
    """By their names within the wrapper that peft has put around a layer with this rule."""
    rules = dict.fromkeys(wrapper.layers, rule)  # W, and any copy of it that peft trains in full
    for adapter in wrapper.adapters:
        if isinstance(rule, Column):
            rules[f"lora_B.{adapter}"] = rule
        if isinstance(rule, Row):
            rules[f"lora_A.{adapter}"] = rule
            dropout = f"lora_dropout.{adapter}"  # it comes before A, and so sees the same block
            if isinstance(wrapper.module.get_submodule(dropout), nn.Dropout):
                rules[dropout] = Dropout(split=rule.input_is_split)
    return rules


register_adapting(rules_with_adapters)
