"""The ways to run one node. They come from its rule: each mesh axis splits one label, or none."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..comm import Mesh
from ..sharding.cost import collective_time
from ..sharding.layout import Layout
from ..sharding.spec import ShardingSpec
from .conversions import conversion
from .graph import Node
from .machinery.limits import check_choices, check_tables
from .rules import Labels, Rule

Choice = tuple[Hashable | None, ...]  # for each mesh axis, the label that it splits
_VIEWS = ("shape", "reshape", "expand")


@dataclass
class ShardingStrategy:
    """One way to run one node. Costs are modelled seconds, forward and backward; memory is bytes per rank."""

    name: str  # "S0S1 = S0R x RS1"
    output_sharding_spec: ShardingSpec
    input_shardings: tuple[ShardingSpec, ...] | None = None
    compute_cost: float = 0.0
    communication_cost: float = 0.0
    memory_cost: int = 0
    # [i][j]: the cost of converting input i, as its producer's strategy j leaves it, to what we need
    resharding_costs: list[list[float]] | None = field(default=None, repr=False)
    sum_axes: tuple[int, ...] = ()  # the output is all-reduced over these
    grad_axes: tuple[tuple[int, ...], ...] = ()  # and each input's gradient over these


@dataclass(eq=False)
class StrategiesVector:
    """One node's candidates. It can be indexed and iterated like a list of them."""

    node: Node
    in_nodes: list[Node] = field(default_factory=list)
    following_nodes: list[Node] = field(default_factory=list)
    strategies: list[ShardingStrategy] = field(default_factory=list, repr=False)

    def check_merge(self) -> bool:
        """Can the node simply follow its producer, so that the solver need not choose for it?

        Yes if it has one input, and works element by element or only rearranges. Softmax does not:
        it needs a dimension whole.
        """
        rule = self.node.rule
        return rule is not None and rule.kind in ("elementwise", *_VIEWS) and len(set(self.in_nodes)) == 1

    def __len__(self) -> int:
        return len(self.strategies)

    def __getitem__(self, index: int) -> ShardingStrategy:
        return self.strategies[index]

    def __iter__(self) -> Iterator[ShardingStrategy]:
        return iter(self.strategies)


def choices(rule: Rule, shapes: Sequence[Sequence[int]], mesh: Mesh) -> Iterator[Choice]:
    """Every way to give each mesh axis a label, or none, that leaves no rank without work."""
    tensors = zip((*rule.inputs, rule.output), shapes)
    lengths = {label: n for labels, shape in tensors for label, n in zip(labels, shape)}
    labels = [label for label in lengths if label is not None]
    for choice in itertools.product(*([None, *labels] if n > 1 else [None] for n in mesh.shape)):
        chosen = set(choice) - {None}
        if all(_fits(lengths[label], rule.units.get(label), mesh, choice, label) for label in chosen):
            yield choice


def _fits(length: int, unit: int | None, mesh: Mesh, choice: Choice, label: Hashable) -> bool:
    ranks = [n for n, chosen in zip(mesh.shape, choice) if chosen == label]
    if unit is not None:
        return unit % math.prod(ranks) == 0
    for n in ranks:  # the last block is the smallest
        length -= (n - 1) * -(-length // n)
    return length > 0


def spec_for(labels: Labels, choice: Choice) -> ShardingSpec:
    used = [(axis, label) for axis, label in enumerate(choice) if label is not None]
    return ShardingSpec(tuple(tuple(axis for axis, label in used if label == own) for own in labels))


def strategy_for(node: Node, rule: Rule, choice: Choice, mesh: Mesh, flops: float) -> ShardingStrategy:
    """Everything follows from the choice of labels: the specs, the sums that are owed, and their cost."""
    used = [axis for axis, label in enumerate(choice) if label is not None]
    output, inputs = spec_for(rule.output, choice), tuple(spec_for(labels, choice) for labels in rule.inputs)
    # Forward: a label that the output lacks was summed over, and each rank has only its own terms.
    sum_axes = tuple(axis for axis in used if choice[axis] not in rule.output)
    # Backward: an input that lacks a label was used by every rank of that axis, for a share of the work.
    grad_axes = [tuple(axis for axis in used if choice[axis] not in labels) for labels in rule.inputs]
    if rule.bias:  # it is added after the sum
        grad_axes[-1] = tuple(axis for axis in grad_axes[-1] if axis not in sum_axes)

    sums = [(node, output, sum_axes)]
    sums += [entry for entry in zip(node.inputs, inputs, grad_axes) if entry[0].returns_grad(node)]
    talk = sum(
        collective_time("all_reduce", block_bytes(of, spec, mesh), mesh[axes]) for of, spec, axes in sums
    )
    work = rule.flops / math.prod(mesh.shape[axis] for axis in used) * (3 if node.needs_grad else 1) / flops
    memory = 0 if rule.kind in _VIEWS else block_bytes(node, output, mesh)
    name = _name(node, rule, output, inputs)
    return ShardingStrategy(name, output, inputs, work, talk, memory, None, sum_axes, tuple(grad_axes))


def _name(node: Node, rule: Rule, output: ShardingSpec, inputs: tuple[ShardingSpec, ...]) -> str:
    if node.op == "linear" and rule.kind == "matmul":  # as in the maths, y = x W: torch stores W transposed
        inputs = inputs[0], ShardingSpec(inputs[1].dims[::-1])
    operands = (" x " if rule.kind == "matmul" else ", ").join(str(spec) or "R" for spec in inputs)
    return " = ".join(filter(None, [str(output) or "R", operands]))


def build_vectors(
    nodes: Sequence[Node], mesh: Mesh, flops: float, copies: int
) -> dict[Node, StrategiesVector]:
    """`copies` counts the tensors that each trained parameter stands for: itself, its gradient, and so on."""
    vectors = {node: StrategiesVector(node, list(node.inputs)) for node in nodes}
    for node in nodes:
        for producer in node.inputs:
            vectors[producer].following_nodes.append(node)
    rules = {node: _rule_of(node) for node in nodes}
    check_choices(rules.values(), mesh)
    options = {node: list(choices(rules[node], _shapes_of(node), mesh)) for node in nodes}
    check_tables({node: len(own) for node, own in options.items()}, mesh)

    @functools.cache
    def conversions(producer: Node, needed: ShardingSpec, user: Node) -> list[float]:
        return [conversion(producer, s.output_sharding_spec, needed, user, mesh) for s in vectors[producer]]

    for node, vector in vectors.items():
        for choice in options[node]:
            strategy = strategy_for(node, rules[node], choice, mesh, flops)
            strategy.memory_cost *= copies if node.op == "parameter" and node.needs_grad else 1
            strategy.resharding_costs = [
                list(conversions(producer, needed, node))
                for producer, needed in zip(node.inputs, strategy.input_shardings or ())
            ]
            vector.strategies.append(strategy)
    return vectors


def _shapes_of(node: Node) -> list[tuple[int, ...]]:
    return [tensor.shape or () for tensor in (*node.inputs, node)]


def _rule_of(node: Node) -> Rule:
    """A parameter can be split along any dimension. Any other node without a rule runs whole."""
    shapes = _shapes_of(node)
    if node.op == "parameter":
        units: dict[Hashable, int] = {dim: math.gcd(*parts) for dim, parts in node.parts.items()}
        return Rule((), tuple(range(len(shapes[-1]))), "parameter", units=units)
    whole = [(None,) * len(shape) for shape in shapes]
    work = math.prod(shapes[-1]) if node.inputs else 0
    return node.rule or Rule(tuple(whole[:-1]), whole[-1], "whole", work)


def block_bytes(node: Node, spec: ShardingSpec, mesh: Mesh) -> int:
    return 0 if node.shape is None else _largest_block(mesh, spec, node.shape) * node.dtype.itemsize


@functools.lru_cache(maxsize=4096)
def _largest_block(mesh: Mesh, spec: ShardingSpec, shape: tuple[int, ...]) -> int:
    return Layout(mesh, spec, shape)._largest_block()
