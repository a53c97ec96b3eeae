"""The solver's work is exponential in the mesh's axes. Count it first, and refuse what would not end soon."""

import itertools
import math
from collections.abc import Iterable, Mapping

from torch import nn

from ...comm import Mesh
from ..graph import Node
from ..rules import Rule

_MAX_MODULES = 2_000
_MAX_CHOICES = 50_000  # strategies of all nodes
_MAX_PAIRS = 1_500_000  # of a node's strategy and its producer's
_MAX_RESHARDS = 6_000_000


def check_module(module: nn.Module) -> None:
    modules = itertools.islice(module.named_modules(remove_duplicate=False), _MAX_MODULES + 1)
    if len(list(modules)) > _MAX_MODULES:
        raise ValueError(
            f"the solver traces up to {_MAX_MODULES:,} modules, and this model has more. "
            "Solve a few of its blocks: the others repeat them."
        )


def check_choices(rules: Iterable[Rule], mesh: Mesh) -> None:
    axes = sum(n > 1 for n in mesh.shape)
    labels = ({*itertools.chain(*rule.inputs, rule.output), None} for rule in rules)
    _check(sum(len(own) ** axes for own in labels), _MAX_CHOICES, "strategies", mesh)


def check_tables(strategies: Mapping[Node, int], mesh: Mesh) -> None:
    """`strategies` has the number of each node's."""
    uses = [(producer, node) for node in strategies for producer in node.inputs]
    pairs = sum(strategies[producer] * strategies[node] for producer, node in uses)
    _check(pairs, _MAX_PAIRS, "pairs of strategies", mesh)
    # Tensors that are alike share one table, which has a cost from each of their specs to each other.
    tensors = {
        (producer.shape or (), producer.dtype, producer.gets_grad_from(node))
        for producer, node in uses
        if strategies[producer] * strategies[node] > 1
    }
    reshards = sum(_count_specs(len(shape), mesh.ndim) ** 2 for shape, _, _ in tensors)
    _check(reshards, _MAX_RESHARDS, "possible reshards", mesh)


def _count_specs(ndim: int, axes: int) -> int:
    """Some of the axes, in any order, are dealt to the dimensions."""
    return 1 + sum(math.perm(axes, k) * math.comb(k + ndim - 1, k) for k in range(1, axes + 1))


def _check(count: int, most: int, what: str, mesh: Mesh) -> None:
    if count > most:
        raise ValueError(
            f"on a mesh of {mesh.ndim} axes this model has {count:,} {what}, and the solver weighs up to "
            f"{most:,}. Merge axes whose links are alike, or solve fewer layers."
        )
