"""What one rank holds while it trains."""

from typing import Any, NamedTuple

import torch

from ..comm import Mesh
from ..pipeline.schedule import Schedule
from ..policies.parallelize import check_mesh
from .limits import check_config, check_counts
from .work import Shard, neox_training


class Memory(NamedTuple):
    """Modelled bytes."""

    weights: int
    gradients: int
    optimizer: int  # Adam's two moments, and in half precision a float32 copy of the weights
    activations: int  # what autograd saves, at the schedule's peak; in decoding, the KV cache


def training_memory(weights: int, activations: int, itemsize: int, dp: int, zero: int) -> Memory:
    # Half precision would lose small updates, so the optimiser works on three float32 numbers for each weight.
    optimizer, part = 2 * itemsize if itemsize >= 4 else 12, -(-weights // dp)
    return Memory(
        itemsize * (part if zero >= 3 else weights),
        itemsize * (part if zero >= 2 else weights),
        optimizer * (part if zero >= 1 else weights),
        activations,
    )


def estimate_memory(
    config: Any,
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
    tp, position, count = mesh["tp"], mesh["pp"].index_of(rank), len(schedule.placement)
    if config.model_type != "gpt_neox" or zero not in range(4) or len(schedule.rows) != mesh["pp"].size:
        raise ValueError(
            "this takes a GPT-NeoX config, a ZeRO stage from 0 to 3, and a schedule with a row per pp rank"
        )
    if tp.size > config.num_attention_heads or count > config.num_hidden_layers:
        raise ValueError(
            f"the model has only {config.num_attention_heads} heads and {config.num_hidden_layers} layers"
        )
    check_config(config)
    check_counts(tokens=tokens)
    stages = neox_training(config, Shard(tp.size, dtype.itemsize, tp.index_of(rank)), count, 1, tokens)
    mine = [stage for stage, home in zip(stages, schedule.placement) if home == position]
    weights = sum(stage.weights - stage.tied for stage in mine) + max(stage.tied for stage in mine)
    live = peak = 0
    for action in schedule.rows[position]:
        live += {"F": 1, "B": -1, "W": 0}[action.kind] * stages[action.stage].kept
        peak = max(peak, live)
    return training_memory(weights, peak, dtype.itemsize, mesh["dp"].size, zero)
