"""What torch.export leaves to whoever runs its graph: finding the inputs, and handing back the outputs."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from ...transport import world
from ...transport.torch_internals import tree_leaves, tree_map_only, tree_unflatten
from ..graph import Node
from .export import Inputs, arguments_of, distinct, export, read_graph

Values = dict[str, Any]  # what each node of the graph has computed, by name: mostly tensors


class TracedModule:
    """A module's graph on this rank's device. It holds no weights, so copies of the module can share it."""

    def __init__(self, module: nn.Module, examples: Inputs, solved: list[Node]) -> None:
        """Tracing again ties the graph to the device, and shows that this is the module that was `solved`."""
        device = _device_of(module)
        zeros = tree_map_only(Tensor, lambda tensor: torch.zeros_like(tensor, device=device), examples)
        program = export(module, zeros)
        self.nodes = read_graph(program, module, zeros)
        if _outline(distinct(self.nodes)) != _outline(solved):
            raise ValueError(
                "this solution is for a module with another graph or other shapes; call solve on this one"
            )
        for node, original in zip(distinct(self.nodes), solved):
            node.name = (
                original.name
            )  # torch numbers the calls, and counts those that only rearrange memory too

        # The program itself is not kept, because it would keep the whole weights alive.
        self._signature = program.graph_signature
        self._output_structure = program.call_spec.out_spec
        self._graph_module = program.graph_module
        self._constants = program.constants
        self._input_shapes = _shapes(tree_leaves(examples))
        self._training = module.training
        self._depends_on_mode = any(
            node.op == "batch_norm" or _dropout_rate(source) for source, node in self.nodes.items()
        )
        self._last_user = {}
        for source in self.nodes:
            for used in source.all_input_nodes:
                self._last_user[used] = source

        *others, self.output = self.nodes  # a graph ends with its output
        self.operations = [source for source in others if source.op not in ("placeholder", "get_attr")]
        self._attributes = [source for source in others if source.op == "get_attr"]

    def starting_values(self, module: nn.Module, inputs: Inputs) -> Values:
        """The values that no operation computes: the inputs, and the module's weights, buffers and constants."""
        given = tree_leaves(inputs)
        if _shapes(given) != self._input_shapes:
            raise ValueError(
                f"this plan was solved for inputs of shapes {self._input_shapes}, not {_shapes(given)}; "
                "solve again for these"
            )
        if self._depends_on_mode and module.training != self._training:
            raise RuntimeError(
                "dropout and batch norm are fixed when a plan is applied: call train() or eval() first"
            )
        state: Values = dict(self._constants)
        state.update(module.named_parameters(remove_duplicate=False))
        state.update(module.named_buffers(remove_duplicate=False))
        # New values go back into these buffers at the end, which must not spoil what backward has saved.
        for name in self._signature.buffers_to_mutate.values():
            state[name] = state[name].clone()

        values = {}
        remaining_inputs = iter(given)
        for spec in self._signature.input_specs:
            values[spec.arg.name] = next(remaining_inputs) if spec.target is None else state[spec.target]
        for source in self._attributes:
            values[source.name] = getattr(self._graph_module, str(source.target))
        return values

    def call_as_it_is(self, source: fx.Node, values: Values) -> Any:
        args, kwargs = fx.map_arg((source.args, source.kwargs), lambda producer: values[producer.name])
        assert callable(source.target)
        return source.target(*args, **kwargs)

    def free_inputs(self, source: fx.Node, values: Values) -> None:
        """Forget the values that `source` was the last to need."""
        for used in source.all_input_nodes:
            if self._last_user[used] is source:
                del values[used.name]

    def hand_back(self, module: nn.Module, outputs: list[Any]) -> Any:
        """The graph's outputs in the form that the module gives them. Some are the new values of its buffers."""
        results = []
        for spec, value in zip(self._signature.output_specs, outputs):
            if spec.kind.name == "USER_OUTPUT":
                results.append(value)
            else:
                module.get_buffer(str(spec.target)).copy_(value.detach())
        return tree_unflatten(results, self._output_structure)


def is_random(source: fx.Node) -> bool:
    """Does the operation draw random numbers? Dropout and attention do not, at a rate of 0."""
    if torch.Tag.nondeterministic_seeded not in getattr(source.target, "tags", ()):
        return False
    has_a_rate = "dropout" in source.name or "attention" in source.name
    return not has_a_rate or bool(_dropout_rate(source))


def _dropout_rate(source: fx.Node) -> float:
    arguments = arguments_of(source)
    if arguments.get("dropout_p"):  # attention's name for it
        return arguments["dropout_p"]
    if "dropout" in source.name and arguments.get("p"):
        return arguments["p"]
    return 0.0


def _device_of(module: nn.Module) -> torch.device:
    device = next(module.parameters(), torch.empty(0, device=world.device())).device
    if device.type == "meta":
        raise ValueError(
            "solve can work from the meta device, but apply needs the module with its real weights"
        )
    return device


def _outline(nodes: list[Node]) -> list[object]:
    """What each node does, to which others, and the shape that comes of it."""
    position = {node: i for i, node in enumerate(nodes)}
    outline: list[object] = []
    for node in nodes:
        what = node.name if node.op == "parameter" else node.op
        outline.append((what, [position[producer] for producer in node.inputs], node.shape))
    return outline


def _shapes(leaves: list[object]) -> list[object]:
    """An input that is no tensor is part of the graph, so its value must stay the same."""
    return [tuple(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
