"""Run a solution on ranks: walk the graph, convert each input, do the operation on blocks, and settle the sums."""

import copy
import itertools
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from ..comm.mesh import all_ranks
from ..sharding import patterns
from ..sharding.agreement import agree
from ..sharding.lookup import embed_own_ids
from ..sharding.machinery.parameters import shard_parameter, table_of
from ..sharding.randomness import RandomStream, agreed_seed
from ..transport import world
from ..transport.torch_internals import tree_leaves, tree_map_only, tree_unflatten
from .graph import Node, arguments_of, export, read_graph

if TYPE_CHECKING:
    from .search import Solution


def apply(solution: "Solution", module: Any) -> Any:
    mesh = solution.mesh
    everyone = all_ranks(mesh)
    where = next(module.parameters(), torch.empty(0, device=world.device())).device
    if where.type == "meta":
        raise ValueError(
            "solve can work from the meta device, but apply needs the module with its real weights"
        )
    # Tracing again ties the graph to this rank's device, and shows that this is the module that was solved.
    examples = tree_map_only(Tensor, lambda t: torch.zeros_like(t, device=where), solution._examples)
    program = export(module, examples)
    nodes = read_graph(program, module, examples)
    solved = [(vector.node.name, vector.node.shape) for vector in solution.vectors.values()]
    if [(node.name, node.shape) for node in dict.fromkeys(nodes.values())] != solved:
        raise ValueError(
            "this solution is for a module with another graph or other shapes; call solve on this one"
        )

    agree([*module.named_parameters(), *module.named_buffers()], everyone)
    shards = {}
    for node in nodes.values():
        if node.op == "parameter":
            whole, layout = module.get_parameter(node.name), solution.layout(node.name)
            shards[id(whole)] = shard_parameter(whole, layout)
    sharded = copy.deepcopy(module, shards)  # the memo puts each shard in its parameter's place
    for part in sharded.modules():
        table_of(part).refresh()  # so that the layouts outlive a copy or a move
    sharded.forward = _Executor(solution, program, nodes, sharded)
    return sharded


class _Executor:
    def __init__(
        self, solution: "Solution", program: Any, nodes: dict[fx.Node, Node], module: nn.Module
    ) -> None:
        self.solution, self.nodes, self.module, self.training = solution, nodes, module, module.training
        self.signature, self.call_spec = program.graph_signature, program.call_spec
        self.root, self.constants = program.graph_module, program.constants
        self.plans = {node: solution.reshards(node.name) for node in nodes.values()}
        self.last_user = {used: source for source in nodes for used in source.all_input_nodes}
        self.modal = any(node.op == "batch_norm" or _dropout_rate(source) for source, node in nodes.items())

        mesh, random = solution.mesh, [node for source, node in nodes.items() if _is_random(source)]
        seed = agreed_seed(all_ranks(mesh)) if random else 0
        self.streams = {}
        for node in random:  # ranks that hold copies of the output must draw the same numbers
            split = solution.strategies[node.name].output_sharding_spec.axes
            shared = mesh[tuple(axis for axis in range(mesh.ndim) if axis not in split)]
            self.streams[node] = RandomStream(shared, seed=(seed, node.name))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Executor":
        other = copy.copy(self)  # the graph is shared; it holds fake tensors, which cannot be copied
        other.module = copy.deepcopy(self.module, memo)
        other.streams = {node: copy.deepcopy(stream) for node, stream in self.streams.items()}
        return other

    def __call__(self, *inputs: Any) -> Any:
        values = self._start(inputs)
        for source, node in self.nodes.items():
            if source.op == "get_attr":
                values[source.name] = getattr(self.root, str(source.target))
            elif source.op != "placeholder":
                args, kwargs = self._arguments(source, node, values)
                if source.op == "output":
                    return self._finish(args[0])
                with self.streams[node]() if node in self.streams else nullcontext():
                    values[source.name] = self._run(source, node, args, kwargs)
                for used in source.all_input_nodes:
                    if self.last_user[used] is source:
                        del values[used.name]
        raise AssertionError("a graph ends with its output")

    def _start(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        given, examples = (tree_leaves(tree) for tree in (inputs, self.solution._examples))
        now, then = (
            [tuple(x.shape) if isinstance(x, Tensor) else x for x in leaves] for leaves in (given, examples)
        )
        if now != then:
            raise ValueError(
                f"this plan was solved for inputs of shapes {then}, not {now}; solve again for these"
            )
        if self.modal and self.module.training != self.training:
            raise RuntimeError(
                "dropout and batch norm are fixed when a plan is applied: call train() or eval() first"
            )
        state = dict(self.module.named_parameters(remove_duplicate=False))
        state = self.constants | state | dict(self.module.named_buffers(remove_duplicate=False))
        # New values go back into these buffers at the end, which must not spoil what backward has saved.
        state |= {name: state[name].clone() for name in self.signature.buffers_to_mutate.values()}
        users = iter(given)
        return {
            s.arg.name: next(users) if s.target is None else state[s.target]
            for s in self.signature.input_specs
        }

    def _arguments(self, source: fx.Node, node: Node, values: dict[str, Any]) -> Any:
        strategy, plans, positions = self.solution.strategies[node.name], self.plans[node], itertools.count()

        def prepare(used: fx.Node) -> Any:
            value, i = values[used.name], next(positions)
            value = plans[i](value) if i in plans else value
            if axes := strategy.grad_axes[i]:
                value = patterns.identity_fwd_allreduce_bwd(value, self.solution.mesh[axes])
            return value

        return fx.map_arg((source.args, source.kwargs), prepare)

    def _run(self, source: Any, node: Node, args: Any, kwargs: Any) -> Any:
        if node.rule is None:
            return source.target(*args, **kwargs)
        strategy, bias = self.solution.strategies[node.name], None
        if node.rule.kind in ("reshape", "expand"):  # the graph has the whole shape, and we need our block's
            return getattr(args[0], node.rule.kind)(self.solution.layout(node.name).local_shape())
        if node.inputs[0].parts and node.pinned:  # q, k and v: this rank holds a block of each
            (parts,) = node.inputs[0].parts.values()
            return args[0].split([part * args[0].shape[-1] // sum(parts) for part in parts], -1)
        if node.rule.bias:
            args, bias = args[:2], args[2]
        if node.op == "embedding" and strategy.sum_axes:
            table = self.solution.layout(node.inputs[0].name).with_spec((strategy.input_shardings or ())[0])
            padding = arguments_of(source)["padding_idx"]
            result = embed_own_ids(args[1], args[0], table.ranges()[0][0], table.shape[0], padding)
        else:
            result = source.target(*args, **kwargs)
        result = patterns.allreduce_fwd_identity_bwd(result, self.solution.mesh[strategy.sum_axes])
        return result if bias is None else result + bias

    def _finish(self, outputs: list[Any]) -> Any:
        results = []
        for spec, value in zip(self.signature.output_specs, outputs):
            if spec.kind.name == "USER_OUTPUT":
                results.append(value)
            else:
                self.module.get_buffer(spec.target).copy_(value.detach())
        return tree_unflatten(results, self.call_spec.out_spec)


def _dropout_rate(source: fx.Node) -> float:
    arguments = arguments_of(source)
    return arguments.get("dropout_p") or ("dropout" in source.name and arguments.get("p")) or 0.0


def _is_random(source: fx.Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(source.target, "tags", ())
    has_rate = "dropout" in source.name or "attention" in source.name
    return seeded and (bool(_dropout_rate(source)) or not has_rate)
