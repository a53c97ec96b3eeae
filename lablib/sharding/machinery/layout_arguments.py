"""The arguments of a `Layout`: checking them, bringing them into one form, and printing them back."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

from ...comm import Mesh
from ...transport.groups import check_listable
from ..spec import ShardingSpec
from .spec_errors import spec_error

Cuts = tuple[tuple[int, ...], ...]  # of one dimension: for each fused part, the size of each block
Sizes = Sequence[int] | Sequence[Sequence[int]]  # the blocks of every part, or a list of them for each
Value = TypeVar("Value")

_MAX_CUTS = 1 << 26  # parts × parts × blocks


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"a Layout starts with a Mesh, such as Mesh((2, 2)); got {mesh!r}")


def check_spec_fits(spec: ShardingSpec, shape: tuple[int, ...], mesh: Mesh) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape cannot hold negative lengths; got {shape}")
    if spec.ndim != len(shape):
        problem = f"it describes {spec.ndim} dimension(s), but the shape {shape} has {len(shape)}"
        dims_text = str(spec).partition("+")[0]
        raise spec_error(str(spec), len(dims_text), problem)
    for axis in spec.axes:
        if axis >= mesh.ndim:
            problem = f"{mesh} has no axis {axis}; its last is {mesh.ndim - 1}"
            raise spec_error(str(spec), str(spec).index(str(axis)), problem)


def by_dimension(name: str, given: Mapping[int, Value] | None, ndim: int) -> dict[int, Value]:
    """The option called `name`, with its dimensions counted from 0."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(dim in range(-ndim, ndim) for dim in given):
        raise ValueError(
            f"{name} maps dimensions (0 to {ndim - 1}) to values, as in {name}={{0: ...}}; got {given}"
        )
    return {dim % ndim: value for dim, value in given.items()}


def checked_repeats(given: Mapping[int, int] | None, spec: ShardingSpec, mesh: Mesh) -> tuple[int, ...]:
    """The `repeats` option, as a number for each dimension."""
    repeats = [1] * spec.ndim
    for dim, count in by_dimension("repeats", given, spec.ndim).items():
        ranks = math.prod(mesh.shape[axis] for axis in spec.dims[dim])
        if type(count) is not int or count < 1 or ranks % count:
            raise ValueError(
                f"repeats must divide the {ranks} rank(s) that split dimension {dim}; got {count!r}"
            )
        repeats[dim] = count
    return tuple(repeats)


def check_cut_count(parts: int, blocks: int) -> None:
    check_listable(parts * blocks, "blocks")
    if blocks > 1 and parts**2 * blocks > _MAX_CUTS:
        raise ValueError(f"{parts:,} parts of {blocks:,} blocks are too many: fuse fewer tensors")


def cuts_from_sizes(sizes: Sizes, dim: int, lengths: list[int], blocks: int) -> Cuts:
    """The `sizes` option of one dimension, whose parts have these `lengths`, as one tuple for each part."""
    if sizes and isinstance(sizes[0], Sequence):
        per_part = cast(Sequence[Sequence[int]], sizes)
    else:
        per_part = [cast(Sequence[int], sizes)] * len(lengths)
    cuts = tuple(tuple(map(operator.index, part)) for part in per_part)
    add_up = [sum(part) for part in cuts] == lengths
    if not add_up or any(len(part) != blocks or min(part) < 0 for part in cuts):
        raise ValueError(
            f"dimension {dim} needs {blocks} block size(s) that add up to "
            f"{' and '.join(map(str, lengths))}; got {' and '.join(map(str, cuts))}"
        )
    return cuts


def options_for(cuts_by_dim: Sequence[Cuts | None]) -> list[str]:
    """The `sizes=` and `parts=` that would make these cuts."""
    sizes: dict[int, Sizes] = {}
    parts = {}
    for dim, cuts in enumerate(cuts_by_dim):
        if not cuts:
            continue
        all_alike = len(set(cuts)) == 1
        sizes[dim] = cuts[0] if all_alike else cuts
        if len(cuts) > 1:
            parts[dim] = tuple(sum(part) for part in cuts)
    options = []
    if sizes:
        options.append(f"sizes={sizes}")
    if parts:
        options.append(f"parts={parts}")
    return options
