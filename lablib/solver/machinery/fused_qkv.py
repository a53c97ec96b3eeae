"""Find a linear layer that makes q, k and v together. It may be split by heads, if each is split on its own."""

import math
from collections import Counter
from dataclasses import replace

from torch import fx

from ..graph import Node


def split_by_heads(source: fx.Node, node: Node, uses: Counter[Node]) -> None:
    """If `node` takes the output of such a layer apart, change the rules of both to allow that split."""
    if not node.inputs or not _is_unshared_linear(node.inputs[0], uses):
        return
    linear = node.inputs[0]
    rule = node.rule
    if rule is None or linear.rule is None or not linear.shape or node.shape is None:
        return

    features = len(linear.shape) - 1  # the last dimension, and its label
    batch_labels = rule.output[:features]
    cuts_the_features = node.op in ("split", "split_with_sizes", "chunk") and rule.output[features] is None
    views_as_three = (  # [..., 3, heads, head size]
        rule.kind == "reshape"
        and node.shape[: features + 1] == (*linear.shape[:features], 3)
        and len(node.shape) > features + 2
    )
    if cuts_the_features:
        parts = tuple(piece.shape[-1] for piece in source.meta["val"])
        output = (*batch_labels, features)
        unit = math.gcd(*parts)
    elif views_as_three:
        parts = (linear.shape[-1] // 3,) * 3
        output = (*batch_labels, None, features, *rule.output[features + 2 :])
        unit = node.shape[features + 1]
    else:
        return

    input_labels = (*rule.inputs[0][:features], features)
    node.rule = replace(rule, inputs=(input_labels,), output=output, units={features: unit})
    node.pinned = True
    linear.rule = replace(linear.rule, units={"n": unit})
    linear.parts = {features: parts}
    for weight in linear.inputs[1:]:
        weight.parts = {0: parts}


def _is_unshared_linear(node: Node, uses: Counter[Node]) -> bool:
    """Is it a linear layer whose output and weights each have just one user?"""
    if node.op != "linear" or uses[node] != 1:
        return False
    return all(weight.op == "parameter" and uses[weight] == 1 for weight in node.inputs[1:])
