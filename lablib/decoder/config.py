"""A GPT-NeoX's sizes, and which part of it each rank gets. Plain data: no weights and no ranks."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..comm import Mesh
from ..sharding.layout import deal

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


class Share(NamedTuple):
    """What one rank holds."""

    layers: range
    heads: range
    inner: range  # the MLP's features
    vocabulary: range  # rows of the embedding on the first stage, and of the head on the last


@dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    heads: int
    head_size: int
    inner: int
    vocabulary: int
    rotary: int  # how many features of each query and key are turned
    rotary_base: float = 10000.0
    parallel_residual: bool = True
    activation: str = "gelu"
    eps: float = 1e-5
    context: int | None = None  # the most tokens in a row, if the checkpoint says
    start_token: int | None = None
    end_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in "layers", "heads", "head_size", "inner", "vocabulary":
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} is a whole number from 1 up, not {value!r}")

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def stages(self, count: int) -> list[range]:
        """Each stage's layers, such that the busiest reads as few bytes per token as it can.

        The last stage reads the whole head as well. The first reads just one row of the embedding.
        """
        layer, head = self.width * (4 * self.width + 2 * self.inner), self.width * self.vocabulary
        sizes, loads = [1] * count, [0] * (count - 1) + [head]
        for _ in range(self.layers - count):
            sizes[min(range(count), key=lambda stage: sizes[stage] * layer + loads[stage])] += 1
        return _runs(sizes)

    def share(self, mesh: Mesh, rank: int | None = None) -> Share:
        """The part that `rank` (by default, this one) holds."""
        tp, pp = mesh["tp"], mesh["pp"]
        if tp.size * pp.size != mesh.size:
            raise ValueError(
                f"a decoder splits over 'tp' and 'pp' only, not {mesh}: use Mesh(pp=..., tp=...)"
            )
        if tp.size > (most := min(self.heads, self.inner, self.vocabulary)):
            raise ValueError(
                f"{self.heads} heads cannot be split over {tp.size} ranks: use tp from 1 to {most}"
            )
        if pp.size > self.layers:
            raise ValueError(
                f"{self.layers} layers do not make {pp.size} stages: use pp from 1 to {self.layers}"
            )
        stage, part = (pp.index, tp.index) if rank is None else (pp.index_of(rank), tp.index_of(rank))
        parts = (_runs(deal(n, tp.size))[part] for n in (self.heads, self.inner, self.vocabulary))
        return Share(self.stages(pp.size)[stage], *parts)


def _runs(sizes: list[int] | tuple[int, ...]) -> list[range]:
    return [range(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
