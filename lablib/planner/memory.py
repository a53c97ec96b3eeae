"""What one rank holds while it trains."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import Axis, Mesh
from ..comm.mesh import REPLICAS
from ..pipeline.schedule import Schedule
from ..policies.machinery.checks import check_mesh
from ..policies.machinery.cuts import check_balance
from ..sharding.layout import Layout
from .machinery.checks import check_estimate, check_pass, check_stages
from .machinery.dealing import Load, Stage, deal
from .machinery.limits import limit_growth, longest_row
from .machinery.outline import outline_of
from .machinery.recording import Pass, Recording, Weight, record

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_QUICK_BLOCKS = 512  # of ring attention, which a dry run goes through in seconds


class Memory(NamedTuple):
    """Modelled bytes."""

    weights: int
    gradients: int
    optimizer: int  # Adam's two moments, and in half precision a float32 copy of the weights
    activations: int  # what autograd saves, at the schedule's peak; in decoding, the KV cache


def estimate_memory(
    config: "PreTrainedConfig",
    mesh: Mesh,
    *,
    rank: int = 0,
    tokens: int,
    schedule: Schedule | None = None,
    dtype: torch.dtype = torch.float32,
    zero: int = 0,
    sequence_parallel: bool = False,
    balance: str = "layers",
    recompute: bool = False,
) -> Memory:
    """For a language model under `split_stages(..., gather_logits=False)`, with no dropout. It needs no ranks.

    tokens: in one microbatch, before "cp" shares them out. Without a schedule, there is one microbatch.
    zero: the ZeRO stage, which splits over the replicas the optimiser (1), the gradients (2) and the weights (3).
    sequence_parallel, balance: as in `split_stages`.
    recompute: each layer keeps only its input, as after `model.gradient_checkpointing_enable()`.
    """
    check_mesh(mesh, "estimate_memory", ("dp", "ep", "pp", "cp", "tp"))
    check_balance(balance, None)
    schedule = schedule or Schedule.gpipe(mesh["pp"].size, 1)
    position = mesh["pp"].index_of(rank)
    check_estimate(config, mesh, schedule, zero, tokens, dtype)

    # The model's own code says how its weights are split, and what its layers save.
    outline = outline_of(config, dtype)
    length = min(int(tokens), longest_row(mesh["cp"].size, _QUICK_BLOCKS))
    each = Pass(1, length, length, bool(recompute), bool(sequence_parallel))
    check_pass(outline, each)
    check_stages(outline, len(schedule.placement))
    load = deal(outline, schedule.placement, balance)[position]
    recording = record(outline, mesh, each, rank)
    activations = _most_saved(recording, load, schedule, position)
    if tokens > length:  # too long to dry-run, so scale it up
        halved = record(outline, mesh, each._replace(length=length // 2, target_length=length // 2), rank)
        limit_growth(length, activations, _most_saved(halved, load, schedule, position))
        activations = activations * int(tokens) // length
    return state_of(load, recording, mesh, zero, rank)._replace(activations=activations)


def _most_saved(recording: Recording, load: Load, schedule: Schedule, position: int) -> int:
    """A forward pass saves its activations, and they stay until its backward pass."""
    own = [stage for stage, place in enumerate(schedule.placement) if place == position]
    needs = {number: activations_of(stage, recording) for number, stage in zip(own, load.stages)}
    held = 0
    peak = 0
    for action in schedule.rows[position]:
        if action.kind == "F":
            held += needs[action.stage].kept
        elif action.kind == "B":
            peak = max(peak, held + needs[action.stage].recomputed)
            held -= needs[action.stage].kept
    return peak


def state_of(load: Load, recording: Recording, mesh: Mesh, zero: int, rank: int = 0) -> Memory:
    """A rank's weights, gradients and optimiser. Each ZeRO stage leaves it only its share of one more."""
    weights = 0
    gradients = 0
    optimizer = 0
    for name, count in load.weights:
        weight = recording.weights[name]
        block = count * weight.numbers
        share = count * share_of(weight, mesh, rank) if zero else block
        weights += weight.itemsize * (share if zero >= 3 else block)
        if weight.trained:
            gradients += weight.itemsize * (share if zero >= 2 else block)
            # Half precision would lose small updates, so there Adam keeps three float32 numbers for each weight.
            optimizer += share * (2 * weight.itemsize if weight.itemsize >= 4 else 3 * 4)
    return Memory(weights, gradients, optimizer, activations=0)


def replicas_of(weight: Weight, mesh: Mesh) -> Axis:
    """The ranks that compute with the same block of it."""
    return mesh["dp", "cp"] if weight.is_expert else mesh[REPLICAS]


@functools.lru_cache(maxsize=4096)
def share_of(weight: Weight, mesh: Mesh, rank: int = 0) -> int:
    """The numbers that ZeRO leaves to `rank`. It cuts the first dimension that is whole, and long enough."""
    replicas = replicas_of(weight, mesh)
    for length in weight.whole_dims:
        if length >= replicas.size:
            (own,) = Layout(Mesh(replicas.size), "S0", (length,)).local_shape(replicas.index_of(rank))
            return weight.numbers // length * own
    return weight.numbers


class Activations(NamedTuple):
    """A stage's bytes for one microbatch."""

    kept: int  # from its forward pass until its backward pass
    recomputed: int  # saved on top of that, at the worst moment of its backward pass
    passing: int  # on top of `kept` too, with all that a pass holds only for a moment


@functools.lru_cache(maxsize=4096)
def activations_of(stage: Stage, recording: Recording) -> Activations:
    """When a part runs, in either direction, only those before it have anything saved."""
    kept = 0
    most_saved = 0
    most = 0
    for name, count in stage.parts:
        part = recording.parts[name]
        kept += count * part.kept
        most_saved = max(most_saved, kept + part.recomputed)
        most = max(most, kept - part.kept + part.forward_rise, kept + part.backward_rise)
    return Activations(kept, most_saved - kept, most - kept)


def in_flight(position: int, ranks: int, microbatches: int, chunks: int) -> list[int]:
    """For each of a rank's stages, the forward passes that await their backward pass, once 1F1B has warmed up."""
    if chunks == 1:
        return [min(microbatches, ranks - position)]
    counts = [0] * chunks
    forwards = 2 * (ranks - position - 1) + (chunks - 1) * ranks + 1
    for turn, first in enumerate(range(0, forwards, ranks)):  # a group of microbatches goes through one chunk
        group, chunk = divmod(turn, chunks)
        counts[chunk] += max(0, min(ranks, forwards - first, microbatches - group * ranks))
    return counts
