"""The collectives and point-to-point calls. Each runs along one mesh axis and returns a new tensor.

Each collective has a `definition`: its result, given `xs`, the list of every rank's `x`. Over shared memory,
`transport.run` collects `xs` and calls it. gloo and NCCL reach the same result by algorithms that send less.

They take any dtype and strides, and uneven or empty blocks. `src` and `dst` are positions along the axis.
Autograd does not see them: sharding/patterns.py pairs each with the call that carries its gradient back.
`@eager` keeps torch.compile out.
"""

from collections.abc import Sequence

from torch import Tensor

from .. import transport
from ..transport import eager
from ..transport.reductions import combine
from ..transport.tensors import concatenate
from .mesh import Axis


@eager
def all_reduce(x: Tensor, axis: Axis, *, op: str = "sum") -> Tensor:
    """Every rank gets the sum (or "mean", "max", "min") of all ranks' `x`."""

    def definition(xs: list[Tensor]) -> Tensor:
        return combine(xs, op)  # xs[0] + xs[1] + ...

    return transport.run(transport.AllReduce(x, axis, op), definition)


@eager
def all_gather(x: Tensor, axis: Axis, *, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Every rank gets all ranks' `x`, joined along `dim`.

    `sizes` lists each rank's length along `dim`. Without it the ranks first tell each other,
    which costs one more small message.
    """

    def definition(xs: list[Tensor]) -> Tensor:
        return concatenate(xs, dim)

    return transport.run(transport.AllGather(x, axis, dim, sizes), definition)


@eager
def reduce_scatter(x: Tensor, axis: Axis, *, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Sum all ranks' `x`, and give each rank one block of the sum, cut along `dim` into `sizes`."""
    request = transport.ReduceScatter(x, axis, dim, sizes)

    def definition(xs: list[Tensor]) -> Tensor:
        blocks = [request.own_block(theirs) for theirs in xs]
        return combine(blocks, "sum").contiguous()

    return transport.run(request, definition)


@eager
def all_to_all(
    x: Tensor,
    axis: Axis,
    *,
    split_dim: int = 0,
    cat_dim: int = 0,
    split_sizes: Sequence[int] | None = None,
    cat_sizes: Sequence[int] | None = None,
) -> Tensor:
    """Cut `x` along `split_dim`, send block i to rank i, and join what arrives along `cat_dim`.

    `cat_sizes` lists the arriving blocks' lengths along `cat_dim`; as in `all_gather`, it saves a message.
    """
    request = transport.AllToAll(x, axis, split_dim, split_sizes, cat_dim, cat_sizes)

    def definition(xs: list[Tensor]) -> Tensor:
        blocks = [request.own_block(theirs) for theirs in xs]
        return concatenate(blocks, cat_dim)

    return transport.run(request, definition)


@eager
def broadcast(x: Tensor, axis: Axis, *, src: int = 0) -> Tensor:
    """Every rank gets the `x` of position `src`. The others pass a tensor of the same shape and dtype."""

    def definition(xs: list[Tensor]) -> Tensor:
        return xs[src].clone()

    return transport.run(transport.Broadcast(x, axis, src), definition)


@eager
def send(x: Tensor, axis: Axis, dst: int) -> None:
    """Send `x` to position `dst`, and wait until it has been received."""
    transport.run(transport.Send(x, axis, dst))


@eager
def recv(like: Tensor, axis: Axis, src: int) -> Tensor:
    """Receive a tensor with the shape, dtype and device of `like` from position `src`."""
    return transport.run(transport.Recv(like, axis, src))


@eager
def send_recv(x: Tensor, axis: Axis, *, dst: int, src: int, like: Tensor | None = None) -> Tensor:
    """Send to `dst` while receiving from `src`, so that a ring cannot deadlock. `like` defaults to `x`."""
    return transport.run(transport.SendRecv(x, axis, dst, src, like))


@eager
def barrier(axis: Axis) -> None:
    """Wait until every rank of the axis has arrived."""
    transport.run(transport.Barrier(axis))
