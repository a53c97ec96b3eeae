"""What is too large to plan within a minute or so."""

import math
from collections.abc import Sequence
from typing import Any

from ...comm import Mesh
from ...layers.machinery.attention_blocks import TILE

_MAX_DEVICES = 10**12
_MAX_MESHES = 10_000
_MAX_PARTS = 100_000  # layers, or heads
_MAX_BUILT = 10_000  # layers of a model that is built on the meta device
_MAX_CUT = 200_000  # layers times the depths of pipeline that training tries
_MAX_DEALT = 6_000_000  # layers times stages, over all of a decoder's pipelines
_MAX_TOKENS = 2**22  # in a dry run's microbatch, whose ids and routing are real
_MAX_RING = 1024  # ranks along "cp"
_MAX_BLOCKS = 8192  # of ring attention in a layer, each of which a dry run goes through
_MAX_DIGITS = 60  # of a count, so that a product of several still fits in a float


def limit_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count > 10**_MAX_DIGITS:
            raise ValueError(f"the planner takes {name} up to 1e{_MAX_DIGITS}: use a smaller number")
    if counts.get("devices", 1) > _MAX_DEVICES:
        raise ValueError("the planner takes up to 1e12 devices: use fewer")


def limit_model(config: Any) -> None:
    for name in "num_hidden_layers", "num_attention_heads":
        if getattr(config, name, 0) > _MAX_PARTS:
            raise ValueError(f"the planner takes {name} up to {_MAX_PARTS:,}: plan a smaller model")


def limit_built_layers(config: Any) -> None:
    for name in "num_hidden_layers", "num_decoder_layers", "decoder_layers":
        if (getattr(config, name, 0) or 0) > _MAX_BUILT:
            raise ValueError(f"the planner builds the model, of up to {_MAX_BUILT:,} layers: use fewer")


def limit_dry_tokens(tokens: int) -> None:
    if tokens > _MAX_TOKENS:
        raise ValueError(f"the planner takes up to {_MAX_TOKENS:,} tokens in a microbatch: use fewer")


def longest_row(cp: int, blocks: int = _MAX_BLOCKS) -> int:
    """A row of n tiles has n² / 2 causal blocks, and a ring shares them out."""
    if cp == 1:
        return _MAX_TOKENS
    return min(_MAX_TOKENS, TILE * math.isqrt(2 * blocks * cp))


def limit_ring(cp: int, length: int) -> None:
    if cp > _MAX_RING:
        raise ValueError(f"the planner takes cp up to {_MAX_RING:,}: use fewer ranks along it")
    if length > longest_row(cp):
        raise ValueError(
            f"with cp={cp} the planner takes rows of up to {longest_row(cp):,} tokens: use fewer, or a larger cp"
        )


def limit_growth(length: int, saved: int, saved_by_half: int) -> None:
    """The bytes that a row saves, and that half of it does. Uneven shares may add a little."""
    if saved > 2.002 * saved_by_half:
        raise ValueError(
            f"this model's activations grow faster than its rows, so use up to {length:,} tokens in a microbatch"
        )


def limit_meshes(count: int) -> None:
    if count > _MAX_MESHES:
        raise ValueError(
            f"these devices make over {_MAX_MESHES:,} meshes: plan a number with fewer divisors, or pass mesh="
        )


def limit_training(meshes: Sequence[Mesh], layers: int) -> None:
    if len(_depths(meshes, layers)) * layers > _MAX_CUT:
        raise ValueError(
            "this model and these devices make too many pipelines to price: plan fewer layers, or pass mesh="
        )


def limit_decoding(meshes: Sequence[Mesh], layers: int) -> None:
    if sum(_depths(meshes, layers)) * layers > _MAX_DEALT:
        raise ValueError(
            "this model and these devices make too deep pipelines to price: plan fewer of either"
        )


def _depths(meshes: Sequence[Mesh], layers: int) -> set[int]:
    return {mesh["pp"].size for mesh in meshes if mesh["pp"].size <= layers}
