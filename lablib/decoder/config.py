"""A GPT-NeoX's sizes, and which part of it each rank gets. Plain data: no weights and no ranks."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..comm import Mesh
from ..sharding.layout import Layout, even_sizes
from .machinery.config_checks import check_sizes, check_split

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")

# How the "tp" ranks split each weight: its spec, and what they deal out among them. A matrix is [out, in].
# All other weights (the norms, and the biases of the row-parallel layers) are whole.
SPLITS = {
    "embed_in.weight": ("S0R", "vocabulary"),
    "attention.query_key_value.weight": ("S0R", "heads"),  # column-parallel. Its rows go head by head
    "attention.query_key_value.bias": ("S0", "heads"),
    "attention.dense.weight": ("RS0", "heads"),  # row-parallel
    "mlp.dense_h_to_4h.weight": ("S0R", "inner"),  # column-parallel
    "mlp.dense_h_to_4h.bias": ("S0", "inner"),
    "mlp.dense_4h_to_h.weight": ("RS0", "inner"),  # row-parallel
    "embed_out.weight": ("S0R", "vocabulary"),
}


class Share(NamedTuple):
    """A summary of what one rank holds: its stage's layers, and its blocks of the weights' layouts."""

    layers: range
    heads: range
    inner: range  # the MLP's features
    vocabulary: range  # rows of the embedding on the first stage, and of the head on the last


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and settings of a GPT-NeoX."""

    layers: int
    heads: int
    head_size: int
    inner: int  # the MLP's features
    vocabulary: int
    rotary: int  # how many features of each query and key are rotated
    rotary_base: float = 10000.0
    parallel_residual: bool = True
    activation: str = "gelu"
    eps: float = 1e-5
    context: int | None = None  # the most tokens in a row, if the checkpoint says
    start_token: int | None = None
    end_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_sizes(
            layers=self.layers,
            heads=self.heads,
            head_size=self.head_size,
            inner=self.inner,
            vocabulary=self.vocabulary,
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def layout(self, name: str, tp: int) -> Layout:
        """How `tp` ranks split the weight called `name`."""
        mesh = Mesh(tp=tp)
        shape = self.shape(name)
        name = _within_layer(name)
        if name not in SPLITS:
            return Layout(mesh, "R" * len(shape), shape)
        spec, unit = SPLITS[name]
        dim = 0 if spec.startswith("S") else 1
        units = getattr(self, unit)
        unit_length = shape[dim] // units  # a head has many rows, and they must stay on one rank
        sizes = [count * unit_length for count in even_sizes(units, tp)]
        return Layout(mesh, spec, shape, sizes={dim: sizes})

    def stages(self, count: int) -> list[range]:
        """Each stage's layers, such that the busiest reads as few bytes per token as it can.

        The last stage reads the whole head as well. The first reads just one row of the embedding.
        """
        layer_weights = self.width * (4 * self.width + 2 * self.inner)
        head_weights = self.width * self.vocabulary
        sizes = [1] * count  # every stage needs a layer
        loads = [layer_weights] * count
        loads[-1] += head_weights
        for _ in range(self.layers - count):  # each of the others goes to the stage that reads least so far
            lightest = loads.index(min(loads))
            sizes[lightest] += 1
            loads[lightest] += layer_weights

        stages = []
        start = 0
        for size in sizes:
            stages.append(range(start, start + size))
            start += size
        return stages

    def share(self, mesh: Mesh, rank: int | None = None) -> Share:
        """The part that `rank` (by default, this one) holds."""
        check_split(mesh, self.layers, self.heads, self.inner, self.vocabulary)
        pp = mesh["pp"]
        tp = mesh["tp"]
        stage = pp.index if rank is None else pp.index_of(rank)
        position = tp.index if rank is None else tp.index_of(rank)

        def own_rows(name: str) -> range:
            row_ranges = self.layout(name, tp.size).ranges(position)[0]
            return row_ranges[0]  # only a weight with fused parts would have more than one

        qkv_rows = own_rows("attention.query_key_value.weight")
        rows_per_head = 3 * self.head_size
        return Share(
            layers=self.stages(pp.size)[stage],
            heads=range(qkv_rows.start // rows_per_head, qkv_rows.stop // rows_per_head),
            inner=own_rows("mlp.dense_h_to_4h.weight"),
            vocabulary=own_rows("embed_in.weight"),
        )

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the whole weight called `name`."""
        shapes = self._end_shapes() | self._layer_shapes()
        return shapes[_within_layer(name)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's name and shape."""
        shapes = self._end_shapes()
        for layer in range(self.layers):
            for name, shape in self._layer_shapes().items():
                shapes[f"layers.{layer}.{name}"] = shape
        return shapes

    def _end_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights before and after the layers."""
        return {
            "embed_in.weight": (self.vocabulary, self.width),
            "embed_out.weight": (self.vocabulary, self.width),
            "final_layer_norm.weight": (self.width,),
            "final_layer_norm.bias": (self.width,),
        }

    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        modules = {
            "input_layernorm": (self.width,),
            "post_attention_layernorm": (self.width,),
            "attention.query_key_value": (3 * self.width, self.width),
            "attention.dense": (self.width, self.width),
            "mlp.dense_h_to_4h": (self.inner, self.width),
            "mlp.dense_4h_to_h": (self.width, self.inner),
        }
        shapes = {}
        for module, shape in modules.items():
            shapes[f"{module}.weight"] = shape
            shapes[f"{module}.bias"] = shape[:1]
        return shapes


def _within_layer(name: str) -> str:
    """All layers are alike, so "layers.3.attention.dense.weight" is looked up as "attention.dense.weight"."""
    return re.sub(r"^layers\.\d+\.", "", name)
