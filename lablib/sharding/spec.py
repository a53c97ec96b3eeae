"""The notation: which mesh axes split each dimension of a tensor."""

import itertools
import re
from dataclasses import dataclass

from .machinery.spec_errors import repeated_axis_error, syntax_error

Axes = tuple[int, ...]  # mesh axes, by number
Dims = tuple[Axes, ...]  # for each dimension of a tensor, the axes that split it, outermost first

_DIMENSION = r"R|S[0-9]+"
_SPEC = rf"(?P<dims>(?:{_DIMENSION})*)(?:\+P(?P<partial>[0-9]+))?"


@dataclass(frozen=True, repr=False)
class ShardingSpec:
    """`S0R` splits the rows over mesh axis 0 and keeps the columns whole.

    `S01` splits over axis 0, then each block again over axis 1. `+P1` says that the ranks along
    axis 1 hold partial results, whose sum is still owed. Along any other axis, ranks hold copies.
    """

    dims: Dims
    partial: Axes = ()

    def __post_init__(self) -> None:
        # Equal specs must compare equal, even if one was given as lists or in another order.
        dims = tuple(map(tuple, self.dims))
        partial = tuple(sorted(self.partial))
        vars(self).update(dims=dims, partial=partial)  # a frozen dataclass refuses plain assignment
        axes = self.axes
        if len(set(axes)) < len(axes):
            raise repeated_axis_error(str(self))

    @classmethod
    def parse(cls, text: "str | ShardingSpec") -> "ShardingSpec":
        """Read the notation: "S01R+P2" has the dims ((0, 1), ()) and the partial axes (2,)."""
        if isinstance(text, ShardingSpec):
            return text
        if not isinstance(text, str):
            raise TypeError(f"a spec is a string such as 'S0R', not {text!r}")
        text = "".join(text.split())  # spaces mean nothing
        match = re.match(_SPEC, text)
        assert match  # at worst it matches no characters
        if match.end() < len(text):
            raise syntax_error(text, match.end())
        entries = re.findall(_DIMENSION, match["dims"])
        dims = tuple(_read_axes(entry[1:]) for entry in entries)
        partial = _read_axes(match["partial"] or "")
        return cls(dims, partial)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def axes(self) -> Axes:
        """Every mesh axis along which ranks hold different values."""
        splitting: Axes = ()
        for axes in self.dims:
            splitting += axes
        return splitting + self.partial

    def __str__(self) -> str:
        text = ""
        for axes in self.dims:
            text += f"S{_write_axes(axes)}" if axes else "R"
        if self.partial:
            text += f"+P{_write_axes(self.partial)}"
        return text

    def __repr__(self) -> str:
        return f"ShardingSpec.parse({str(self)!r})"


def _read_axes(digits: str) -> Axes:
    return tuple(map(int, digits))


def _write_axes(axes: Axes) -> str:
    return "".join(map(str, axes))


def all_specs(ndim: int, axes: int) -> list[str]:
    """Every spec of a tensor with `ndim` dimensions on a mesh with this many axes, the simplest first."""
    specs = set()
    jobs = [*range(ndim), "owes a sum", "holds copies"]  # a number is the dimension that the axis splits
    for job_of in itertools.product(jobs, repeat=axes):
        partial = tuple(axis for axis in range(axes) if job_of[axis] == "owes a sum")
        for order in itertools.permutations(range(axes)):  # S01 is not S10
            dims = []
            for dim in range(ndim):
                dims.append(tuple(axis for axis in order if job_of[axis] == dim))
            specs.add(str(ShardingSpec(tuple(dims), partial)))
    return sorted(specs, key=lambda spec: ("+" in spec, len(spec), spec))
