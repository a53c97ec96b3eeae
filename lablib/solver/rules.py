"""How each operation may be split, told as an einsum tells it: with a label for each dimension.

A matmul is `mk, kn -> mn`. A mesh axis may split any one label, in every tensor that has it. If the
output lacks that label, it is summed over, and the ranks must add up their results. A dimension
with no label (None) must stay whole. That is all that the solver knows about an operation.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..transport.torch_internals import schema_of

Labels = tuple[Hashable | None, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    inputs: tuple[Labels, ...]
    output: Labels
    kind: str  # "matmul", "elementwise", "shape", "reshape", ... It decides how to run and to fold the node.
    flops: float = 0.0
    units: dict[Hashable, int] = field(default_factory=dict)  # labels that split only by a divisor of this
    bias: bool = False  # the last input is added after the sum


RULES: dict[str, Callable[..., Rule | None]] = {}


def rule_for(target: Any, arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    """`arguments` are the call's, by name; `shapes` are those of its tensors, in order."""
    if schema_of(target) is None or not shapes:
        return None
    name = target.overloadpacket.__name__
    make = RULES.get(name) or (elementwise if torch.Tag.pointwise in target.tags else None)
    return make(arguments, shapes, out) if make else None


def _rule(*names: str) -> Callable[[Any], Any]:
    return lambda function: RULES.update(dict.fromkeys(names, function)) or function


def _broadcast(shape: Sequence[int], out: Sequence[int]) -> Labels:
    """Dimensions line up from the right. One that is stretched from 1 is needed whole by every rank."""
    return tuple(d if n == out[d] else None for d, n in enumerate(shape, len(out) - len(shape)))


def _all_but(ndim: int, *whole: int) -> Labels:
    return tuple(None if d in whole or d - ndim in whole else d for d in range(ndim))


@_rule("matmul", "mm", "bmm")
def matmul(_: Any, shapes: list[Shape], out: Shape) -> Rule:
    a, b = shapes
    m, n = ("m",) * (len(a) > 1), ("n",) * (len(b) > 1)  # a vector has neither rows nor columns
    batch = out[: len(out) - len(m + n)]
    inputs = (*_broadcast(a[:-2], batch), *m, "k"), (*_broadcast(b[:-2], batch), "k", *n)
    return Rule(inputs, (*range(len(batch)), *m, *n), "matmul", 2 * math.prod(out) * a[-1])


@_rule("linear")
def linear(_: Any, shapes: list[Shape], out: Shape) -> Rule | None:
    if len(shapes[1]) != 2 or shapes[2:] not in ([], [out[-1:]]):
        return None
    batch = range(len(out) - 1)
    inputs = ((*batch, "k"), ("n", "k"), ("n",))[: len(shapes)]
    return Rule(inputs, (*batch, "n"), "matmul", 2 * math.prod(out) * shapes[0][-1], bias=len(shapes) == 3)


@_rule("einsum")
def einsum(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    terms, arrow, result = arguments["equation"].replace(" ", "").partition("->")
    inputs = tuple(tuple(term) for term in terms.split(","))
    sizes = {pair for term, shape in zip(inputs, shapes) for pair in zip(term, shape)}
    if not arrow or any(len(set(term)) < len(term) for term in inputs) or len(dict(sizes)) < len(sizes):
        return None  # an implicit output, an ellipsis, a diagonal or a broadcast
    return Rule(inputs, tuple(result), "matmul", 2 * math.prod(dict(sizes).values()))


@_rule("scaled_dot_product_attention")
def attention(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    q, k, v, *mask = shapes
    if not q[:-2] == k[:-2] == v[:-2]:
        return None
    batch = range(len(q) - 2)
    rows = None if arguments["is_causal"] else len(q) - 2  # a causal mask counts from 0
    scores = (*q[:-1], k[-2])
    masks = [tuple(d if d in (*batch, rows) else None for d in _broadcast(m, scores)) for m in mask]
    inputs = (*batch, rows, None), (*batch, None, None), (*batch, None, None), *masks
    return Rule(inputs, (*batch, rows, None), "attention", 2 * math.prod(scores) * (q[-1] + v[-1]))


@_rule("embedding")
def embedding(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    if arguments["scale_grad_by_freq"] or arguments["sparse"]:
        return None
    batch = tuple(range(len(out) - 1))
    # A lookup is a matmul with one-hot rows, which sums over the vocabulary.
    return Rule((("k", "n"), batch), (*batch, "n"), "embedding", math.prod(out))


@_rule("dropout", "to", "_to_copy", "type_as", "clone", "gelu", "silu", "masked_fill", "where", "rsub")
def elementwise(_: Any, shapes: list[Shape], out: Shape) -> Rule | None:
    if any(len(s) > len(out) or any(n not in (1, m) for n, m in zip(s[::-1], out[::-1])) for s in shapes):
        return None
    inputs = tuple(_broadcast(shape, out) for shape in shapes)
    return Rule(inputs, tuple(range(len(out))), "elementwise", math.prod(out))


@_rule("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum")
def softmax(arguments: dict[str, Any], _: Any, out: Shape) -> Rule:
    labels = _all_but(len(out), arguments["dim"])
    return Rule((labels,), labels, "rowwise", 3 * math.prod(out))


@_rule("layer_norm", "rms_norm")
def norm(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule:
    labels = _all_but(len(out), *range(-len(arguments["normalized_shape"]), 0))
    return Rule((labels, *((None,) * len(s) for s in shapes[1:])), labels, "rowwise", 5 * math.prod(out))


@_rule("mean", "sum", "amax", "var")
def reduction(arguments: dict[str, Any], shapes: list[Shape], _: Shape) -> Rule | None:
    if not arguments.get("dim"):
        return None
    labels = _all_but(len(shapes[0]), *arguments["dim"])
    kept = labels if arguments["keepdim"] else tuple(d for d in labels if d is not None)
    return Rule((labels,), kept, "rowwise", math.prod(shapes[0]))


@_rule("transpose", "permute", "contiguous", "alias", "detach")
def transpose(arguments: dict[str, Any], _: Any, out: Shape) -> Rule:
    order = [d % len(out) for d in arguments.get("dims", range(len(out)))]
    if "dim0" in arguments and out:
        a, b = arguments["dim0"], arguments["dim1"]
        order[a], order[b] = order[b], order[a]
    return Rule((tuple(range(len(out))),), tuple(order), "shape")


@_rule("t", "numpy_T")
def reverse(_: Any, __: Any, out: Shape) -> Rule:
    return Rule((tuple(range(len(out))),), tuple(reversed(range(len(out)))), "shape")


@_rule("split", "split_with_sizes", "chunk", "slice", "narrow", "select", "unbind", "cat")
def along_one_dim(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    if len(set(map(len, shapes))) > 1 or isinstance(arguments.get("start"), torch.fx.Node):
        return None
    labels = _all_but(len(shapes[0]), arguments["dim"])
    kept = labels if len(out) == len(labels) else tuple(d for d in labels if d is not None)
    return Rule((labels,) * len(shapes), kept, "concat" if "tensors" in arguments else "shape")


@_rule("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(arguments: dict[str, Any], shapes: list[Shape], out: Shape) -> Rule | None:
    """A split survives a reshape between two dimensions that have the same number of elements in front.

    [tokens, 512] -> [tokens, 8, 64] keeps a split of the 512 as a split of the 8 heads.
    """
    if "dtype" in arguments or 0 in out:
        return None
    old, new = ({math.prod(s[:d]): d for d, n in enumerate(s) if n > 1} for s in (shapes[0], out))
    pairs = {old[front]: new[front] for front in old.keys() & new.keys()}
    units: dict[Hashable, int] = {
        a: math.gcd(shapes[0][a], out[b]) for a, b in pairs.items() if shapes[0][a] != out[b]
    }
    origin = {b: a for a, b in pairs.items()}
    inputs = tuple(d if d in pairs else None for d in range(len(shapes[0])))
    return Rule((inputs,), tuple(map(origin.get, range(len(out)))), "reshape", units=units)


@_rule("expand")
def expand(_: Any, shapes: list[Shape], out: Shape) -> Rule:
    return Rule((_broadcast(shapes[0], out),), tuple(range(len(out))), "expand")
