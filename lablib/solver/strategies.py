"""The ways to run one node. They come from its rule: each mesh axis splits one label, or none."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..comm import Mesh
from ..sharding.cost import collective_time
from ..sharding.layout import Layout, largest_block, longest_chunk
from ..sharding.spec import Axes, ShardingSpec
from .graph import Node
from .machinery.limits import check_choices, check_tables
from .resharding_costs import resharding_cost
from .rules import Label, Labels, Rule, Shape

Choice = tuple[Label | None, ...]  # for each mesh axis, the label that it splits
_VIEWS = ("shape", "reshape", "expand")  # the kinds of rule whose output takes no memory of its own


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
        takes_any_split = rule is not None and rule.kind in ("elementwise", *_VIEWS)
        return takes_any_split and len(set(self.in_nodes)) == 1

    def __len__(self) -> int:
        return len(self.strategies)

    def __getitem__(self, index: int) -> ShardingStrategy:
        return self.strategies[index]

    def __iter__(self) -> Iterator[ShardingStrategy]:
        return iter(self.strategies)


def strategy_for(node: Node, rule: Rule, choice: Choice, mesh: Mesh, flops: float) -> ShardingStrategy:
    """Everything follows from `choice`, the label that each mesh axis splits: the specs, the sums, and the cost."""
    output_spec = spec_for(rule.output, choice)
    input_specs = tuple(spec_for(labels, choice) for labels in rule.inputs)
    used_axes = [axis for axis, label in enumerate(choice) if label is not None]

    # Forward: a label that the output lacks was summed over, and each rank has only its own terms.
    sum_axes = tuple(axis for axis in used_axes if choice[axis] not in rule.output)
    # Backward: an input that lacks a label was used by every rank of that axis, for a share of the work.
    grad_axes = []
    for labels in rule.inputs:
        grad_axes.append(tuple(axis for axis in used_axes if choice[axis] not in labels))
    if rule.bias:  # it is added after the sum, when those ranks no longer hold shares
        grad_axes[-1] = tuple(axis for axis in grad_axes[-1] if axis not in sum_axes)

    communication = _all_reduce_time(node, output_spec, sum_axes, mesh)
    for producer, spec, axes in zip(node.inputs, input_specs, grad_axes):
        if producer.gets_grad_from(node):
            communication += _all_reduce_time(producer, spec, axes, mesh)

    ranks = math.prod(mesh.shape[axis] for axis in used_axes)
    passes = 3 if node.needs_grad else 1  # the backward pass is twice the work of the forward pass
    return ShardingStrategy(
        name=_name(node, rule, output_spec, input_specs),
        output_sharding_spec=output_spec,
        input_shardings=input_specs,
        compute_cost=rule.flops / ranks * passes / flops,
        communication_cost=communication,
        memory_cost=0 if rule.kind in _VIEWS else block_bytes(node, output_spec, mesh),
        sum_axes=sum_axes,
        grad_axes=tuple(grad_axes),
    )


def spec_for(labels: Labels, choice: Choice) -> ShardingSpec:
    """Each dimension of a tensor is split by the axes that chose its label."""
    dims = []
    for label in labels:
        dims.append(() if label is None else _axes_that_split(label, choice))
    return ShardingSpec(tuple(dims))


def _axes_that_split(label: Label, choice: Choice) -> Axes:
    return tuple(axis for axis, chosen in enumerate(choice) if chosen == label)


def choices(rule: Rule, shapes: Sequence[Shape], mesh: Mesh) -> Iterator[Choice]:
    """Every way to give each mesh axis a label, or none, that leaves no rank without work."""
    lengths = {}
    for labels, shape in zip((*rule.inputs, rule.output), shapes):
        for label, length in zip(labels, shape):
            if label is not None:
                lengths[label] = length
    options = [[None, *lengths] if ranks > 1 else [None] for ranks in mesh.shape]
    for choice in itertools.product(*options):
        chosen = set(choice) - {None}
        if all(_can_split(label, lengths[label], rule, choice, mesh) for label in chosen):
            yield choice


def _can_split(label: Label, length: int, rule: Rule, choice: Choice, mesh: Mesh) -> bool:
    axes = _axes_that_split(label, choice)
    if label in rule.units:
        ranks = math.prod(mesh.shape[axis] for axis in axes)
        return rule.units[label] % ranks == 0
    last_block = length  # it is the smallest, because it gets what the others leave
    for axis in axes:
        other_ranks = mesh.shape[axis] - 1
        last_block -= other_ranks * longest_chunk(last_block, [axis], mesh)
    return last_block > 0


def build_vectors(
    nodes: Sequence[Node], mesh: Mesh, flops: float, copies: int
) -> dict[Node, StrategiesVector]:
    """Every strategy of every node, with its costs.

    `copies` counts the tensors that each trained parameter stands for: itself, its gradient, and so on.
    """
    rules = {node: _rule_of(node) for node in nodes}
    check_choices(rules.values(), mesh)
    choices_of = {node: list(choices(rules[node], _shapes_of(node), mesh)) for node in nodes}
    check_tables({node: len(choices_of[node]) for node in nodes}, mesh)

    vectors = {node: StrategiesVector(node, in_nodes=list(node.inputs)) for node in nodes}
    for node, vector in vectors.items():  # a node comes after its producers
        for producer in node.inputs:
            vectors[producer].following_nodes.append(node)
        for choice in choices_of[node]:
            strategy = strategy_for(node, rules[node], choice, mesh, flops)
            if node.op == "parameter" and node.needs_grad:
                strategy.memory_cost *= copies
            vector.strategies.append(strategy)
        _add_resharding_costs(vector, vectors, mesh)
    return vectors


def _add_resharding_costs(
    vector: StrategiesVector, vectors: dict[Node, StrategiesVector], mesh: Mesh
) -> None:
    @functools.cache  # many strategies need an input in the same spec
    def costs_to(needed: ShardingSpec, producer: Node) -> list[float]:
        produced = [strategy.output_sharding_spec for strategy in vectors[producer]]
        return [resharding_cost(producer, spec, vector.node, needed, mesh) for spec in produced]

    for strategy in vector:
        strategy.resharding_costs = []
        for producer, needed in zip(vector.in_nodes, strategy.input_shardings or ()):
            strategy.resharding_costs.append(costs_to(needed, producer).copy())


def _rule_of(node: Node) -> Rule:
    """A parameter can be split along any dimension. Any other node without a rule runs whole."""
    *input_shapes, shape = _shapes_of(node)
    if node.op == "parameter":
        units: dict[Label, int] = {dim: math.gcd(*parts) for dim, parts in node.parts.items()}
        return Rule((), tuple(range(len(shape))), "parameter", units=units)
    if node.rule is not None:
        return node.rule
    inputs = tuple((None,) * len(input_shape) for input_shape in input_shapes)
    output = (None,) * len(shape)
    return Rule(inputs, output, "whole", flops=math.prod(shape) if node.inputs else 0)


def _shapes_of(node: Node) -> list[Shape]:
    """Those of its inputs, and then its own."""
    return [tensor.shape or () for tensor in (*node.inputs, node)]


def _name(node: Node, rule: Rule, output: ShardingSpec, inputs: tuple[ShardingSpec, ...]) -> str:
    if node.op == "linear" and rule.kind == "matmul":  # as in the maths, y = x W: torch stores W transposed
        x, weight = inputs[:2]
        inputs = (x, ShardingSpec(weight.dims[::-1]))
    result = str(output) or "R"  # a scalar has an empty spec
    operands = [str(spec) or "R" for spec in inputs]
    if not operands:
        return result
    separator = " x " if rule.kind == "matmul" else ", "
    return f"{result} = {separator.join(operands)}"


def _all_reduce_time(node: Node, spec: ShardingSpec, axes: Axes, mesh: Mesh) -> float:
    return collective_time("all_reduce", block_bytes(node, spec, mesh), mesh[axes])


def block_bytes(node: Node, spec: ShardingSpec, mesh: Mesh) -> int:
    """The size of the fullest rank's block of a node's output."""
    if node.shape is None:
        return 0
    return _block_elements(mesh, spec, node.shape) * node.dtype.itemsize


@functools.lru_cache(maxsize=4096)
def _block_elements(mesh: Mesh, spec: ShardingSpec, shape: Shape) -> int:
    return largest_block(Layout(mesh, spec, shape))
