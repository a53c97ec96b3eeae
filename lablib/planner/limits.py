"""What is too large to plan within a few seconds."""

from collections.abc import Sequence
from typing import Any

MAX_WORK = 600_000  # microbatches that pass a stage, in the simulations of all meshes
_PER_STAGE = 10  # counting a stage's weights and messages takes as long as so many of those
_MAX_PARTS = 100_000  # layers, or heads
_MAX_DIGITS = 60  # of a count, so that a product of several still fits in a float


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count > 10**_MAX_DIGITS:
            raise ValueError(f"the planner takes {name} up to 1e{_MAX_DIGITS}: use a smaller number")


def check_config(config: Any) -> None:
    for name in "num_hidden_layers", "num_decoder_layers", "num_attention_heads":
        if getattr(config, name, 0) > _MAX_PARTS:
            raise ValueError(f"the planner takes {name} up to {_MAX_PARTS:,}: plan a smaller model")


def check_work(pipelines: Sequence[tuple[int, int]]) -> None:
    """For each mesh: its stages, and the microbatches to simulate."""
    if sum(stages * (microbatches + _PER_STAGE) for stages, microbatches in pipelines) > MAX_WORK:
        raise ValueError(
            "this model and these devices make too many or too deep pipelines to price. "
            "Plan fewer layers, or a number of devices with fewer divisors."
        )
