"""Run the chosen strategies on ranks: at each node, reshard the inputs, work on blocks, and finish any sum."""

import copy
import itertools
from contextlib import nullcontext
from typing import Any, TypeVar

from torch import Tensor, fx, nn

from ..comm.mesh import all_ranks
from ..sharding import patterns
from ..sharding.agreement import agree
from ..sharding.lookup import embed_own_ids
from ..sharding.machinery.parameters import shard_parameter, table_of
from ..sharding.randomness import RandomStream, agreed_seed
from .assignment import Assignment
from .graph import Node
from .machinery.export import arguments_of, only_rearranges_memory
from .machinery.traced import TracedModule, Values, is_random

Module = TypeVar("Module", bound=nn.Module)


def shard_module(module: Module, assignment: Assignment, examples: tuple[object, ...]) -> Module:
    """A copy of `module` with this rank's shards for weights, and an `Executor` for its forward method."""
    everyone = all_ranks(assignment.mesh)
    traced = TracedModule(module, examples, solved=[vector.node for vector in assignment.vectors.values()])
    agree([*module.named_parameters(), *module.named_buffers()], everyone)  # the first rank's weights win

    shards = {}
    for node in traced.nodes.values():
        if node.op == "parameter":
            whole = module.get_parameter(node.name)
            shards[id(whole)] = shard_parameter(whole, assignment.layout(node.name))
    sharded = copy.deepcopy(module, memo=shards)  # the memo puts each shard in its parameter's place
    for submodule in sharded.modules():
        table_of(submodule).refresh()  # so that the layouts outlive a copy or a move
    sharded.forward = Executor(sharded, traced, assignment)
    return sharded


class Executor:
    """Walks the traced graph. A `source` is torch's node, with the call to make; a `node` is the solver's."""

    def __init__(self, module: nn.Module, traced: TracedModule, assignment: Assignment) -> None:
        self.module = module
        self.traced = traced
        self.assignment = assignment
        self.reshards = {node: assignment.reshards(node.name) for node in traced.nodes.values()}
        self.streams = _random_streams(traced, assignment)

    def __call__(self, *inputs: object) -> Any:
        values = self.traced.starting_values(self.module, inputs)
        for source in self.traced.operations:
            node = self.traced.nodes[source]
            if only_rearranges_memory(source):  # such as `contiguous`, which needs no strategy
                values[source.name] = self.traced.call_as_it_is(source, values)
            else:
                args, kwargs = self._prepare_inputs(source, values)
                random_numbers = self.streams[node]() if node in self.streams else nullcontext()
                with random_numbers:
                    values[source.name] = self._run(source, args, kwargs)
            self.traced.free_inputs(source, values)
        args, _ = self._prepare_inputs(self.traced.output, values)  # the output's strategy wants them whole
        return self.traced.hand_back(self.module, args[0])

    def _prepare_inputs(self, source: fx.Node, values: Values) -> Any:
        """The call's args and kwargs, with each tensor in the spec that the node's strategy needs."""
        node = self.traced.nodes[source]
        strategy = self.assignment.strategies[node.name]
        reshards = self.reshards[node]
        positions = itertools.count()

        def prepare(producer: fx.Node) -> Any:
            position = next(positions)
            value = values[producer.name]
            if position in reshards:
                value = reshards[position](value)
            grad_axes = strategy.grad_axes[position]
            if grad_axes:  # each of these ranks will find only a share of the gradient
                value = patterns.identity_fwd_allreduce_bwd(value, self.assignment.mesh[grad_axes])
            return value

        return fx.map_arg((source.args, source.kwargs), prepare)

    def _run(self, source: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do one operation on this rank's blocks."""
        node = self.traced.nodes[source]
        operation = source.target
        assert callable(operation)
        if node.rule is None:  # its inputs are whole
            return operation(*args, **kwargs)

        # These three calls name sizes of the whole tensor, and we need those of our block.
        if node.rule.kind == "reshape":
            return args[0].reshape(self.assignment.layout(node.name).local_shape())
        if node.rule.kind == "expand":
            return args[0].expand(self.assignment.layout(node.name).local_shape())
        if node.pinned and node.inputs[0].parts:
            return _split_qkv(args[0], node.inputs[0])

        sum_axes = self.assignment.strategies[node.name].sum_axes
        bias = None
        if node.rule.bias:  # hold it back, or the sum would count it once for each rank
            bias = args[2]
            args = args[:2]
        if node.op == "embedding" and sum_axes:
            result = self._embed(source, rows=args[0], ids=args[1])
        else:
            result = operation(*args, **kwargs)
        result = patterns.allreduce_fwd_identity_bwd(result, self.assignment.mesh[sum_axes])
        return result if bias is None else result + bias

    def _embed(self, source: fx.Node, rows: Tensor, ids: Tensor) -> Tensor:
        """A lookup in a table whose vocabulary is split. An id in another rank's rows gives zeros."""
        node = self.traced.nodes[source]
        input_specs = self.assignment.strategies[node.name].input_shardings
        assert input_specs
        table = self.assignment.layout(node.inputs[0].name).with_spec(input_specs[0])
        own_ids = table.ranges()[0][0]  # of dimension 0, which has one part
        return embed_own_ids(ids, rows, own_ids, table.shape[0], arguments_of(source)["padding_idx"])

    def __deepcopy__(self, memo: dict[int, object]) -> "Executor":
        other = copy.copy(self)  # the graph is shared; it holds fake tensors, which cannot be copied
        other.module = copy.deepcopy(self.module, memo)
        other.streams = {node: copy.deepcopy(stream) for node, stream in self.streams.items()}
        return other


def _split_qkv(block: Tensor, linear: Node) -> tuple[Tensor, ...]:
    """This rank's block of a fused layer's output holds the same fraction of q, of k and of v."""
    (parts,) = linear.parts.values()
    local_parts = [part * block.shape[-1] // sum(parts) for part in parts]
    return block.split(local_parts, dim=-1)


def _random_streams(traced: TracedModule, assignment: Assignment) -> dict[Node, RandomStream]:
    """A stream for each random operation: ranks that hold copies of its output must draw the same numbers."""
    random_nodes = [node for source, node in traced.nodes.items() if is_random(source)]
    if not random_nodes:
        return {}
    mesh = assignment.mesh
    seed = agreed_seed(all_ranks(mesh))
    streams = {}
    for node in random_nodes:
        splitting = assignment.strategies[node.name].output_sharding_spec.axes
        copying = tuple(axis for axis in range(mesh.ndim) if axis not in splitting)
        streams[node] = RandomStream(mesh[copying], seed=(seed, node.name))
    return streams
