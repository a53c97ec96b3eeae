"""The route through gloo or NCCL, with what those lack made up for.

Every call is a generator. It launches its messages, yields what must be waited for, and then returns a new tensor.
`later` says that the wait is put off, and the caller goes on. Such a call may yield only once, since ranks pair their
messages by order and may wait in any. And it sends a copy of `x`, unless it is `reduce_scatter`.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import nccl, world
from .groups import Group
from .reductions import WIDE_RANGE, combine, combine_into, headroom, scaled_sum_to_mean
from .tensors import concatenate, copy, resized

Result = TypeVar("Result")
Steps = Generator[list[Any], None, Result]  # it yields handles, or None for a call that has been waited for

_INTEGERS = {torch.uint8, torch.int8, torch.int32, torch.int64}
_KNOWN = {torch.float16, *WIDE_RANGE, *_INTEGERS}  # to both backends
_KNOWN_BY_WIDTH = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
# Where both get the right answer. Their max and min lose a NaN, and their mean of float16 overflows.
_REDUCIBLE = {"sum": _KNOWN, "mean": WIDE_RANGE, "max": _INTEGERS, "min": _INTEGERS}
_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_LARGE = 256 << 10  # bytes in a block, from which copying it costs more than one more call of gloo does


def finish(steps: Steps[Result]) -> Result:
    """Take all the steps now."""
    while True:
        try:
            handles = next(steps)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        for handle in handles:
            if handle is not None:
                handle.wait()


def all_reduce(x: Tensor, axis: Group, op: str, later: bool, overwrite: bool = False) -> Steps[Tensor]:
    x = x.detach()
    if x.dtype not in _REDUCIBLE[op]:
        return (yield from _all_reduce_by_hand(x, axis, op, later))
    out = x if overwrite else x.new_empty(x.shape)
    if op == "mean":
        torch.mul(x, headroom(axis.size), out=out)
    else:
        out.copy_(x)
    del x  # the caller may free it before the wait
    yield [dist.all_reduce(_carrier(out), _OPS[op], world.group_of(axis.ranks), later)]
    return scaled_sum_to_mean(out, axis.size) if op == "mean" else out


def _all_reduce_by_hand(x: Tensor, axis: Group, op: str, later: bool) -> Steps[Tensor]:
    """Each rank reduces one block, and then all gather the blocks: the same bytes as a ring sends."""
    if later:  # there is no second step, so each rank must have all the terms
        terms = yield from all_gather(x.unsqueeze(0), axis, 0, [1] * axis.size, later)
        return combine(terms.unbind(), op)
    blocks = x.reshape(-1).tensor_split(axis.size)
    mine = yield from _reduce_own_block(blocks, axis, op, later)
    whole = yield from all_gather(mine, axis, 0, [len(block) for block in blocks], later)
    return whole.view(x.shape)


def reduce_scatter(blocks: Sequence[Tensor], axis: Group, op: str, later: bool) -> Steps[Tensor]:
    mine = blocks[axis.index]
    if mine.is_cpu or mine.dtype not in _REDUCIBLE[op]:  # gloo's own all-reduces everything: twice the bytes
        return (yield from _reduce_own_block(blocks, axis, op, later))
    if op == "mean":
        blocks = [block * headroom(axis.size) for block in blocks]
    out = mine.new_empty(mine.shape)
    outgoing = [_as_real(_outgoing(block)) for block in blocks]
    group = world.group_of(axis.ranks)
    yield [dist.reduce_scatter(_as_real(_carrier(out)), outgoing, group=group, async_op=later)]
    return scaled_sum_to_mean(out, axis.size) if op == "mean" else out


def _reduce_own_block(blocks: Sequence[Tensor], axis: Group, op: str, later: bool) -> Steps[Tensor]:
    """The terms travel in their own dtype, and meet on the rank that owns the block."""
    mine = blocks[axis.index]
    if _goes_in_rounds(blocks):
        arrived = {i: mine.new_empty(mine.shape) for i in range(axis.size) if i != axis.index}
        yield _swap_in_rounds(arrived, blocks, axis)
        first, *others = arrived.values()
        return combine_into(first, [*others, mine], op)
    terms = mine.new_empty(axis.size, *mine.shape)
    outgoing = concatenate([block.reshape(-1) for block in blocks], 0)
    expects = [mine.numel()] * axis.size
    yield [_swap(terms, outgoing, expects, [block.numel() for block in blocks], axis, later)]
    return combine(terms.unbind(), op)


def all_gather(x: Tensor, axis: Group, dim: int, sizes: Sequence[int], later: bool) -> Steps[Tensor]:
    group = world.group_of(axis.ranks)
    if dim == 0:  # the blocks can land where they belong
        out = x.new_empty(resized(x.shape, 0, sum(sizes)))
        places = out.split(list(sizes))
        if _goes_in_rounds(places):  # gloo's own gathers into a temporary, and copies from there
            mine = places[axis.index].copy_(x.detach())
            del x
            yield _swap_in_rounds(dict(enumerate(places)), [mine] * axis.size, axis)
            return out
        if min(sizes) == max(sizes):
            mine = places[axis.index].copy_(x.detach()) if later else x
            del x
            yield [dist.all_gather([_carrier(place) for place in places], _outgoing(mine), group, later)]
            return out
        del out, places
    elif x.is_cpu and resized(x.shape, dim, max(sizes)).numel() * x.element_size() > _LARGE:
        mine = _snapshot(x, later).detach().contiguous()
        shapes = [resized(x.shape, dim, n) for n in sizes]
        arrived = {i: x.new_empty(shape) for i, shape in enumerate(shapes) if i != axis.index}
        del x
        yield _swap_in_rounds(arrived, [mine] * axis.size, axis)
        return concatenate([arrived.get(i, mine) for i in range(axis.size)], dim)
    # The backends want equal shapes: pad to the longest, and trim afterwards.
    if x.shape[dim] < max(sizes):
        padded = x.new_zeros(resized(x.shape, dim, max(sizes)))
        padded.narrow(dim, 0, x.shape[dim]).copy_(x.detach())
    else:
        padded = _snapshot(x, later)
    blocks = [x.new_empty(padded.shape) for _ in sizes]
    yield [dist.all_gather([_carrier(block) for block in blocks], _outgoing(padded), group, later)]
    return concatenate([block.narrow(dim, 0, n) for block, n in zip(blocks, sizes)], dim)


def all_to_all(
    x: Tensor,
    axis: Group,
    split_dim: int,
    split_sizes: Sequence[int],
    cat_dim: int,
    cat_sizes: Sequence[int],
    later: bool,
) -> Steps[Tensor]:
    blocks = x.detach().split(list(split_sizes), split_dim)
    kept = blocks[axis.index]
    shapes = [resized(kept.shape, cat_dim, n) for n in cat_sizes]
    expects = [shape.numel() for shape in shapes]
    # Blocks along dimension 0 already lie end to end in memory. Any others must be packed and unpacked.
    outgoing = concatenate([block.reshape(-1) for block in blocks], 0) if split_dim else _snapshot(x, later)
    incoming = x.new_empty(resized(kept.shape, cat_dim, sum(cat_sizes)))
    yield [_swap(incoming, outgoing, expects, [block.numel() for block in blocks], axis, later)]
    if cat_dim == 0:
        return incoming
    pieces = incoming.view(-1).split(expects)
    return concatenate([piece.view(shape) for piece, shape in zip(pieces, shapes)], cat_dim)


def _swap(
    incoming: Tensor, outgoing: Tensor, expects: list[int], sends: list[int], axis: Group, later: bool
) -> Any:
    if incoming.is_meta:
        expects = [0] * axis.size
        sends = [0] * axis.size
    group = world.group_of(axis.ranks)
    memory = _carrier(incoming).view(-1), _outgoing(outgoing).view(-1)
    return dist.all_to_all_single(*memory, expects, sends, group, later)


def _goes_in_rounds(blocks: Sequence[Tensor]) -> bool:
    return blocks[0].is_cpu and max(block.nbytes for block in blocks) > _LARGE


def _swap_in_rounds(incoming: dict[int, Tensor], outgoing: Sequence[Tensor], axis: Group) -> list[Any]:
    """An all-to-all that copies nothing: in round k, each rank sends one block to the rank k places on."""
    handles = []
    for k in range(1, axis.size):
        src = (axis.index - k) % axis.size
        dst = (axis.index + k) % axis.size
        expects = [incoming[src].numel() if i == src else 0 for i in range(axis.size)]
        sends = [outgoing[dst].numel() if i == dst else 0 for i in range(axis.size)]
        handles.append(_swap(incoming[src], outgoing[dst], expects, sends, axis, later=True))
    return handles


def broadcast(x: Tensor, axis: Group, root: int, later: bool) -> Steps[Tensor]:
    out = x.new_empty(x.shape)
    if root == world.rank():
        out.copy_(x.detach())
    yield [dist.broadcast(_carrier(out), root, world.group_of(axis.ranks), later)]
    return out


def send(x: Tensor, dst: int, later: bool) -> Steps[None]:
    outgoing = _outgoing(_snapshot(x, later))
    if nccl.carries(outgoing):
        yield [nccl.exchange(nccl.Message("send", outgoing, dst))]
    else:
        yield [dist.isend(outgoing, dst)]


def recv(like: Tensor, src: int) -> Steps[Tensor]:
    out = like.new_empty(like.shape)
    incoming = _carrier(out)
    if nccl.carries(incoming):
        yield [nccl.exchange(nccl.Message("recv", incoming, src))]
    else:
        yield [dist.irecv(incoming, src)]
    return out


def send_recv(x: Tensor, dst: int, like: Tensor, src: int, later: bool) -> Steps[Tensor]:
    out = like.new_empty(like.shape)
    outgoing = _outgoing(_snapshot(x, later))
    incoming = _carrier(out)
    if nccl.carries(outgoing, incoming):
        yield [nccl.exchange(nccl.Message("send", outgoing, dst), nccl.Message("recv", incoming, src))]
    else:
        both = [dist.P2POp(dist.isend, outgoing, dst), dist.P2POp(dist.irecv, incoming, src)]
        yield dist.batch_isend_irecv(both)
    return out


def _snapshot(x: Tensor, later: bool) -> Tensor:
    """The values that `x` has now, for a backend that may read them after the caller has changed it."""
    return copy(x) if later else x


def _outgoing(x: Tensor) -> Tensor:
    """A backend reads memory, so a view's lazy conjugation or negation must be carried out first."""
    return _carrier(x.detach().resolve_conj().resolve_neg().contiguous())


def _carrier(x: Tensor) -> Tensor:
    """The memory of `x`, under a dtype that the backends know. A meta tensor has none: the ranks only meet."""
    if x.is_meta:
        return torch.empty(0, dtype=torch.uint8, device=world.device())
    return x if x.dtype in _KNOWN else x.view(_KNOWN_BY_WIDTH[x.dtype.itemsize])


def _as_real(x: Tensor) -> Tensor:
    """torch does this for each of its collectives but reduce_scatter."""
    return torch.view_as_real(x) if x.is_complex() else x
