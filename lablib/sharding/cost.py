"""What a step of communication costs. Everything here is modelled: alpha per message, plus beta per byte."""

import math

from ..comm import Axis, Mesh
from .layout import Layout
from .steps import COLLECTIVES, CommSpec

Cost = dict[str, float]  # "forward", "backward" and "total"


def ring_cost(op: str, nbytes: float, n: int) -> tuple[int, float]:
    """The messages and the bytes that each of `n` ranks sends, when each passes `nbytes` to `op`.

    These are the ring algorithms, and for all-to-all, a direct exchange with each peer in turn.
    """
    match op:
        case "all_gather":  # pass each block on, n - 1 times
            return n - 1, (n - 1) * nbytes
        case "reduce_scatter" | "all_to_all":  # cut into n blocks, and send all but your own
            return n - 1, (n - 1) * nbytes / n
        case "all_reduce":  # a reduce-scatter, then an all-gather of the summed blocks
            return 2 * (n - 1), 2 * (n - 1) * nbytes / n
    raise ValueError(f"the model knows {', '.join(COLLECTIVES)}, not {op!r}")


def collective_time(op: str, nbytes: float, axis: Axis) -> float:
    """Modelled seconds for `op` along `axis`, where `nbytes` is the tensor that each rank passes."""
    messages, sent = ring_cost(op, nbytes, axis.size)
    alpha, beta = _slowest(axis, op, [dim for dim in axis.dims if axis.mesh.shape[dim] > 1], nbytes)
    return messages * alpha + sent * beta


def _slowest(axis: Axis, op: str, dims: list[int], nbytes: float = math.inf) -> tuple[float, float]:
    """A ring through several axes moves at the pace of its worst link."""
    links = [axis.mesh.link(dim, op, nbytes) for dim in dims] or [(0.0, 0.0)]
    return max(alpha for alpha, _ in links), max(beta for _, beta in links)


def _colossalai(op: str, elements: int, axis: Axis) -> float:
    """ColossalAI's formulas: elements for bytes, one alpha per call, and constants that only break ties."""
    n, (alpha, beta) = axis.size, _slowest(axis, op, list(axis.dims))
    if op not in COLLECTIVES:
        return 100.0 if op == "split" else 0.0
    share = {"all_gather": n, "all_reduce": 2, "reduce_scatter": 1, "all_to_all": 1 / 2}[op]
    constant = {"all_gather": 0.1, "all_reduce": 0.01}.get(op, 0.001)
    return alpha + beta * share * elements * (n - 1) / n + constant


def price(op: str, elements: int, itemsize: int, mesh: Mesh, axes: tuple[int, ...], model: str) -> float:
    if model == "colossalai":
        return _colossalai(op, elements, Axis(mesh, axes))
    return collective_time(op, elements * itemsize, Axis(mesh, axes)) if op in COLLECTIVES else 0.0


def check_model(model: str) -> None:
    if model not in ("physical", "colossalai"):
        raise ValueError(
            f"model is 'physical' (seconds) or 'colossalai' (its unitless figures), not {model!r}"
        )


def get_comm_cost(
    layout: Layout, step: CommSpec, *, forward_only: bool = False, model: str = "physical"
) -> Cost:
    """The cost of `step` on a tensor that has `layout`. The backward pass starts from the layout that it leaves."""
    check_model(model)
    after, where = step.after(layout), (layout.dtype.itemsize, layout.mesh, step.axes, model)
    forward = price(step.pattern.forward, layout._largest_block(), *where)
    backward = 0.0 if forward_only else price(step.pattern.backward, after._largest_block(), *where)
    return {"forward": forward, "backward": backward, "total": forward + backward}
