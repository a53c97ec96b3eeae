"""A bucket of shares is a table: a row for each rank, which holds that rank's share of each tensor, end to end.

Adjacent ranks mostly have shares of one shape. Such a run of ranks is handled as one stack, [ranks, *share], so that
the work does not grow with the number of replicas.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm import Axis
from ...sharding.shares import Cut
from ...transport.tensors import only_views, resized


def each_has(entries: int, axis: Axis) -> Cut:
    """For a vector that has so many entries for each rank."""
    return Cut(0, [entries] * axis.size)


class _Run(NamedTuple):
    ranks: int
    shapes: list[torch.Size]  # of one rank's share of each tensor
    widths: list[int]  # the elements in those


class ShareTable:
    def __init__(self, like: Sequence[Tensor], cuts: Sequence[Cut]) -> None:
        """`like` has each tensor, or any share of it."""
        self._dims = [cut.dim for cut in cuts]
        self._runs = []
        self.sizes: list[int] = []  # of each rank's row
        self.shapes: list[list[torch.Size]] = []  # in each rank's row
        for lengths, rows in itertools.groupby(zip(*(cut.sizes for cut in cuts))):
            shapes = [resized(x.shape, dim, n) for x, dim, n in zip(like, self._dims, lengths)]
            run = _Run(len(list(rows)), shapes, [shape.numel() for shape in shapes])
            self._runs.append(run)
            self.sizes += [sum(run.widths)] * run.ranks
            self.shapes += [shapes] * run.ranks

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows of these whole tensors, end to end."""
        dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
        flat = tensors[0].new_empty(sum(self.sizes), dtype=dtype)
        by_tensor = []
        for i, (x, dim) in enumerate(zip(tensors, self._dims)):
            by_tensor.append(_stacks(x, dim, [(run.ranks, run.shapes[i][dim]) for run in self._runs]))
        for rows, stacks in zip(self._rows(flat), zip(*by_tensor)):
            torch.cat([stack.flatten(1) for stack in stacks], 1, out=rows)
        return flat

    def unpack(self, flat: Tensor) -> list[list[Tensor]]:
        """For each tensor, the stacks of its shares. They are views."""
        by_run = []
        with only_views():
            for run, rows in zip(self._runs, self._rows(flat)):
                columns = rows.split(run.widths, 1)
                by_run.append([each.view(run.ranks, *shape) for each, shape in zip(columns, run.shapes)])
        return [list(stacks) for stacks in zip(*by_run)]

    def _rows(self, flat: Tensor) -> list[Tensor]:
        """A matrix for each run."""
        shapes = [torch.Size([run.ranks, sum(run.widths)]) for run in self._runs]
        pieces = flat.split([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes)]


def join(stacks: Sequence[Tensor], dim: int, out: Tensor | None = None) -> Tensor:
    """As `torch.cat` of all the shares in `stacks`."""
    runs = [(stack.shape[0], stack.shape[1 + dim]) for stack in stacks]
    if out is None:
        out = stacks[0].new_empty(resized(stacks[0].shape[1:], dim, sum(ranks * n for ranks, n in runs)))
    for place, stack in zip(_stacks(out, dim, runs), stacks):
        place.copy_(stack)
    return out


def _stacks(whole: Tensor, dim: int, runs: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Views of `whole`. A run is a number of ranks, and the length that each has along `dim`."""
    pieces = whole.split([ranks * n for ranks, n in runs], dim) if len(runs) > 1 else [whole]
    stacks = [piece.unflatten(dim, run) for piece, run in zip(pieces, runs)]
    return [stack.movedim(dim, 0) for stack in stacks] if dim else stacks
