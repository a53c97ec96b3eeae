"""A layout is a spec applied to one tensor on one mesh: it knows every rank's block."""

import copy
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis, Mesh
from ..transport.groups import check_listable, chunk_sizes
from . import dtensor
from .spec import ShardingSpec, spec_error

Cuts = tuple[tuple[int, ...], ...]  # of one dimension: for each fused part, the size of each block
_MAX_CUTS = 1 << 26  # parts × parts × blocks, which is the work of finding one rank's ranges


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """`Layout(mesh, "S0R", (8, 6))`. A plain value: only `gather` needs ranks.

    Uneven dimensions are cut as in DTensor, unless you say otherwise:
    sizes: `{0: (128, 128, 64, 64)}` gives the blocks of dimension 0, to keep heads whole.
    parts: `{0: 3}` or `{0: (512, 128, 128)}` says that dimension 0 is several tensors fused end to
        end (q, k and v). Each is split on its own, and a rank holds its blocks of them, joined.
        `sizes` then gives the blocks of every part, or one list for each.
    """

    mesh: Mesh
    spec: ShardingSpec
    shape: tuple[int, ...]
    dtype: torch.dtype
    _cuts: tuple[Cuts | None, ...]  # None where DTensor's rule applies, so that a huge mesh costs nothing

    def __init__(
        self,
        mesh: Mesh,
        spec: str | ShardingSpec,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        sizes: Mapping[int, Sequence[int] | Sequence[Sequence[int]]] | None = None,
        parts: Mapping[int, int | Sequence[int]] | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"a Layout starts with a Mesh, such as Mesh((2, 2)); got {mesh!r}")
        spec, shape = ShardingSpec.parse(spec), tuple(map(operator.index, shape))
        if min(shape, default=0) < 0:
            raise ValueError(f"a shape cannot hold negative lengths; got {shape}")
        if spec.ndim != len(shape):
            problem = f"it describes {spec.ndim} dimension(s), but the shape {shape} has {len(shape)}"
            raise spec_error(str(spec), len(str(spec).partition("+")[0]), problem)
        for axis in spec.axes:
            if axis >= mesh.ndim:
                problem = f"{mesh} has no axis {axis}; its last is {mesh.ndim - 1}"
                raise spec_error(str(spec), str(spec).index(str(axis)), problem)
        sizes, parts = _by_dim("sizes", sizes, len(shape)), _by_dim("parts", parts, len(shape))
        vars(self).update(mesh=mesh, spec=spec, shape=shape, dtype=dtype)
        vars(self)["_cuts"] = tuple(self._cut(d, sizes.get(d), parts.get(d)) for d in range(len(shape)))

    def _cut(self, dim: int, sizes: Any, parts: int | Sequence[int] | None) -> Cuts | None:
        if sizes is None and parts is None:
            return None
        length, blocks = self.shape[dim], self.axis(dim).size
        lengths = part_lengths(length, 1 if parts is None else parts)
        check_listable(len(lengths) * blocks, "blocks")
        if blocks > 1 and len(lengths) ** 2 * blocks > _MAX_CUTS:
            raise ValueError(f"{len(lengths):,} parts of {blocks:,} blocks are too many: fuse fewer tensors")
        if sizes is None:
            sizes = [self._chunks(dim, part) for part in lengths]
        elif not (sizes and isinstance(sizes[0], Sequence)):
            sizes = [sizes] * len(lengths)
        cuts = tuple(tuple(map(operator.index, part)) for part in sizes)
        if [sum(c) for c in cuts] != lengths or any(len(c) != blocks or min(c) < 0 for c in cuts):
            raise ValueError(
                f"dimension {dim} needs {blocks} block size(s) that add up to "
                f"{' and '.join(map(str, lengths))}; got {' and '.join(map(str, cuts))}"
            )
        return None if blocks == 1 or cuts == (self._chunks(dim, length),) else cuts

    def _chunks(self, dim: int, length: int) -> tuple[int, ...]:
        check_listable(self.axis(dim).size, "blocks")
        sizes = [length]
        for axis in self.spec.dims[dim]:
            sizes = [block for size in sizes for block in chunk_sizes(size, self.mesh.shape[axis])]
        return tuple(sizes)

    def axis(self, dim: int) -> Axis:
        """The ranks among which `dim` is split."""
        return self.mesh[self.spec.dims[dim]]

    def cuts(self, dim: int) -> Cuts:
        """For each fused part of `dim` (usually there is one), the length of each block."""
        return self._cuts[dim] or (self._chunks(dim, self.shape[dim]),)

    def block_sizes(self, dim: int) -> list[int]:
        """The local length of `dim` at each position along `axis(dim)`."""
        return [sum(block) for block in zip(*self.cuts(dim))]

    def ranges(self, rank: int | None = None) -> tuple[tuple[range, ...], ...]:
        """For each dimension, the indices that `rank` (by default, this one) holds: one range per part."""
        result = []
        for dim in range(len(self.shape)):
            block = self.axis(dim).index if rank is None else self.axis(dim).index_of(rank)
            cuts = self.cuts(dim)
            starts = [sum(map(sum, cuts[:i])) + sum(part[:block]) for i, part in enumerate(cuts)]
            result.append(tuple(range(start, start + part[block]) for start, part in zip(starts, cuts)))
        return tuple(result)

    def local_shape(self, rank: int | None = None) -> tuple[int, ...]:
        coords = self.mesh.coords(rank) if self.shape else ()
        shape = []
        for dim, cuts in enumerate(self._cuts):
            length = self.shape[dim]
            if cuts:
                block = self.axis(dim).index if rank is None else self.axis(dim).index_of(rank)
                length = sum(part[block] for part in cuts)
            else:  # the one block that we need, without a list of them all
                for axis in self.spec.dims[dim]:
                    full = longest_chunk(length, [axis], self.mesh)
                    length = max(0, min(full, length - coords[axis] * full))
            shape.append(length)
        return tuple(shape)

    def nbytes(self, rank: int | None = None) -> int:
        """The size of one rank's block."""
        return math.prod(self.local_shape(rank)) * self.dtype.itemsize

    def shard(self, full: Tensor, rank: int | None = None) -> Tensor:
        """A copy of one rank's block. Of a sum still owed, the first rank gets all and the others zeros."""
        if tuple(full.shape) != self.shape:
            raise ValueError(f"{self} describes a tensor of shape {self.shape}, not {tuple(full.shape)}")
        local = full
        for dim, ranges in enumerate(self.ranges(rank)):
            pieces = [local.narrow(dim, r.start, len(r)) for r in ranges]
            local = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
        local = local.clone(memory_format=torch.contiguous_format)  # a view would keep the whole tensor alive
        return local.zero_() if any(self.mesh.coords(rank)[axis] for axis in self.spec.partial) else local

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor, on every rank. Every rank of the mesh must call it."""
        self._check(local)
        whole = comm.all_reduce(local, self.mesh[self.spec.partial])
        for dim in range(len(self.shape)):
            if self.axis(dim).size > 1:
                whole = comm.all_gather(whole, self.axis(dim), dim=dim, sizes=self.block_sizes(dim))
                whole = in_part_order(whole, dim, self.cuts(dim))
        return whole

    def _check(self, local: Tensor) -> None:
        if tuple(local.shape) != self.local_shape():
            raise ValueError(f"under {self}, this rank holds {self.local_shape()}, not {tuple(local.shape)}")

    def placements(self) -> tuple[Any, ...]:
        """The spec as DTensor says it: one placement for each mesh axis."""
        if any(self._cuts):
            raise ValueError(f"DTensor has no placements for the explicit sizes or parts of {self}")
        return dtensor.to_placements(self.spec, self.mesh)

    @staticmethod
    def from_dtensor(tensor: Any) -> "Layout":
        mesh = Mesh.from_device_mesh(tensor.device_mesh)
        spec = dtensor.from_placements(tensor.placements, mesh, tensor.ndim)
        return Layout(mesh, spec, tensor.shape, dtype=tensor.dtype)

    def with_spec(self, spec: str | ShardingSpec) -> "Layout":
        """The same tensor under another spec. A dimension that keeps its axes keeps its blocks."""
        other = Layout(self.mesh, spec, self.shape, dtype=self.dtype)
        kept = zip(self._cuts, self.spec.dims, other.spec.dims)
        vars(other)["_cuts"] = tuple(cuts if old == new else None for cuts, old, new in kept)
        return other

    def _largest_block(self) -> int:
        """The number of elements on the fullest rank, which sets the pace for all."""
        return math.prod(
            max(self.block_sizes(dim))
            if self._cuts[dim]
            else longest_chunk(length, self.spec.dims[dim], self.mesh)
            for dim, length in enumerate(self.shape)
        )

    def to(self, dtype: torch.dtype) -> "Layout":
        """The same blocks in another dtype."""
        other = copy.copy(self)
        vars(other)["dtype"] = dtype
        return other

    def __repr__(self) -> str:
        text = f"Layout({self.mesh}, {str(self.spec)!r}, {self.shape}"
        text += f", dtype={self.dtype}" if self.dtype != torch.float32 else ""
        given = {dim: cuts for dim, cuts in enumerate(self._cuts) if cuts}
        if sizes := {dim: cuts[0] if len(set(cuts)) == 1 else cuts for dim, cuts in given.items()}:
            text += f", sizes={sizes}"
        if parts := {dim: tuple(map(sum, cuts)) for dim, cuts in given.items() if len(cuts) > 1}:
            text += f", parts={parts}"
        return f"{text})"


def in_part_order(x: Tensor, dim: int, cuts: Cuts) -> Tensor:
    """A gather gives q0 k0 v0 q1 k1 v1. Put that in the order q0 q1 k0 k1 v0 v1."""
    if len(cuts) == 1:
        return x
    pieces = x.split(list(itertools.chain(*zip(*cuts))), dim)
    return torch.cat([piece for part in range(len(cuts)) for piece in pieces[part :: len(cuts)]], dim)


def longest_chunk(length: int, axes: Sequence[int], mesh: Mesh) -> int:
    for axis in axes:
        length = -(-length // mesh.shape[axis])
    return length


def part_lengths(length: int, parts: int | Sequence[int]) -> list[int]:
    check_listable(parts if isinstance(parts, int) else len(parts), "parts")
    lengths = [length // max(parts, 1)] * parts if isinstance(parts, int) else list(parts)
    if sum(lengths) != length or min(lengths, default=-1) < 0:
        raise ValueError(f"parts={parts} does not make up a dimension of length {length}")
    return lengths


def deal(items: int, hands: int) -> list[int]:
    """Counts that differ by one at most: 6 heads over 4 ranks is 2, 2, 1, 1."""
    check_listable(hands, "blocks")
    return [items // hands + (hand < items % hands) for hand in range(hands)]


def _by_dim(name: str, given: Mapping[int, Any] | None, ndim: int) -> dict[int, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(dim in range(-ndim, ndim) for dim in given):
        raise ValueError(
            f"{name} maps dimensions (0 to {ndim - 1}) to values, as in {name}={{0: ...}}; got {given}"
        )
    return {dim % ndim: value for dim, value in given.items()}
