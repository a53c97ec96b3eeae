"""The arguments that the planner refuses, and what it says when no mesh will do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...comm import LINKS, Mesh
from ...pipeline.schedule import Schedule
from .limits import limit_counts, limit_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def check_job(config: "PreTrainedConfig", families: tuple[str, ...], **counts: int) -> None:
    family = getattr(config, "model_type", None)
    if family not in families:
        raise ValueError(
            f"this takes a transformers config of type {' or '.join(families)}, not {family or type(config).__name__}"
        )
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} is a whole number from 1 up, not {count!r}")
    limit_counts(**counts)
    limit_model(config)


def check_zero(zero: int) -> None:
    if zero not in (0, 1):
        raise ValueError(
            f"the planner prices ZeRO stages 0 and 1, not {zero!r}; estimate_memory sizes all four"
        )


def check_some_plan_fits(peaks: Sequence[int], memory: float) -> None:
    """`peaks` has the bytes on each plan's fullest rank."""
    if not peaks:
        raise ValueError(
            "each replica needs a microbatch, and no mesh has so few replicas: use a larger batch or fewer devices"
        )
    if min(peaks) > memory:
        raise ValueError(
            f"no mesh fits: the leanest needs {min(peaks) / 1e9:,.3g} GB a rank, and a device has "
            f"{memory / 1e9:,.3g} GB. Use more devices, or fewer or shorter rows at a time."
        )


def check_estimate(
    config: "PreTrainedConfig", mesh: Mesh, schedule: Schedule, tokens: int, zero: int
) -> None:
    if config.model_type != "gpt_neox" or zero not in range(4) or len(schedule.rows) != mesh["pp"].size:
        raise ValueError(
            "this takes a GPT-NeoX config, a ZeRO stage from 0 to 3, and a schedule with a row per pp rank"
        )
    if mesh["tp"].size > config.num_attention_heads or len(schedule.placement) > config.num_hidden_layers:
        raise ValueError(
            f"the model has only {config.num_attention_heads} heads and {config.num_hidden_layers} layers"
        )
    limit_model(config)
    limit_counts(tokens=tokens)


def check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} is a positive number, not {value!r}")


def check_link(link: object) -> None:
    is_preset = isinstance(link, str) and link in LINKS
    is_pair = isinstance(link, tuple) and len(link) == 2
    if not (is_preset or is_pair):
        raise ValueError(f"a link is one of {list(LINKS)}, or (alpha, beta); got {link!r}")
