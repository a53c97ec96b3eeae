"""A training step of a small GPT-NeoX, split along each axis in turn, against the whole model on the CPU."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...checkpoints.state import unwrapped
from ...comm import Mesh
from ...layers.batches import shard_batch
from ...pipeline.pipeline import Pipeline
from ...pipeline.schedule import Schedule
from ...policies.parallelize import parallelize
from ...policies.stages import split_stages
from ...sharding.placement import layout_of
from ...transport import world
from .machine import Machine, Wrong, compare

_TOLERANCE = 1e-4  # float32 sums in another order differ by about 1e-6
_VOCABULARY = 101


def step(machine: Machine) -> Iterator[str]:
    cluster = machine.ranks()
    for axis in "tp", "dp", "pp":
        error = max(cluster.run(_one_step, axis))
        yield f"{axis}={cluster.size}: the gradients are the CPU's, to {error:.0e}"


def _one_step(axis: str) -> float:
    size = world.world_size()
    sizes: dict[str, Any] = {axis: size}
    mesh = Mesh(**sizes)
    whole = _small_model(size)
    ids = torch.randint(_VOCABULARY, (2 * size, 16))
    model = copy.deepcopy(whole).to(world.device())
    _next_token_loss(whole(ids).logits, ids).backward()

    ids = ids.to(world.device())
    if axis == "pp":
        schedule = Schedule.one_f_one_b(size, 2 * size)
        model = split_stages(model, mesh, schedule=schedule)
        Pipeline(model, schedule, _next_token_loss).step(ids, target=ids)
    else:
        model = parallelize(model, mesh)
        model(**shard_batch({"input_ids": ids, "labels": ids}, mesh)).loss.backward()

    errors = []
    for name, parameter in unwrapped(model).named_parameters():
        if parameter.grad is None:
            raise Wrong(f"on {mesh}, {name} has no gradient")
        expected = layout_of(parameter).shard(whole.get_parameter(name).grad)
        errors.append(compare(f"on {mesh}, the gradient of {name}", parameter.grad, expected, _TOLERANCE))
    return max(errors)


def _small_model(ranks: int) -> Any:
    """The same on every rank, with a head and a layer for each."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "hidden_size": 32 * ranks,
        "intermediate_size": 64 * ranks,
        "vocab_size": _VOCABULARY,
    }
    config = GPTNeoXConfig(num_hidden_layers=ranks, num_attention_heads=ranks, use_cache=False, **sizes)
    return GPTNeoXForCausalLM(config)


def _next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
