"""What one rank holds while it trains."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import Mesh
from ..pipeline.schedule import Schedule
from ..policies.machinery.checks import check_mesh
from .machinery.checks import check_estimate
from .neox import neox_training
from .work import Rank, Work, divide_up

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Memory(NamedTuple):
    """Modelled bytes."""

    weights: int
    gradients: int
    optimizer: int  # Adam's two moments, and in half precision a float32 copy of the weights
    activations: int  # what autograd saves, at the schedule's peak; in decoding, the KV cache


def training_memory(weights: int, activations: int, itemsize: int, dp: int, zero: int) -> Memory:
    """`weights` is a count, and `activations` is in bytes. Each ZeRO stage splits one more thing over "dp"."""
    # Half precision would lose small updates, so there Adam keeps three float32 numbers for each weight.
    optimizer_bytes = 2 * itemsize if itemsize >= 4 else 3 * 4
    split = divide_up(weights, dp)
    return Memory(
        weights=itemsize * (split if zero >= 3 else weights),
        gradients=itemsize * (split if zero >= 2 else weights),
        optimizer=optimizer_bytes * (split if zero >= 1 else weights),
        activations=activations,
    )


def estimate_memory(
    config: "PreTrainedConfig",
    mesh: Mesh,
    *,
    rank: int = 0,
    tokens: int,
    schedule: Schedule | None = None,
    dtype: torch.dtype = torch.float32,
    zero: int = 0,
) -> Memory:
    """For a GPT-NeoX under `split_stages(..., gather_logits=False)`, with fused attention and no dropout.

    tokens: in one microbatch. Without a schedule, there is one microbatch.
    zero: the ZeRO stage, which also splits over "dp" the optimiser (1), the gradients (2) and the weights (3).
    """
    check_mesh(mesh, "estimate_memory", ("dp", "tp", "pp"))
    schedule = schedule or Schedule.gpipe(mesh["pp"].size, 1)
    pp_index = mesh["pp"].index_of(rank)
    check_estimate(config, mesh, schedule, tokens, zero)

    tp_rank = Rank(mesh["tp"].size, dtype.itemsize, mesh["tp"].index_of(rank))
    stages = neox_training(config, tp_rank, pp=len(schedule.placement), rows=1, length=tokens)
    own_stages = [stage for stage, place in zip(stages, schedule.placement) if place == pp_index]
    untied = sum(stage.weights - stage.tied for stage in own_stages)
    tied = max(stage.tied for stage in own_stages)  # held once, even if two of this rank's stages use it
    activations = _peak_activations(stages, schedule, pp_index)
    return training_memory(untied + tied, activations, dtype.itemsize, mesh["dp"].size, zero)


def _peak_activations(stages: list[Work], schedule: Schedule, pp_index: int) -> int:
    """A forward pass saves its activations, and they stay until its backward pass."""
    held = 0
    peak = 0
    for action in schedule.rows[pp_index]:
        if action.kind == "F":
            held += stages[action.stage].kept
        elif action.kind == "B":
            held -= stages[action.stage].kept
        peak = max(peak, held)
    return peak
