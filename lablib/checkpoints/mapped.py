"""A tensor that is still on disk, and the copy of one rank's block out of it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm import Mesh
from ..sharding.layout import Layout


class MappedTensor:
    """A tensor whose files are mapped into memory. Only the pages that a read touches are fetched.

    It is `pieces` laid end to end along `dim`. Most formats store a tensor in one piece.
    """

    def __init__(self, pieces: Sequence[Tensor], dim: int = 0) -> None:
        self._pieces = pieces
        self._dim = dim
        self.dtype = pieces[0].dtype
        shape = list(pieces[0].shape)
        for piece in pieces[1:]:
            shape[dim] += piece.shape[dim]
        self.shape = tuple(shape)

    def read(
        self, layout: Layout | None = None, rank: int | None = None, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A copy on the CPU of the block that `rank` (by default, this one) holds. With no layout, of it all.

        It equals `layout.shard(whole).to(dtype)`, but the block is the only tensor that is allocated.
        """
        if layout is None:
            layout = Layout(Mesh(), "R" * len(self.shape), self.shape)
        if layout.shape != self.shape:
            raise ValueError(f"{layout} describes a tensor of shape {layout.shape}, not {self.shape}")
        block = torch.empty(layout.local_shape(rank), dtype=dtype or self.dtype, device="cpu")
        if any(layout.mesh.coords(rank)[axis] for axis in layout.spec.partial):
            return block.zero_()  # of a sum still owed, the first rank gets all
        wanted = layout.ranges(rank)
        corner = [0] * len(self.shape)  # where the next piece starts in the whole tensor
        for piece in self._pieces:
            _copy_overlaps(piece, corner, block, wanted)
            if corner:
                corner[self._dim] += piece.shape[self._dim]
        return block

    def equals(self, other: "MappedTensor") -> bool:
        return torch.equal(self._whole(), other._whole())

    def _whole(self) -> Tensor:
        return self._pieces[0] if len(self._pieces) == 1 else self.read()


class _Overlap(NamedTuple):
    """Some indices of one dimension, as a piece counts them and as a block does."""

    in_piece: slice
    in_block: slice


def _copy_overlaps(
    piece: Tensor, corner: Sequence[int], block: Tensor, wanted: Sequence[Sequence[range]]
) -> None:
    """Copy whatever `piece` has of the `wanted` ranges to its place in `block`."""
    by_dim = []
    for start, length, parts in zip(corner, piece.shape, wanted):
        by_dim.append(_overlaps(range(start, start + length), parts))
    for overlaps in itertools.product(*by_dim):
        source = tuple(overlap.in_piece for overlap in overlaps)
        target = tuple(overlap.in_block for overlap in overlaps)
        block[target].copy_(piece[source])


def _overlaps(stored: range, parts: Sequence[range]) -> list[_Overlap]:
    """A block holds its `parts` end to end: one range, or one for each tensor of a fused weight."""
    overlaps = []
    filled = 0
    for part in parts:
        start = max(part.start, stored.start)
        stop = min(part.stop, stored.stop)
        if start < stop:
            in_piece = slice(start - stored.start, stop - stored.start)
            in_block = slice(filled + start - part.start, filled + stop - part.start)
            overlaps.append(_Overlap(in_piece, in_block))
        filled += len(part)
    return overlaps
