"""The arguments and the meshes that the planner refuses, and what it says when no mesh will do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from ...comm import Mesh
from ...comm.mesh import ROWS
from ...decoder.config import Config
from ...decoder.machinery.config_checks import check_split
from ...decoder.machinery.config_files import FAMILIES
from ...pipeline.schedule import Schedule
from ...policies.machinery.cuts import check_balance
from .limits import limit_counts, limit_dry_tokens, limit_model
from .outline import Outline, auto_class_for
from .recording import Pass, why_no_stages


def check_training(
    config: Any,
    devices: int,
    batch: int,
    each: Pass,
    zero: int,
    chunks: int,
    balance: str,
    dtype: torch.dtype,
) -> None:
    _check_language_model(config, "plan_training")
    sizes = {"microbatch": each.rows, "length": each.length, "target_length": each.target_length}
    _check_counts(devices=devices, batch=batch, chunks=chunks, **sizes)
    limit_dry_tokens(each.rows * max(each.length, each.target_length))
    for name in "recompute", "sequence_parallel":
        if getattr(each, name) not in (True, False):
            raise ValueError(f"{name} is True or False, not {getattr(each, name)!r}")
    _check_zero(zero)
    check_balance(balance, None)
    _check_dtype(dtype)


def check_decoding(config: Any, dtype: torch.dtype, **counts: int) -> None:
    family = getattr(config, "model_type", None)
    if family not in FAMILIES:
        raise ValueError(
            f"the decoder takes a transformers config of type {', '.join(FAMILIES)}, "
            f"not {family or type(config).__name__}"
        )
    _check_counts(**counts)
    _check_dtype(dtype)
    limit_model(config)


def check_estimate(
    config: Any, mesh: Mesh, schedule: Schedule, zero: int, tokens: int, dtype: torch.dtype
) -> None:
    _check_language_model(config, "estimate_memory")
    _check_zero(zero)
    _check_counts(tokens=int(tokens) if isinstance(tokens, Integral) else tokens)
    _check_dtype(dtype)
    if len(schedule.rows) != mesh["pp"].size:
        raise ValueError(f"the schedule needs a row per pp rank, and has {len(schedule.rows)} for {mesh}")


def _check_language_model(config: Any, who: str) -> None:
    if auto_class_for(config) is None:
        raise ValueError(
            f"{who} takes the config of one of transformers' language models, not a {type(config).__name__}. "
            "For any other model, use dry_run and replay."
        )


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} is a whole number from 1 up, not {count!r}")
    limit_counts(**counts)


def _check_zero(zero: int) -> None:
    """Unlike `parallelize`, the planner has always taken False and True for stages 0 and 1."""
    if zero not in range(4):
        raise ValueError(f"zero is a ZeRO stage from 0 to 3, not {zero!r}")


def _check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype is a torch.dtype, such as torch.bfloat16, not {dtype!r}")


def check_pass(outline: Outline, each: Pass) -> None:
    if each.recompute and not outline.model.supports_gradient_checkpointing:
        raise ValueError(
            f"a {type(outline.model).__name__} cannot recompute its layers: leave out recompute=True"
        )


def check_stages(outline: Outline, stages: int) -> None:
    if stages > outline.layers + 1:  # a head may have a stage to itself
        raise ValueError(f"{outline.layers} layers cannot make {stages} stages")
    if stages > 1 and why_no_stages(outline):
        raise ValueError(why_no_stages(outline))


def check_training_mesh(outline: Outline, mesh: Mesh, batch: int, microbatch: int, chunks: int) -> None:
    """What can be seen without a dry run."""
    config = outline.model.config.get_text_config()
    most = getattr(config, "num_attention_heads", None) or config.hidden_size
    if mesh["tp"].size > most:
        raise ValueError(f"tp can be {most} at most, or a rank would have no head")
    if mesh["pp"].size * chunks > outline.layers:
        raise ValueError(f"there can be {outline.layers} stages at most, or one would have no layer")
    if mesh[ROWS].size * microbatch > batch:
        raise ValueError(
            f"each replica needs a microbatch, and the batch has {batch // microbatch:,}: "
            "use a larger batch or fewer devices"
        )
    check_stages(outline, mesh["pp"].size)


def check_decoding_mesh(config: Config, mesh: Mesh) -> None:
    if mesh["dp", "pp", "tp"].size != mesh.size:
        raise ValueError(f"the decoder has no use for the ep or cp of {mesh}: use dp, pp and tp")
    replica = Mesh(pp=mesh["pp"].size, tp=mesh["tp"].size)
    check_split(replica, config.layers, config.heads, config.inner, config.vocabulary)


def check_some_plan_fits(peaks: Sequence[int], memory: float, dropped: Mapping[Any, str]) -> None:
    """`peaks` has the bytes on each plan's fullest rank, and `dropped` the reasons for the other meshes."""
    if not peaks:
        reasons = [reason for reason, _ in Counter(dropped.values()).most_common(4)]
        raise ValueError("no mesh can run this:\n- " + "\n- ".join(reasons))
    if min(peaks) > memory:
        raise ValueError(
            f"no mesh fits: the leanest needs {min(peaks) / 1e9:,.3g} GB a rank, and a device has "
            f"{memory / 1e9:,.3g} GB. Use more devices, or fewer or shorter rows at a time."
        )
