"""A strategy for every node of a graph, and the layouts and reshards that follow from that."""

from dataclasses import dataclass

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.reshard import ReshardPlan, plan_reshard
from .strategies import ShardingStrategy, StrategiesVector


@dataclass(frozen=True, repr=False, eq=False)
class Assignment:
    """What the solver chooses, and what the executor runs."""

    mesh: Mesh
    vectors: dict[str, StrategiesVector]  # by node name, in graph order
    strategies: dict[str, ShardingStrategy]  # the chosen ones

    @property
    def replicated(self) -> list[str]:
        """The operations that have no rule, and so run whole on every rank."""
        names = []
        for vector in self.vectors.values():
            node = vector.node
            if node.is_operation and node.rule is None:
                names.append(node.name)
        return names

    def layout(self, name: str) -> Layout:
        """How a node's output, or a parameter, is laid out."""
        node = self.vectors[name].node
        spec = self.strategies[name].output_sharding_spec
        return Layout(self.mesh, spec, node.shape or (), dtype=node.dtype, parts=node.parts)

    def reshards(self, name: str) -> dict[int, ReshardPlan]:
        """The conversions that a node's inputs need, by position."""
        node = self.vectors[name].node
        needed_specs = self.strategies[name].input_shardings or ()
        plans = {}
        for position, (producer, needed) in enumerate(zip(node.inputs, needed_specs)):
            if self.strategies[producer.name].output_sharding_spec != needed:
                forward_only = not producer.gets_grad_from(node)
                plans[position] = plan_reshard(self.layout(producer.name), needed, forward_only=forward_only)
        return plans
