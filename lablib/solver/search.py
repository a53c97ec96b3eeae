"""`solve`: trace a module, price every strategy of every node, and let an integer program choose."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ..comm import Mesh
from .graph import Node
from .machinery.arguments import check_budget, check_options, tensors_per_weight
from .machinery.export import on_meta_device, trace_nodes
from .program import BYTES, SECONDS, Picks, Program, Table
from .solution import Solution
from .strategies import block_bytes, build_vectors


def solve(
    module: nn.Module,
    example_inputs: tuple[object, ...],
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


class Following(NamedTuple):
    """The program chooses only for some nodes, the leaders. Each node follows one of them, perhaps itself."""

    leader: Node
    strategies: NDArray[np.intp]  # for each strategy of the leader, the number of the node's own


class Problem:
    """All the costs of one module on one mesh. It can be solved for many budgets."""

    def __init__(
        self,
        module: nn.Module,
        inputs: tuple[object, ...],
        mesh: Mesh,
        *,
        flops: float = 1e13,
        optimizer: str | None = None,
        fold: bool = True,
    ) -> None:
        check_options(mesh, flops, optimizer)
        nodes = trace_nodes(module, inputs)
        self.mesh = mesh
        self.vectors = build_vectors(nodes, mesh, flops, copies=tensors_per_weight(optimizer))
        self.follows = self._choose_leaders(fold)
        leaders = [node for node in nodes if self.follows[node].leader is node]
        self.decision_of = {leader: number for number, leader in enumerate(leaders)}
        self.program = self._build_program()
        self._examples = on_meta_device(inputs)

    def solve(self, budget: float | None = None, time_limit: float = 4) -> Solution:
        """The fastest solution that needs at most `budget` bytes a rank."""
        if budget is None or budget == math.inf:
            found = self.program.minimise(SECONDS)
        else:
            check_budget(budget, self.least_memory)
            found = self.program.minimise(SECONDS, budget, time_limit)
        if found is None:  # time ran out, but the plan with the least memory is known to fit
            found = Picks(self._smallest.options, gap=1.0)

        chosen = {}
        for node, (leader, own_strategies) in self.follows.items():
            leaders_strategy = found.options[self.decision_of[leader]]
            chosen[node.name] = self.vectors[node][own_strategies[leaders_strategy]]
        vectors = {node.name: vector for node, vector in self.vectors.items()}
        seconds, nbytes = self.program.total(found)
        return Solution(self.mesh, vectors, chosen, float(seconds), int(nbytes), found.gap, self._examples)

    def least_memory(self) -> int:
        """The smallest budget that any plan fits in."""
        return int(self.program.total(self._smallest)[BYTES])

    @functools.cached_property
    def _smallest(self) -> Picks:
        found = self.program.minimise(BYTES)
        assert found is not None  # running everything whole is always a plan
        return found

    def _choose_leaders(self, fold: bool) -> dict[Node, Following]:
        """The fewer the leaders, the smaller the program."""
        follows: dict[Node, Following] = {}
        for node, vector in self.vectors.items():
            if node.pinned or (fold and vector.check_merge()):
                # After each strategy of its producer, take the one that is quickest to reach, then the smallest.
                edge = self._edge_costs(node, 0)
                cheapest = np.lexsort((edge[..., BYTES], edge[..., SECONDS]))[:, 0]
                producer = follows[node.inputs[0]]
                follows[node] = Following(producer.leader, cheapest[producer.strategies])
            else:
                follows[node] = Following(node, np.arange(len(vector)))

        # A weight with only one user is stored as that user needs it, so that the edge costs nothing.
        for node, vector in self.vectors.items():
            if node.op == "parameter" and len(vector.following_nodes) == 1:
                user = vector.following_nodes[0]
                if follows[user].leader is user:
                    edge = self._edge_costs(user, user.inputs.index(node))
                    cheapest = (edge[..., BYTES] + edge[..., SECONDS]).argmin(axis=0)
                    follows[node] = Following(user, cheapest)
        return follows

    def _build_program(self) -> Program:
        """One decision for each leader. It bears the costs of all the nodes that follow it."""
        option_costs = [np.zeros((len(self.vectors[leader]), 2)) for leader in self.decision_of]
        pair_costs: dict[tuple[int, int], Table] = {}
        for node in self.vectors:
            leader, ours = self.follows[node]
            v = self.decision_of[leader]
            option_costs[v] += self._node_costs(node)[ours]
            for position, producer in enumerate(node.inputs):
                producers_leader, theirs = self.follows[producer]
                u = self.decision_of[producers_leader]
                edge = self._edge_costs(node, position)
                if u == v or len(theirs) == 1:  # the edge's cost depends only on our decision,
                    option_costs[v] += edge[theirs, ours]
                elif len(ours) == 1:  # only on the producer's,
                    option_costs[u] += edge[theirs, ours]
                else:  # or on both
                    pair_costs[u, v] = pair_costs.get((u, v), 0) + edge[np.ix_(theirs, ours)]
        return Program(option_costs, pair_costs)

    def _node_costs(self, node: Node) -> Table:
        """[strategy, 2]: the time to run the node, and the memory for its output."""
        costs = []
        for strategy in self.vectors[node]:
            costs.append((strategy.compute_cost + strategy.communication_cost, strategy.memory_cost))
        return np.array(costs)

    def _edge_costs(self, node: Node, position: int) -> Table:
        """[producer's strategy, ours, 2]: the time to reshard one input, and the memory for the new copy."""
        producer = node.inputs[position]
        produced = [strategy.output_sharding_spec for strategy in self.vectors[producer]]
        costs = np.zeros((len(produced), len(self.vectors[node]), 2))
        for ours, strategy in enumerate(self.vectors[node]):
            assert strategy.input_shardings and strategy.resharding_costs  # the node has inputs
            needed = strategy.input_shardings[position]
            copy_bytes = block_bytes(producer, needed, self.mesh)
            costs[:, ours, SECONDS] = strategy.resharding_costs[position]
            costs[:, ours, BYTES] = [0 if spec == needed else copy_bytes for spec in produced]
        return costs
