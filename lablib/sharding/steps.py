"""One step of communication as plain data: what it does to a layout, and how to run it."""

import enum
import functools
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..comm import Axis
from . import patterns
from .layout import Layout, check_block, explicit_dims, in_part_order, repeated_dims
from .spec import Axes, Dims, ShardingSpec

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class CommPattern(enum.Enum):
    """Each is a function of `lablib.patterns`. Its value says what it does forward and backward."""

    GATHER_FWD_SPLIT_BWD = "all_gather", "split"
    SPLIT_FWD_GATHER_BWD = "split", "all_gather"
    ALL2ALL_FWD_ALL2ALL_BWD = "all_to_all", "all_to_all"
    ALLREDUCE_FWD_IDENTITY_BWD = "all_reduce", "identity"
    IDENTITY_FWD_ALLREDUCE_BWD = "identity", "all_reduce"
    REDUCESCATTER_FWD_GATHER_BWD = "reduce_scatter", "all_gather"
    GATHER_FWD_REDUCESCATTER_BWD = "all_gather", "reduce_scatter"
    ZERO_FWD_IDENTITY_BWD = "zero", "identity"  # copies become the terms of a sum: x + 0
    PAD_FWD_SPLIT_BWD = "pad", "split"  # blocks become the terms of a sum: [a, 0] + [0, b]

    def __init__(self, forward: str, backward: str) -> None:
        self.forward = forward
        self.backward = backward


@dataclass(frozen=True, repr=False)
class CommSpec:
    """A pattern along one mesh axis, or several at once. It joins `gather_dim` and cuts `shard_dim`."""

    pattern: CommPattern
    axis: int | tuple[int, ...]
    _: KW_ONLY
    gather_dim: int | None = None
    shard_dim: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, CommPattern):
            raise TypeError(f"a step's pattern is a CommPattern, not {self.pattern!r}")
        joins = self.pattern.forward in ("all_gather", "all_to_all", "pad")
        cuts = self.pattern.forward in ("split", "all_to_all", "reduce_scatter")
        _check_given(self.pattern, "gather_dim", self.gather_dim, needed=joins)
        _check_given(self.pattern, "shard_dim", self.shard_dim, needed=cuts)

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        """`axis`, always as a tuple."""
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)

    def after(self, layout: Layout) -> Layout:
        """The layout that this step leaves, or an error that says why it cannot start from `layout`."""
        problem = why_not(self, layout)
        if problem:
            raise ValueError(f"cannot apply '{self}' to {layout.spec}: {problem}")
        dims, partial = move_axes(self, layout.spec.dims, layout.spec.partial)
        return layout.with_spec(ShardingSpec(dims, partial))

    def __call__(self, local: Tensor, layout: Layout) -> Tensor:
        """Run the step on this rank's block of a tensor that has `layout`. Gradients flow back through it."""
        check_block(layout, local)
        arguments = _dims_and_sizes(self, before=layout, after=self.after(layout))
        pattern = getattr(patterns, self.pattern.name.lower())  # such as patterns.gather_fwd_split_bwd
        result = pattern(local, layout.mesh[self.axes], **arguments)
        if self.gather_dim is not None:  # fused parts arrive as q0 k0 q1 k1, and must be q0 q1 k0 k1
            result = in_part_order(result, self.gather_dim, layout.cuts(self.gather_dim))
        return result

    def __str__(self) -> str:
        words = [self.pattern.forward]
        dims = _dims_of(self)
        if dims:
            words.append(" to ".join(f"dim {dim}" for dim in dims))
        if len(self.axes) == 1:
            words.append(f"over axis {self.axis}")
        else:
            words.append("over axes " + ",".join(str(axis) for axis in self.axes))
        return " ".join(words)

    def __repr__(self) -> str:
        text = f"{self.pattern}, axis={self.axis}"
        if self.gather_dim is not None:
            text += f", gather_dim={self.gather_dim}"
        if self.shard_dim is not None:
            text += f", shard_dim={self.shard_dim}"
        return f"CommSpec({text})"


def move_axes(step: CommSpec, dims: Dims, partial: Axes) -> tuple[Dims, Axes]:
    """What a step does to the two fields of a spec: its axes leave one job and take up another."""
    new_dims = list(dims)
    if step.gather_dim is not None:
        new_dims[step.gather_dim] = new_dims[step.gather_dim][: -len(step.axes)]
    if step.shard_dim is not None:
        new_dims[step.shard_dim] += step.axes
    if step.pattern.forward in ("zero", "pad"):  # they now owe a sum
        partial = tuple(sorted(partial + step.axes))
    elif partial:  # if they owed one, it has been taken
        partial = tuple(axis for axis in partial if axis not in step.axes)
    return tuple(new_dims), partial


def why_not(step: CommSpec, layout: Layout) -> str | None:
    """The reason why `step` cannot start from `layout`, or None if it can."""
    spec = layout.spec
    dims = _dims_of(step)
    if not step.axes or any(axis not in range(layout.mesh.ndim) for axis in step.axes):
        return f"the mesh's axes are numbered 0 to {layout.mesh.ndim - 1}"
    if any(dim not in range(-spec.ndim, spec.ndim) for dim in dims):
        return f"the tensor has {spec.ndim} dimension(s)"
    if len(dims) == 2 and dims[0] % spec.ndim == dims[1] % spec.ndim:
        return "gather_dim and shard_dim must differ"
    if step.shard_dim is not None and step.shard_dim % spec.ndim in explicit_dims(layout):
        return f"dimension {step.shard_dim} has explicit sizes or parts; gather it first"
    if step.gather_dim is not None:
        return _why_not_gather(step.axes, step.gather_dim, layout)

    takes_a_sum = step.pattern.forward in ("all_reduce", "reduce_scatter")
    for axis in step.axes:
        settles_its_sum = takes_a_sum and axis in spec.partial
        if axis in spec.axes and not settles_its_sum:
            return f"axis {axis} is in use"
    return None


def _why_not_gather(axes: Axes, dim: int, layout: Layout) -> str | None:
    splitting = layout.spec.dims[dim]
    if dim % layout.spec.ndim in repeated_dims(layout):
        return f"the blocks of dimension {dim} are repeated, and only `layout.gather` joins those"
    if splitting[-len(axes) :] != axes:
        return f"only the last axes that split dimension {dim} can leave it, and it has {list(splitting)}"
    if dim % layout.spec.ndim in explicit_dims(layout) and splitting != axes:
        return f"dimension {dim} has explicit sizes or parts, so gather all its axes at once"
    return None


def _dims_and_sizes(step: CommSpec, before: Layout, after: Layout) -> dict[str, int | list[int]]:
    """The pattern's keyword arguments: the dimensions that it joins and cuts, and the sizes of their blocks."""
    axis = before.mesh[step.axes]
    if step.gather_dim is not None and step.shard_dim is not None:
        return {
            "gather_dim": step.gather_dim,
            "gather_sizes": _sizes_along(axis, before, step.gather_dim),
            "shard_dim": step.shard_dim,
            "shard_sizes": _sizes_along(axis, after, step.shard_dim),
        }
    if step.gather_dim is not None:
        return {"dim": step.gather_dim, "sizes": _sizes_along(axis, before, step.gather_dim)}
    if step.shard_dim is not None:
        return {"dim": step.shard_dim, "sizes": _sizes_along(axis, after, step.shard_dim)}
    return {}


def _sizes_along(axis: Axis, layout: Layout, dim: int) -> list[int]:
    """The block sizes of this rank and its peers on `axis`. It splits `dim` last, so the blocks are neighbours."""
    own_block = layout.axis(dim).index
    first_block = own_block - own_block % axis.size
    return layout.block_sizes(dim)[first_block : first_block + axis.size]


def _dims_of(step: CommSpec) -> list[int]:
    return [dim for dim in (step.gather_dim, step.shard_dim) if dim is not None]


def _check_given(pattern: CommPattern, name: str, dim: int | None, *, needed: bool) -> None:
    if needed and dim is None:
        raise ValueError(f"{pattern.name} needs {name}=")
    if not needed and dim is not None:
        raise ValueError(f"{pattern.name} takes no {name}=")
