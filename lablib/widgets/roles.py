"""A word for what each mesh axis does in each node of a solved graph."""

import itertools
import math
import operator

from ..solver.graph import Node
from ..solver.rules import Label
from ..solver.solution import Solution


def roles_of(solution: Solution) -> dict[Node, list[str]]:
    """For each node and mesh axis: "column" or "row" if it splits a weight, else what it splits of the output.

    What a dimension holds is a fact about the graph, not the plan. So one split of one tensor always has one name.
    """
    features: dict[Node, set[int]] = {}
    roles: dict[Node, list[str]] = {}
    for name, vector in solution.vectors.items():
        node = vector.node
        features[node] = _feature_dims(node, features)
        strategy = solution.strategies[name]
        inputs = zip(node.inputs, strategy.input_shardings or ())
        weight_axes = {axis for made, spec in inputs if made.op == "parameter" for axis in spec.axes}
        dims = strategy.output_sharding_spec.dims
        dim_of = {axis: dim for dim, axes in enumerate(dims) for axis in axes}
        roles[node] = []
        for axis in range(solution.mesh.ndim):
            if axis in strategy.sum_axes:
                role = "row"
            elif axis not in dim_of:
                role = "whole"
            elif node.op == "parameter" or axis in weight_axes:
                role = "column"
            elif dim_of[axis] not in features[node]:
                role = "data"
            elif node.rule and node.rule.kind == "attention":
                role = "heads"
            else:
                role = "features"
            roles[node].append(role)
    return roles


def _feature_dims(node: Node, known: dict[Node, set[int]]) -> set[int]:
    """The dimensions of a node's output that count features or heads. The others count tokens."""
    shape = node.shape or ()
    if node.op == "parameter":
        return set(range(len(shape)))
    if node.op == "getitem" and len(node.inputs[0].shape or ()) == len(shape):
        return known[node.inputs[0]]
    if node.rule is None or not node.inputs:
        return {len(shape) - 1} if node.dtype.is_floating_point else set()  # ids have only tokens
    first = node.inputs[0]
    if node.rule.kind == "reshape":
        return _reshaped(first.shape or (), shape, known[first])

    # A label means what it does in the first input that has it. A weight is asked last: it may have a row a token.
    is_feature: dict[Label | None, bool] = {}
    for made, labels in sorted(
        zip(node.inputs, node.rule.inputs), key=lambda pair: pair[0].op == "parameter"
    ):
        for dim, label in enumerate(labels):
            is_feature.setdefault(label, dim in known[made])
    found = set()
    for dim, label in enumerate(node.rule.output):
        if label is None:  # it stays whole, and in its place
            holds_features = dim in known[first]
        else:
            holds_features = is_feature.get(label, False)
        if holds_features:
            found.add(dim)
    return found


def _reshaped(old: tuple[int, ...], new: tuple[int, ...], features: set[int]) -> set[int]:
    """A new dimension holds what the old one does in which it begins."""
    ends = list(itertools.accumulate(old, operator.mul))
    begins_in = [sum(end <= math.prod(new[:dim]) for end in ends) for dim in range(len(new))]
    return {dim for dim, old_dim in enumerate(begins_in) if old_dim in features}
