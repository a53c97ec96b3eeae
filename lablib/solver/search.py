"""`solve`: a strategy for every node of a module's graph."""

import functools
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.reshard import ReshardPlan, plan_reshard
from ..transport.torch_internals import tree_map_only
from .graph import Node, export, read_graph
from .machinery.limits import check_module
from .program import BYTES, GAP, SECONDS, Program, Table
from .strategies import ShardingStrategy, StrategiesVector, block_bytes, build_vectors

Module = TypeVar("Module", bound=nn.Module)
_COPIES = {None: 1, "sgd": 2, "adam": 4}  # the weight; its gradient; two moments


@dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """A plain value, which can be sent to ranks. Every figure in it is modelled."""

    mesh: Mesh
    vectors: dict[str, StrategiesVector]  # by node name, in graph order
    strategies: dict[str, ShardingStrategy]  # the chosen ones
    cost: float  # seconds, forward and backward, from whole inputs to whole outputs
    memory: int  # bytes per rank
    gap: float  # the optimum is proven to be within this fraction of `cost`
    _examples: tuple[Any, ...]  # as meta tensors

    @property
    def replicated(self) -> list[str]:
        """The operations that have no rule, and so run whole on every rank."""
        nodes = (vector.node for vector in self.vectors.values())
        return [n.name for n in nodes if n.rule is None and n.inputs and n.op not in ("output", "getitem")]

    def layout(self, name: str) -> Layout:
        """How a node's output, or a parameter, is laid out."""
        node, spec = self.vectors[name].node, self.strategies[name].output_sharding_spec
        return Layout(self.mesh, spec, node.shape or (), dtype=node.dtype, parts=node.parts)

    def reshards(self, name: str) -> dict[int, ReshardPlan]:
        """The conversions that a node's inputs need, by position."""
        node, plans = self.vectors[name].node, {}
        for i, (made, needed) in enumerate(zip(node.inputs, self.strategies[name].input_shardings or ())):
            if self.strategies[made.name].output_sharding_spec != needed:
                plans[i] = plan_reshard(
                    self.layout(made.name), needed, forward_only=not made.returns_grad(node)
                )
        return plans

    def apply(self, module: Module) -> Module:
        """On every rank: a copy of `module` that holds only this rank's shards. It takes and returns whole tensors."""
        from .execute import apply

        return apply(self, module)

    def __repr__(self) -> str:
        lines = [f"{self.cost * 1e3:.3g} ms a step and {self.memory / 1e6:,.1f} MB a rank, modelled"]
        if self.gap > GAP:
            lines[0] += f"; within {self.gap:.2%} of the best"
        for name, vector in self.vectors.items():
            node, plans = vector.node, self.reshards(name)
            if node.inputs and (plans or not vector.check_merge() and node.op not in ("output", "getitem")):
                moves = ", ".join(f"{plan.source.spec} -> {plan.target.spec}" for plan in plans.values())
                notes = [f"first {moves}"] if moves else []
                notes += ["no rule: runs replicated"] if name in self.replicated else []
                strategy = self.strategies[name].name
                lines.append(f"  {node.label:<28} {strategy:<30} {'; '.join(notes)}".rstrip())
        return "\n".join(lines)


def solve(
    module: nn.Module,
    example_inputs: tuple[Any, ...],
    mesh: Mesh,
    *,
    memory_budget: float | None = None,
    flops: float = 1e13,
    optimizer: str | None = None,
    fold: bool = True,
    time_limit: float = 4,
) -> Solution:
    """The fastest way to run `module` on `mesh`. It needs no ranks, and module and inputs may be on the meta device.

    memory_budget: bytes per rank for parameters and activations.
    flops: what one rank computes in a second.
    optimizer: "sgd" also counts the gradients in memory, and "adam" its two moments as well.
    fold: let nodes follow their producers where `check_merge` allows. False searches everything, more slowly.
    time_limit: seconds to search under a budget. Then the best plan so far is returned, with its `gap`.
    """
    problem = Problem(module, example_inputs, mesh, flops=flops, optimizer=optimizer, fold=fold)
    return problem.solve(memory_budget, time_limit)


class Problem:
    """All the costs of one module on one mesh. It can be solved for many budgets."""

    def __init__(
        self,
        module: nn.Module,
        inputs: tuple[Any, ...],
        mesh: Mesh,
        *,
        flops: float = 1e13,
        optimizer: str | None = None,
        fold: bool = True,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"solve takes a whole Mesh, such as Mesh((2, 4)); got {mesh!r}")
        if optimizer not in _COPIES or not flops > 0:
            raise ValueError(
                f"optimizer is one of {list(_COPIES)} and flops is positive; got {optimizer!r} and {flops}"
            )
        if isinstance(module, nn.Module):  # `export` refuses anything else
            check_module(module)
        nodes = list(dict.fromkeys(read_graph(export(module, inputs), module, inputs).values()))
        self.mesh, self.vectors = mesh, build_vectors(nodes, mesh, flops, _COPIES[optimizer])
        self._examples = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), inputs)
        self.follows = self._decisions(fold)
        self.program = self._program()

    def _edge(self, node: Node, position: int) -> Table:
        """[producer's strategy, ours, 2]: the time to convert one input, and the memory for the converted copy."""
        producer, vector = node.inputs[position], self.vectors[node]
        needed = [(s.input_shardings or ())[position] for s in vector]
        seconds = np.array([(s.resharding_costs or [])[position] for s in vector]).T
        differ = np.array(
            [[made.output_sharding_spec != spec for spec in needed] for made in self.vectors[producer]]
        )
        return np.stack([seconds, differ * [block_bytes(producer, spec, self.mesh) for spec in needed]], -1)

    def _decisions(self, fold: bool) -> dict[Node, tuple[Node, np.ndarray]]:
        """For each node: the node that decides for it, and its own strategy under each of that one's."""
        follows: dict[Node, tuple[Node, np.ndarray]] = {}
        for node, vector in self.vectors.items():
            if node.pinned or (fold and vector.check_merge()):  # take the strategy that is cheapest to reach
                leader, theirs = follows[node.inputs[0]]
                edge = self._edge(node, 0)
                follows[node] = leader, np.lexsort((edge[..., BYTES], edge[..., SECONDS]))[theirs, 0]
            else:
                follows[node] = node, np.arange(len(vector))
        for node, vector in self.vectors.items():  # a weight with one user is stored as that user needs it
            if node.op == "parameter" and len(vector.following_nodes) == 1:
                (user,) = vector.following_nodes
                if follows[user][0] is user:
                    edge = self._edge(user, user.inputs.index(node))
                    follows[node] = user, (edge[..., BYTES] + edge[..., SECONDS]).argmin(0)
        return follows

    def _program(self) -> Program:
        leaders = [node for node, (leader, _) in self.follows.items() if leader is node]
        number = {node: i for i, node in enumerate(leaders)}
        options = [np.zeros((len(self.vectors[leader]), 2)) for leader in number]
        pairs: dict[tuple[int, int], Table] = {}
        for node, vector in self.vectors.items():
            leader, ours = self.follows[node]
            v = number[leader]
            costs = np.array([(s.compute_cost + s.communication_cost, s.memory_cost) for s in vector])
            options[v] += costs[ours]
            for position, producer in enumerate(node.inputs):
                their_leader, theirs = self.follows[producer]
                u, edge = number[their_leader], self._edge(node, position)
                if u == v or len(theirs) == 1:
                    options[v] += edge[theirs, ours]
                elif len(ours) == 1:
                    options[u] += edge[theirs, ours]
                else:
                    pairs[u, v] = pairs.get((u, v), 0) + edge[np.ix_(theirs, ours)]
        self._number = number
        return Program(options, pairs)

    def solve(self, budget: float | None = None, time_limit: float = 4) -> Solution:
        if budget is not None and not 0 < budget <= math.inf:
            raise ValueError(f"memory_budget is a positive number of bytes, or None; got {budget}")
        picks, gap = self._search(budget, time_limit)
        seconds, nbytes = self.program.total(picks)
        chosen = {
            n.name: self.vectors[n][own[picks[self._number[leader]]]]
            for n, (leader, own) in self.follows.items()
        }
        vectors = {node.name: vector for node, vector in self.vectors.items()}
        return Solution(self.mesh, vectors, chosen, float(seconds), int(nbytes), gap, self._examples)

    @functools.cached_property
    def _smallest(self) -> list[int]:
        found = self.program.minimise(BYTES, None, math.inf)
        assert found  # running everything whole is always a plan
        return found[0]

    def least_memory(self) -> int:
        return int(self.program.total(self._smallest)[BYTES])

    def _search(self, budget: float | None, time_limit: float) -> tuple[list[int], float]:
        if budget is None or budget == math.inf:
            return self.program.minimise(SECONDS, None, math.inf) or (self._smallest, 1.0)
        if budget < self.least_memory():
            raise ValueError(
                f"no plan fits in {budget:,.0f} bytes a rank. The least that would do is "
                f"memory_budget={self.least_memory():_}; or use more ranks, or a smaller batch."
            )
        return self.program.minimise(SECONDS, budget, time_limit) or (self._smallest, 1.0)
