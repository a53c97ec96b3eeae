"""A message costs α however small it is. So many tensors travel end to end, as one flat bucket.

Each function starts a collective, and returns a function that waits for it and unpacks the result.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..comm.machinery.in_place import start_all_reduce_in_place
from ..sharding.shares import Cut
from ..transport.tensors import flattened, only_views
from .machinery.share_tables import ShareTable

Wait = Callable[[], list[Tensor]]
_TRAVELS_ALONE = 8 * 2**20  # bytes. To copy so large a tensor into a bucket costs more than another α


def all_reduce_bucket(tensors: Sequence[Tensor], axis: Axis, op: str) -> Wait:
    """Gives the sum, or the mean, of each tensor, and may overwrite the tensors."""
    first, *others = tensors
    if others and first.nbytes >= _TRAVELS_ALONE:
        pending = start_all_reduce_in_place(first.detach(), axis, op)  # comm.all_reduce, without its copy
        wait_for_others = all_reduce_bucket(others, axis, op)
        return lambda: [pending.wait(), *wait_for_others()]
    shapes = [tensor.shape for tensor in tensors]
    pending = start_all_reduce_in_place(pack(tensors), axis, op)
    return lambda: unpack(pending.wait(), shapes)


def reduce_scatter_bucket(tensors: Sequence[Tensor], cuts: Sequence[Cut], axis: Axis) -> Wait:
    """Gives the mean of this rank's share of each tensor."""
    table = ShareTable(tensors, cuts)  # a row for each rank, with its share of each tensor
    pending = comm.reduce_scatter(table.pack(tensors), axis, sizes=table.sizes, op="mean", async_op=True)
    return lambda: unpack(pending.wait(), table.shapes[axis.index])


def all_gather_bucket(
    own: Sequence[Tensor], cuts: Sequence[Cut], axis: Axis
) -> Callable[[], list[list[Tensor]]]:
    """`own` is this rank's share of each tensor. Gives, for each, all ranks' shares, which `join` makes whole."""
    table = ShareTable(own, cuts)
    pending = comm.all_gather(pack(own), axis, sizes=table.sizes, async_op=True)
    return lambda: table.unpack(pending.wait())


def pack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(flattened(tensors))


def unpack(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    with only_views():
        pieces = flat.split([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes)]
