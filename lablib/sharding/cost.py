"""What a step of communication costs. Everything here is modelled: alpha per message, plus beta per byte."""

import math

import torch

from ..comm import Axis
from .layout import Layout, largest_block
from .steps import COLLECTIVES, CommSpec

Cost = dict[str, float]  # "forward", "backward" and "total"


def ring_cost(op: str, nbytes: float, n: int) -> tuple[int, float]:
    """The messages and the bytes that each of `n` ranks sends, when each one's input to `op` has `nbytes`.

    In a ring, each rank sends only to the next. An all-to-all sends directly to one peer after another.
    """
    match op:
        case "all_gather":  # the input is one block, and each rank forwards n - 1 blocks
            return n - 1, (n - 1) * nbytes
        case "reduce_scatter" | "all_to_all":  # cut into n blocks, and send all but your own
            return n - 1, (n - 1) * nbytes / n
        case "all_reduce":  # a reduce-scatter, then an all-gather of the summed blocks
            return 2 * (n - 1), 2 * (n - 1) * nbytes / n
    raise ValueError(f"the model knows {', '.join(COLLECTIVES)}, not {op!r}")


def collective_time(op: str, nbytes: float, axis: Axis) -> float:
    """Modelled seconds for `op` along `axis`, where `nbytes` is the tensor that each rank passes."""
    messages, bytes_sent = ring_cost(op, nbytes, axis.size)
    alpha, beta = _slowest_link(op, nbytes, axis)
    return messages * alpha + bytes_sent * beta


def _slowest_link(op: str, nbytes: float, axis: Axis) -> tuple[float, float]:
    """A ring through several mesh axes moves at the pace of its worst link. An axis of one rank has no link."""
    links = [axis.mesh.link(dim, op, nbytes) for dim in axis.dims if axis.mesh.shape[dim] > 1]
    return _worst_of(links)


def _worst_of(links: list[tuple[float, float]]) -> tuple[float, float]:
    if not links:
        return 0.0, 0.0
    alphas = [alpha for alpha, _ in links]
    betas = [beta for _, beta in links]
    return max(alphas), max(betas)


def get_comm_cost(
    layout: Layout, step: CommSpec, *, forward_only: bool = False, model: str = "physical"
) -> Cost:
    """The cost of `step` on a tensor that has `layout`. The backward pass starts from the layout that it leaves."""
    check_model(model)
    after = step.after(layout)
    axis = Axis(layout.mesh, step.axes)
    forward = price(step.pattern.forward, largest_block(layout), layout.dtype, axis, model)
    backward = 0.0
    if not forward_only:
        backward = price(step.pattern.backward, largest_block(after), layout.dtype, axis, model)
    return {"forward": forward, "backward": backward, "total": forward + backward}


def price(op: str, elements: int, dtype: torch.dtype, axis: Axis, model: str) -> float:
    """The cost of one direction of a step, when the fullest rank holds this many elements."""
    if model == "colossalai":
        return _colossalai_price(op, elements, axis)
    if op not in COLLECTIVES:  # it sends nothing
        return 0.0
    return collective_time(op, elements * dtype.itemsize, axis)


def _colossalai_price(op: str, elements: int, axis: Axis) -> float:
    """ColossalAI's formulas count elements and not bytes, pay alpha once, and add a constant that breaks ties."""
    if op == "split":
        return 100.0
    if op not in COLLECTIVES:
        return 0.0
    n = axis.size
    alpha, beta = _worst_of([axis.mesh.link(dim, op, math.inf) for dim in axis.dims])
    factors = {"all_gather": n, "all_reduce": 2, "reduce_scatter": 1, "all_to_all": 1 / 2}
    constants = {"all_gather": 0.1, "all_reduce": 0.01, "reduce_scatter": 0.001, "all_to_all": 0.001}
    return alpha + beta * factors[op] * elements * (n - 1) / n + constants[op]


def check_model(model: str) -> None:
    if model not in ("physical", "colossalai"):
        raise ValueError(
            f"model is 'physical' (seconds) or 'colossalai' (its unitless figures), not {model!r}"
        )
