"""A module as a list of nodes with shapes and rules. torch.export traces it on fake tensors, so nothing is computed."""

import math
import operator
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from ..transport.torch_internals import schema_of, tree_leaves
from .rules import Rule, Shape, rule_for


@dataclass(eq=False, repr=False)
class Node:
    """One operation, input or parameter of the traced graph. Unlike an fx node, it can be sent to ranks."""

    name: str
    op: str  # "linear", "gelu", ...; or "input", "parameter", "output"
    inputs: list["Node"]
    shape: Shape | None  # None if it is no tensor; of the first piece, if it is a list of them
    dtype: torch.dtype
    needs_grad: bool
    module: str = ""  # the path of the submodule that ran it, or the parameter's own
    rule: Rule | None = None  # None: it runs whole, on every rank
    pinned: bool = False  # it must take its input just as that is produced
    parts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # a dimension that is q, k and v, fused

    @property
    def label(self) -> str:
        """A name for people: "mlp.up" for a layer with weights, else the operation's own."""
        weighted = self.module and any(i.op == "parameter" for i in self.inputs)
        return self.module if weighted else self.name.replace("scaled_dot_product_", "")

    def returns_grad(self, user: "Node") -> bool:
        """Does a gradient come back to us from `user`?"""
        return self.needs_grad and (user.needs_grad or user.op == "output")

    def __repr__(self) -> str:
        return self.name


def export(module: nn.Module, example_inputs: tuple[Any, ...]) -> torch.export.ExportedProgram:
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
    if {spec.kind.name for spec in program.graph_signature.output_specs} - {"USER_OUTPUT", "BUFFER_MUTATION"}:
        raise ValueError("this module writes into its inputs or parameters; let it work on a clone")
    for node in list(program.graph.nodes):
        if "_assert_tensor_metadata" in str(node.target):  # true of the whole tensor, not of a block
            program.graph.erase_node(node)
    return program


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """In order, once for each use."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def arguments_of(node: fx.Node) -> dict[str, Any]:
    schema = schema_of(node.target)
    specs = schema.arguments if schema else []
    defaults = {spec.name: spec.default_value for spec in specs}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def read_graph(
    program: torch.export.ExportedProgram, module: nn.Module, inputs: tuple[Any, ...]
) -> dict[fx.Node, Node]:
    signature = program.graph_signature
    given = dict(zip(signature.user_inputs, tree_leaves(inputs)))
    nodes: dict[fx.Node, Node] = {}
    parameters: dict[int, Node] = {}
    for source in program.graph.nodes:
        node = nodes[source] = _read_node(source, [nodes[i] for i in tensor_inputs(source)])
        if path := signature.inputs_to_parameters.get(source.name):
            parameter = module.get_parameter(path)
            node.name = node.module = path
            node.op, node.needs_grad = "parameter", parameter.requires_grad
            nodes[source] = parameters.setdefault(id(parameter), node)  # tied weights are one node
        elif source.op == "placeholder":
            node.needs_grad = getattr(given.get(source.name), "requires_grad", False)
    uses = Counter(used for node in dict.fromkeys(nodes.values()) for used in node.inputs)
    for source, node in nodes.items():
        if node.inputs and node.inputs[0].op == "linear" and uses[node.inputs[0]] == 1:
            weights = node.inputs[0].inputs[1:]
            if node.inputs[0].rule and all(w.op == "parameter" and uses[w] == 1 for w in weights):
                _unfuse(source, node)
        if source.target is operator.getitem:  # one piece of a list, which is split as the list is
            pieces, node.pinned = node.inputs[0].rule, True
            node.rule = pieces and Rule((pieces.output,), pieces.output, "shape", units=pieces.units)
    return nodes


def _read_node(source: fx.Node, inputs: list[Node]) -> Node:
    value = None if source.op == "output" else source.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, torch.Tensor) and not all(isinstance(n, int) for n in first.shape):
        raise ValueError(
            f"the shape of {source.name} depends on a tensor's values; the solver needs fixed shapes"
        )
    shape, dtype = (
        (tuple(first.shape), first.dtype) if isinstance(first, torch.Tensor) else (None, torch.bool)
    )
    named = getattr(getattr(source.target, "overloadpacket", source.target), "__name__", source.op)
    op = {"placeholder": "input", "get_attr": "input"}.get(named, named)
    differentiable = (dtype.is_floating_point or first is not value) and op != "detach"
    path = [path for path, _ in source.meta.get("nn_module_stack", {}).values()][-1:]
    needs_grad = differentiable and any(i.needs_grad for i in inputs)
    node = Node(source.name, op, inputs, shape, dtype, needs_grad, *path)
    if shape is not None and all(i.shape is not None for i in inputs):
        node.rule = rule_for(source.target, arguments_of(source), [i.shape or () for i in inputs], shape)
        if first is not value and node.rule and node.rule.kind != "shape":
            node.rule = None
    return node


def _unfuse(source: fx.Node, node: Node) -> None:
    """One linear layer that makes q, k and v may be split by heads, if each of the three is split on its own."""
    linear, rule = node.inputs[0], node.rule
    if rule is None or linear.rule is None or not linear.shape or node.shape is None:
        return
    last, width = len(linear.shape) - 1, linear.shape[-1]
    if node.op in ("split", "split_with_sizes", "chunk") and rule.output[last] is None:
        parts, output = tuple(piece.shape[-1] for piece in source.meta["val"]), (*rule.output[:last], last)
        unit = math.gcd(*parts)
    elif (
        rule.kind == "reshape"
        and node.shape[: last + 1] == (*linear.shape[:last], 3)
        and len(node.shape) > last + 2
    ):
        parts, output = (width // 3,) * 3, (*rule.output[:last], None, last, *rule.output[last + 2 :])
        unit = node.shape[last + 1]
    else:
        return
    node.rule = replace(rule, inputs=((*rule.inputs[0][:last], last),), output=output, units={last: unit})
    linear.rule, node.pinned, linear.parts = replace(linear.rule, units={"n": unit}), True, {last: parts}
    for weight in linear.inputs[1:]:
        weight.parts = {0: parts}
