"""What is too large to plan within a minute or so."""

from collections.abc import Sequence
from typing import Any

from ...comm import Mesh

_MAX_DEVICES = 10**12
_MAX_MESHES = 10_000
_MAX_PARTS = 100_000  # layers, or heads
_MAX_BUILT = 10_000  # layers of a model that is built on the meta device
_MAX_CUT = 200_000  # layers times the depths of pipeline that training tries
_MAX_DEALT = 6_000_000  # layers times stages, over all of a decoder's pipelines
MAX_TOKENS = 2**22  # in a dry run's microbatch, whose ids and routing are real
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
    if tokens > MAX_TOKENS:
        raise ValueError(f"the planner takes up to {MAX_TOKENS:,} tokens in a microbatch: use fewer")


def limit_meshes(count: int) -> None:
    if count > _MAX_MESHES:
        raise ValueError(
            f"these devices make over {_MAX_MESHES:,} meshes: plan a number with fewer divisors, or pass mesh="
        )


def limit_training(meshes: Sequence[Mesh], layers: int) -> None:
    depths = {mesh["pp"].size for mesh in meshes if mesh["pp"].size <= layers}
    if len(depths) * layers > _MAX_CUT:
        raise ValueError(
            "this model and these devices make too many pipelines to price: plan fewer layers, or pass mesh="
        )


def limit_decoding(meshes: Sequence[Mesh], layers: int) -> None:
    if sum(pp * layers for pp in {mesh["pp"].size for mesh in meshes} if pp <= layers) > _MAX_DEALT:
        raise ValueError(
            "this model and these devices make too deep pipelines to price: plan fewer of either"
        )
