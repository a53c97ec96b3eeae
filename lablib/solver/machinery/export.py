"""Trace a module with torch.export, on fake tensors so that nothing is computed, and read the graph as our nodes."""

import operator
import warnings
from collections import Counter

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from ...transport.torch_internals import schema_of, tree_leaves, tree_map_only
from ..graph import Node
from ..rules import RULES, Arguments, Rule, Shape, elementwise
from .fused_qkv import split_by_heads
from .limits import check_module

Inputs = tuple[object, ...]


def trace_nodes(module: nn.Module, inputs: Inputs) -> list[Node]:
    """The nodes of `module(*inputs)`, each after its producers."""
    if isinstance(module, nn.Module):  # `export` refuses anything else
        check_module(module)
    return distinct(read_graph(export(module, inputs), module, inputs))


def distinct(nodes: dict[fx.Node, Node]) -> list[Node]:
    """Tied weights, or a tensor and its contiguous copy, are several of torch's nodes, but one of ours."""
    return list(dict.fromkeys(nodes.values()))


def only_rearranges_memory(source: fx.Node) -> bool:
    """Such a call is in the graph only if its input's strides need it, and those differ by device, as attention's do.

    So it gets no node of ours, and a plan that was solved on one device fits any other.
    """
    op = _operator_name(source)
    return op == "contiguous" or (
        op == "clone" and source.kwargs.get("memory_format") == torch.contiguous_format
    )


def on_meta_device(inputs: Inputs) -> Inputs:
    return tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), inputs)


def export(module: nn.Module, example_inputs: Inputs) -> ExportedProgram:
    if not isinstance(module, nn.Module) or not isinstance(example_inputs, tuple):
        raise TypeError("pass a module and a tuple of example inputs, as in solve(model, (x,), mesh)")
    try:
        program = torch.export.export(module, example_inputs, strict=False)
        schemas = [schema_of(node.target) for node in program.graph.nodes]
        if any(schema and schema.is_mutable for schema in schemas):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                program = program.run_decompositions({})  # a write in place would miss a resharded copy
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace this {type(module).__name__} on these inputs: {str(error).splitlines()[0]}\n"
            "Check that module(*example_inputs) runs, and that no branch depends on a tensor's values."
        ) from error
    for output in program.graph_signature.output_specs:
        if output.kind.name not in ("USER_OUTPUT", "BUFFER_MUTATION"):
            raise ValueError("this module writes into its inputs or parameters; let it work on a clone")
    for node in list(program.graph.nodes):
        if "_assert_tensor_metadata" in str(node.target):  # true of the whole tensor, not of a block
            program.graph.erase_node(node)
    return program


def read_graph(program: ExportedProgram, module: nn.Module, inputs: Inputs) -> dict[fx.Node, Node]:
    """Our node for each of torch's, in the order in which they run."""
    signature = program.graph_signature
    given = dict(zip(signature.user_inputs, tree_leaves(inputs)))
    nodes: dict[fx.Node, Node] = {}
    parameters: dict[int, Node] = {}
    for source in program.graph.nodes:
        if only_rearranges_memory(source):
            nodes[source] = nodes[source.all_input_nodes[0]]
            continue
        node = _read_node(source, [nodes[used] for used in _tensor_inputs(source)])
        path = signature.inputs_to_parameters.get(source.name)
        if path:
            parameter = module.get_parameter(path)
            node.name = path
            node.module = path
            node.op = "parameter"
            node.needs_grad = parameter.requires_grad
            node = parameters.setdefault(id(parameter), node)  # tied weights are one node
        elif source.op == "placeholder":
            node.needs_grad = getattr(given.get(source.name), "requires_grad", False)
        nodes[source] = node

    uses: Counter[Node] = Counter()
    for node in distinct(nodes):
        uses.update(node.inputs)
    for source, node in nodes.items():
        if not only_rearranges_memory(source):
            split_by_heads(source, node, uses)
        if source.target is operator.getitem:
            _split_as_its_list(node)
    return nodes


def arguments_of(source: fx.Node) -> Arguments:
    """All the arguments of a call by name, those left at their defaults too."""
    schema = schema_of(source.target)
    declared = schema.arguments if schema else []
    defaults = {argument.name: argument.default_value for argument in declared}
    positional = dict(zip(defaults, source.args))
    return defaults | positional | dict(source.kwargs)


def _tensor_inputs(source: fx.Node) -> list[fx.Node]:
    """In order, once for each use."""
    found: list[fx.Node] = []
    fx.map_arg((source.args, source.kwargs), found.append)
    return found


def _read_node(source: fx.Node, inputs: list[Node]) -> Node:
    value = None if source.op == "output" else source.meta.get("val")
    is_list = False
    if isinstance(value, list | tuple) and value:  # the first piece stands for all
        is_list = True
        value = value[0]
    shape = None
    dtype = torch.bool
    if isinstance(value, Tensor):
        if not all(isinstance(length, int) for length in value.shape):
            raise ValueError(
                f"the shape of {source.name} depends on a tensor's values; the solver needs fixed shapes"
            )
        shape = tuple(value.shape)
        dtype = value.dtype

    op = _operator_name(source)
    differentiable = (dtype.is_floating_point or is_list) and op != "detach"
    needs_grad = differentiable and any(producer.needs_grad for producer in inputs)
    rule = _find_rule(source, op, inputs, shape)
    if is_list and rule and rule.kind != "shape":  # the pieces of any other list need not be split alike
        rule = None
    return Node(source.name, op, inputs, shape, dtype, needs_grad, _module_path(source), rule)


def _operator_name(source: fx.Node) -> str:
    function = getattr(source.target, "overloadpacket", source.target)
    name = getattr(function, "__name__", source.op)
    if name == "_unsafe_view":  # what a reshape becomes instead of a view, if it had to copy first
        return "view"
    return "input" if name in ("placeholder", "get_attr") else name


def _module_path(source: fx.Node) -> str:
    """The innermost submodule that was running."""
    paths = [path for path, _ in source.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


def _find_rule(source: fx.Node, op: str, inputs: list[Node], shape: Shape | None) -> Rule | None:
    shapes = [producer.shape for producer in inputs if producer.shape is not None]
    all_are_tensors = len(shapes) == len(inputs)
    if shape is None or not shapes or not all_are_tensors or schema_of(source.target) is None:
        return None
    if op in RULES:
        return RULES[op](arguments_of(source), shapes, shape)
    if torch.Tag.pointwise in getattr(source.target, "tags", ()):
        return elementwise(arguments_of(source), shapes, shape)
    return None


def _split_as_its_list(piece: Node) -> None:
    """A list of tensors cannot be resharded, so a piece that is picked from one is split as the list is."""
    piece.pinned = True
    piece.rule = None
    rule = piece.inputs[0].rule
    if rule is not None:
        piece.rule = Rule((rule.output,), rule.output, "shape", units=rule.units)
