"""A mesh arranges ranks in a grid. An axis is one direction of it: the ranks that talk to each other."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from ..transport import world
from ..transport.torch_internals import eager
from .links import LINKS

_ROLES = ("dp", "pp", "tp")
MAX_LISTED = 1 << 22  # entries in a list that has one for each rank of an axis
_DEFAULT_ALPHA, _DEFAULT_BETA = 1e-5, 1e-10  # a round-figure link: 10 microseconds, 10 GB/s


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """A grid of ranks, counted with the last axis fastest: `Mesh((2, 4))` or `Mesh(dp=2, tp=4)`.

    It is a plain value and needs no ranks. `alpha` (seconds per message) and `beta` (seconds
    per byte) describe the link along each axis: one number, or one per axis. `links` takes
    both from presets, such as "nvlink".
    """

    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    alpha: tuple[float, ...]
    beta: tuple[float, ...]

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        *,
        names: Sequence[str] | None = None,
        alpha: float | Sequence[float] | None = None,
        beta: float | Sequence[float] | None = None,
        links: str | Sequence[str] | None = None,
        **sizes: int,
    ) -> None:
        if unknown := [name for name in sizes if name not in _ROLES]:
            raise TypeError(
                f"Mesh takes dp=, pp= and tp=, not {unknown[0]}=; or write Mesh(shape, names=...)"
            )
        if sizes and (shape is not None or names is not None):
            raise TypeError("give a Mesh either a shape (and names) or dp=, pp= and tp=, not both")
        if sizes:
            shape, names = tuple(sizes.values()), tuple(sizes)
        given = shape if isinstance(shape, Sequence) else [1 if shape is None else shape]
        dims = tuple(itertools.islice(given, 11))
        if not 1 <= len(dims) <= 10 or not all(hasattr(n, "__index__") and n >= 1 for n in dims):
            raise ValueError(f"a mesh has 1 to 10 axes, each a whole number of ranks from 1 up; got {dims}")
        if names is not None:
            names = (names,) if isinstance(names, str) else tuple(names)
            if len(set(names)) != len(dims) or len(names) != len(dims):
                raise ValueError(f"a mesh of shape {dims} needs {len(dims)} distinct names; got {names}")
        if links is not None:
            alpha, beta = _preset(links, len(dims), overridden=alpha is not None or beta is not None)
        vars(self).update(
            shape=tuple(map(operator.index, dims)),
            names=names,
            alpha=_per_axis("alpha", _DEFAULT_ALPHA if alpha is None else alpha, len(dims)),
            beta=_per_axis("beta", _DEFAULT_BETA if beta is None else beta, len(dims)),
        )

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def coords(self, rank: int | None = None) -> tuple[int, ...]:
        """Where `rank` (by default, this one) sits in the grid."""
        rank = self._here() if rank is None else rank
        if not 0 <= rank < self.size:
            ranks = f"ranks 0-{self.size - 1}" if self.size > 1 else "rank 0"
            raise IndexError(f"{self} has {ranks}, so no rank {rank}")
        return tuple(rank // self._stride(dim) % n for dim, n in enumerate(self.shape))

    def link(self, axis: int, op: str, nbytes: float = math.inf) -> tuple[float, float]:
        """alpha and beta of one axis. On a calibrated mesh they depend on the collective, and on its size."""
        return self.alpha[axis], self.beta[axis]

    def to_device_mesh(self) -> Any:
        """The same grid as torch's DeviceMesh. Every rank must call it, because it makes process groups."""
        from torch.distributed.device_mesh import init_device_mesh

        world.join()
        if not torch.distributed.is_initialized() or self.size != world.world_size():
            raise ValueError(f"a DeviceMesh needs live ranks: call this on all of a Cluster({self.size})")
        return init_device_mesh(world.device().type, self.shape, mesh_dim_names=self.names)

    @staticmethod
    def from_device_mesh(device_mesh: Any) -> "Mesh":
        if (ranks := device_mesh.mesh).flatten().tolist() != list(range(ranks.numel())):
            raise ValueError(f"a Mesh counts its ranks in order from 0, and this one holds {ranks.tolist()}")
        return Mesh(tuple(ranks.shape), names=device_mesh.mesh_dim_names)

    def _stride(self, dim: int) -> int:
        return math.prod(self.shape[dim + 1 :])

    def _here(self) -> int:
        if self.size == 1:  # each rank is a whole mesh of its own
            return 0
        if self.size != world.world_size():
            raise ValueError(
                f"{self} has {self.size} ranks, but this code runs on {world.world_size()}. "
                f"Run it on a Cluster({self.size}), with %%ranks or cluster.run, or change the mesh."
            )
        return world.rank()

    def __getitem__(self, key: int | str | tuple[int | str, ...]) -> "Axis":
        """One axis by number or name, or several merged into one: `mesh["dp", "tp"]`."""
        dims = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, int) and -self.ndim <= part < self.ndim:
                dims.append(part % self.ndim)
            elif self.names and part in self.names:
                dims.append(self.names.index(part))
            elif part not in _ROLES:  # a role that the mesh leaves out has size 1
                error = IndexError if isinstance(part, int) else KeyError
                raise error(f"{self} has no axis {part!r}; it has {list(self.names or range(self.ndim))}")
        if len(set(dims)) != len(dims):
            raise ValueError(f"mesh[{key!r}] names an axis twice")
        return Axis(self, tuple(dims))

    def __repr__(self) -> str:
        if self.names and set(self.names) <= set(_ROLES):
            parts = [f"{name}={n}" for name, n in zip(self.names, self.shape)]
        else:
            parts = [str(self.shape)] + ([f"names={self.names}"] if self.names else [])
        if {*self.alpha} != {_DEFAULT_ALPHA} or {*self.beta} != {_DEFAULT_BETA}:
            for name, values in ("alpha", self.alpha), ("beta", self.beta):
                parts.append(f"{name}={tuple(float(f'{v:.3g}') for v in values)}")
        return f"Mesh({', '.join(parts)})"


def _preset(links: str | Sequence[str], ndim: int, overridden: bool) -> tuple[list[float], list[float]]:
    names = [links] * ndim if isinstance(links, str) else list(links)
    if overridden or len(names) != ndim or not set(names) <= set(LINKS):
        raise ValueError(
            f"links replaces alpha and beta: one of {list(LINKS)}, or one per axis; got {links!r}"
        )
    return [LINKS[name].alpha for name in names], [LINKS[name].beta for name in names]


def _per_axis(name: str, given: float | Sequence[float], ndim: int) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, Sequence) else (given,) * ndim
    if len(values) != ndim or not all(isinstance(v, Real) and 0 <= v < math.inf for v in values):
        raise ValueError(f"{name} is one number from 0 up, or one for each of the {ndim} axes; got {given}")
    return tuple(map(float, values))


@dataclass(frozen=True, repr=False)
class Axis:
    """The ranks that differ only along `dims` of a mesh. It holds no connection, so it cannot go stale."""

    mesh: Mesh
    dims: tuple[int, ...]

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.mesh.shape[dim] for dim in self.dims)

    @property
    @eager
    def index(self) -> int:
        """This rank's position along the axis."""
        return self.ranks.index(world.rank())

    @property
    @eager
    def ranks(self) -> tuple[int, ...]:
        """This rank and its peers along the axis, in order."""
        if (where := world.position()) not in self._known:  # every message asks
            self._known[where] = (where[0],) if self.mesh.size == 1 else self.ranks_of(self.mesh._here())
        return self._known[where]

    @functools.cached_property
    def _known(self) -> dict[tuple[int, int], tuple[int, ...]]:
        return {}

    def index_of(self, rank: int) -> int:
        coords, index = self.mesh.coords(rank), 0
        for dim in self.dims:
            index = index * self.mesh.shape[dim] + coords[dim]
        return index

    def ranks_of(self, rank: int) -> tuple[int, ...]:
        mesh = self.mesh
        here = mesh.coords(rank)
        check_listable(math.prod(mesh.shape[dim] for dim in self.dims), "ranks")
        ranks = [rank - sum(here[dim] * mesh._stride(dim) for dim in self.dims)]
        for dim in self.dims:
            stride = mesh._stride(dim)
            ranks = [first + i * stride for first in ranks for i in range(mesh.shape[dim])]
        return tuple(ranks)

    def __repr__(self) -> str:
        keys = [repr(self.mesh.names[dim] if self.mesh.names else dim) for dim in self.dims]
        return f"{self.mesh}[{', '.join(keys) or '()'}]"


@dataclass(frozen=True, repr=False)
class Subset(Axis):
    """Some positions of an axis, such as the two stages that share an embedding."""

    positions: tuple[int, ...]

    @functools.cached_property
    def size(self) -> int:
        return len(self.positions)

    def index_of(self, rank: int) -> int:
        return self.positions.index(super().index_of(rank))

    def ranks_of(self, rank: int) -> tuple[int, ...]:
        everyone = super().ranks_of(rank)
        return tuple(everyone[position] for position in self.positions)


def all_ranks(mesh: Mesh) -> Axis:
    """The whole mesh as one axis."""
    return mesh[tuple(range(mesh.ndim))]


def check_listable(count: int, what: str) -> None:
    if count > MAX_LISTED:
        raise ValueError(
            f"this needs a list of {count:,} {what}, and the limit is {MAX_LISTED:,}: ask for fewer. "
            "Sizes, positions, local shapes and costs work on a mesh of any size."
        )


def check_axis(axis: Axis) -> Axis:
    if not isinstance(axis, Axis):
        raise TypeError(f"expected one axis of a mesh, such as mesh[0] or mesh['tp']; got {axis!r}")
    return axis
