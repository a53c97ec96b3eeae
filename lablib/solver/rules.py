"""How each operation may be split, told as an einsum tells it: with a label for each dimension.

A matmul is `mk, kn -> mn`. A mesh axis may split any one label, in every tensor that has it. If the
output lacks that label, it is summed over, and the ranks must add up their results. A dimension
with no label (None) must stay whole. That is all that the solver knows about an operation.

Each function here gets a call's arguments by name, the shapes of its tensors, and the shape of its output.
It returns the rule, or None if it cannot split this call. Dimensions without a letter are labelled by number.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Label = Hashable
Labels = tuple[Label | None, ...]  # one for each dimension of a tensor
Shape = tuple[int, ...]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """The labels of an operation's inputs and of its output."""

    inputs: tuple[Labels, ...]
    output: Labels
    kind: str  # "matmul", "elementwise", "shape", "reshape", ... It decides how to run and to fold the node.
    flops: float = 0.0
    units: dict[Label, int] = field(default_factory=dict)  # labels that split only by a divisor of this
    bias: bool = False  # the last input is added after the sum


RuleFunction = Callable[[Arguments, list[Shape], Shape], Rule | None]
RULES: dict[str, RuleFunction] = {}  # by the name of torch's operator


def rule_for(*operators: str) -> Callable[[RuleFunction], RuleFunction]:
    """A decorator that enters a function in `RULES`."""

    def register(function: RuleFunction) -> RuleFunction:
        for operator in operators:
            RULES[operator] = function
        return function

    return register


@rule_for("linear")
def linear(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """y[..., n] is the sum over k of x[..., k] * weight[n, k], plus bias[n]."""
    x, weight = shapes[:2]
    has_bias = len(shapes) == 3
    if len(weight) != 2 or (has_bias and shapes[2] != out[-1:]):
        return None  # an unusual form, which runs whole
    batch = _numbered(len(out) - 1)  # every dimension but the last
    inputs = [(*batch, "k"), ("n", "k")]
    if has_bias:
        inputs.append(("n",))
    output = (*batch, "n")
    return Rule(tuple(inputs), output, "matmul", flops=2 * math.prod(out) * x[-1], bias=has_bias)


@rule_for("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum")
def softmax(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """Any dimension may be split, except the one that it works along."""
    labels = _numbered(len(out), whole=[arguments["dim"]])
    return Rule(inputs=(labels,), output=labels, kind="rowwise", flops=3 * math.prod(out))


@rule_for("matmul", "mm", "bmm")
def matmul(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """y[..., m, n] is the sum over k of a[..., m, k] * b[..., k, n]."""
    a, b = shapes
    rows = ("m",) if len(a) > 1 else ()  # a vector has neither rows nor columns
    columns = ("n",) if len(b) > 1 else ()
    batch_shape = out[: len(out) - len(rows) - len(columns)]
    a_labels = (*_broadcast(a[:-2], batch_shape), *rows, "k")
    b_labels = (*_broadcast(b[:-2], batch_shape), "k", *columns)
    output = (*_numbered(len(batch_shape)), *rows, *columns)
    return Rule((a_labels, b_labels), output, "matmul", flops=2 * math.prod(out) * a[-1])


@rule_for("einsum")
def einsum(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """The equation's own letters are the labels."""
    terms, arrow, result = arguments["equation"].replace(" ", "").partition("->")
    if not arrow:  # the output is implicit
        return None
    inputs = tuple(tuple(term) for term in terms.split(","))
    lengths: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes):
        if len(set(labels)) < len(labels):  # a diagonal, or an ellipsis
            return None
        for label, length in zip(labels, shape):
            if label in lengths and lengths[label] != length:  # a broadcast
                return None
            lengths[label] = length
    return Rule(inputs, tuple(result), "matmul", flops=2 * math.prod(lengths.values()))


@rule_for("scaled_dot_product_attention")
def attention(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """Sequences, heads and queries may be split. Each query needs all the keys and values."""
    q, k, v, *masks = shapes
    if not q[:-2] == k[:-2] == v[:-2]:
        return None
    batch = _numbered(len(q) - 2)  # sequences and heads
    queries = None if arguments["is_causal"] else len(q) - 2  # a causal mask counts the queries from 0
    q_labels = (*batch, queries, None)
    kv_labels = (*batch, None, None)
    inputs = [q_labels, kv_labels, kv_labels]
    scores = (*q[:-1], k[-2])
    for mask in masks:
        inputs.append(tuple(label if label in q_labels else None for label in _broadcast(mask, scores)))
    return Rule(tuple(inputs), q_labels, "attention", flops=2 * math.prod(scores) * (q[-1] + v[-1]))


@rule_for("embedding")
def embedding(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """A lookup is a matmul of one-hot rows with the table, so it sums over the vocabulary, k."""
    if arguments["scale_grad_by_freq"] or arguments["sparse"]:
        return None
    table = ("k", "n")
    ids = _numbered(len(out) - 1)
    return Rule((table, ids), (*ids, "n"), "embedding", flops=math.prod(out))


@rule_for("dropout", "to", "_to_copy", "type_as", "clone", "gelu", "silu", "masked_fill", "where", "rsub")
def elementwise(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """Any dimension may be split. This is also the rule of every operator that torch tags as pointwise."""
    if not all(_can_broadcast(shape, out) for shape in shapes):
        return None
    inputs = tuple(_broadcast(shape, out) for shape in shapes)
    return Rule(inputs, _numbered(len(out)), "elementwise", flops=math.prod(out))


@rule_for("layer_norm", "rms_norm")
def norm(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """The last dimensions, which are normalised, stay whole. So do the weight and the bias."""
    normalised = range(-len(arguments["normalized_shape"]), 0)
    labels = _numbered(len(out), whole=normalised)
    weights = [(None,) * len(shape) for shape in shapes[1:]]
    return Rule((labels, *weights), labels, "rowwise", flops=5 * math.prod(out))


@rule_for("mean", "sum", "amax", "var")
def reduction(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """The dimensions that are reduced stay whole."""
    if not arguments.get("dim"):  # all of them are
        return None
    labels = _numbered(len(shapes[0]), whole=arguments["dim"])
    output = labels if arguments["keepdim"] else _without_whole(labels)
    return Rule((labels,), output, "rowwise", flops=math.prod(shapes[0]))


@rule_for("transpose", "permute", "alias", "detach")
def transpose(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """The labels move with their dimensions, if those move at all."""
    ndim = len(out)
    order = list(range(ndim))
    if "dims" in arguments:
        order = [dim % ndim for dim in arguments["dims"]]
    if "dim0" in arguments and ndim > 0:
        order[arguments["dim0"]] = arguments["dim1"] % ndim
        order[arguments["dim1"]] = arguments["dim0"] % ndim
    return Rule((_numbered(ndim),), tuple(order), "shape")


@rule_for("t", "numpy_T")
def reverse(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """The dimensions come out in the opposite order."""
    labels = _numbered(len(out))
    return Rule((labels,), labels[::-1], "shape")


@rule_for("split", "split_with_sizes", "chunk", "slice", "narrow", "select", "unbind", "cat")
def along_one_dim(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """The dimension that is cut or joined stays whole."""
    ndim = len(shapes[0])
    starts_at_a_tensor = isinstance(arguments.get("start"), torch.fx.Node)
    if starts_at_a_tensor or any(len(shape) != ndim for shape in shapes):
        return None
    labels = _numbered(ndim, whole=[arguments["dim"]])
    output = labels if len(out) == ndim else _without_whole(labels)
    kind = "concat" if "tensors" in arguments else "shape"
    return Rule((labels,) * len(shapes), output, kind)


@rule_for("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule | None:
    """A split survives a reshape between two dimensions that have the same number of elements in front.

    [tokens, 512] -> [tokens, 8, 64] keeps a split of the 512 as a split of the 8 heads.
    """
    if "dtype" in arguments or 0 in out:
        return None
    shape = shapes[0]
    input_labels: list[Label | None] = [None] * len(shape)
    output_labels: list[Label | None] = [None] * len(out)
    units: dict[Label, int] = {}
    new_dims = _dims_by_elements_in_front(out)
    for in_front, old in _dims_by_elements_in_front(shape).items():
        if in_front in new_dims:
            new = new_dims[in_front]
            input_labels[old] = old
            output_labels[new] = old
            if shape[old] != out[new]:  # the ranks must divide both lengths
                units[old] = math.gcd(shape[old], out[new])
    return Rule((tuple(input_labels),), tuple(output_labels), "reshape", units=units)


@rule_for("expand")
def expand(arguments: Arguments, shapes: list[Shape], out: Shape) -> Rule:
    """Any dimension of the output may be split."""
    return Rule((_broadcast(shapes[0], out),), _numbered(len(out)), "expand")


def _numbered(ndim: int, whole: Sequence[int] = ()) -> Labels:
    """Each dimension is labelled with its own number, except those in `whole`, which may count from the end."""
    return tuple(None if dim in whole or dim - ndim in whole else dim for dim in range(ndim))


def _without_whole(labels: Labels) -> Labels:
    return tuple(label for label in labels if label is not None)


def _can_broadcast(shape: Shape, out: Shape) -> bool:
    if len(shape) > len(out):
        return False
    return all(length in (1, wanted) for length, wanted in zip(reversed(shape), reversed(out)))


def _broadcast(shape: Shape, out: Shape) -> Labels:
    """Dimensions line up from the right. One that is stretched from 1 is needed whole by every rank."""
    first = len(out) - len(shape)
    return tuple(dim if length == out[dim] else None for dim, length in enumerate(shape, start=first))


def _dims_by_elements_in_front(shape: Shape) -> dict[int, int]:
    return {math.prod(shape[:dim]): dim for dim, length in enumerate(shape) if length > 1}
