"""`plan_training`: dry-run a few of a model's layers, replay them, and work out a step on every mesh."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import Mesh
from ..comm.mesh import ROWS
from .deployment import Deployment, Ranking, only, rank_meshes
from .hardware import Hardware, find_hardware
from .levels import seconds_by_level
from .machinery.checks import check_pass, check_training, check_training_mesh
from .machinery.dealing import Load, deal
from .machinery.meshes import given_mesh, meshes_of
from .machinery.outline import Outline, outline_of
from .machinery.recipes import training_code
from .machinery.recording import Pass, Recording, record
from .memory import Memory, activations_of, in_flight, state_of
from .replicas import TRAFFIC, Replicated
from .timing import FORWARD_SHARE, Seconds, pass_seconds, pipeline_seconds, send_seconds

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Job(NamedTuple):
    outline: Outline  # the model, on the meta device
    batch: int
    each: Pass  # one microbatch
    zero: int
    chunks: int
    balance: str


def plan_training(
    config: "PreTrainedConfig",
    devices: int,
    hardware: str | Hardware = "H100",
    *,
    batch: int,
    length: int,
    target_length: int | None = None,
    microbatch: int = 1,
    zero: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    recompute: bool = False,
    sequence_parallel: bool = False,
    chunks: int = 1,
    balance: str = "layers",
    mesh: Mesh | None = None,
) -> Ranking:
    """The meshes on which a language model can train with Adam under 1F1B, the fastest first.

    batch, microbatch: the rows in a step, over all replicas, and in one pass.
    length, target_length: the tokens in a row, and for T5 in its target (by default, as many).
    zero, sequence_parallel, balance: as in `split_stages`.
    recompute: each layer keeps only its input, as after `model.gradient_checkpointing_enable()`.
    chunks: the stages on each rank, as in `Schedule.interleaved`.
    mesh: plan only this one, whether it fits or not.
    """
    each = Pass(
        microbatch, length, length if target_length is None else target_length, recompute, sequence_parallel
    )
    check_training(config, devices, batch, each, zero, chunks, balance, dtype)
    machine = find_hardware(hardware)
    outline = outline_of(config, dtype)
    check_pass(outline, each)

    price = functools.partial(price_training, Job(outline, batch, each, zero, chunks, balance), machine)
    if mesh is not None:
        return only([price(given_mesh(mesh, devices, machine))])
    return rank_meshes(meshes_of(devices, machine, outline.experts), price, machine.memory)


def price_training(job: Job, hardware: Hardware, mesh: Mesh) -> Deployment:
    """One step: each rank's work on a microbatch, the pipeline that they make, and what comes after it."""
    pp = mesh["pp"].size
    chunks = job.chunks if pp > 1 else 1
    check_training_mesh(job.outline, mesh, job.batch, job.each.rows, chunks)
    microbatches = -(-job.batch // (mesh[ROWS].size * job.each.rows))  # rounded up

    # The model's own code, split as this mesh splits a layer, says what each part does.
    recording = record(job.outline, mesh, job.each)
    loads = deal(job.outline, tuple(range(pp)) * chunks, job.balance)
    price = functools.cache(lambda load: _price_rank(load, recording, hardware, mesh, job.zero, microbatches))
    ranks = [price(load) for load in loads]  # most stages are alike

    # The slowest rank sets the pace. The rest of the pipeline's time is its bubble and its sends.
    work = [sum(rank.each.values()) for rank in ranks]
    sends = [_sends(load, position, recording, hardware, mesh) for position, load in enumerate(loads)]
    pipeline = pipeline_seconds(work, sends, microbatches, chunks)
    slowest = ranks[work.index(max(work))]
    last = max(ranks, key=lambda rank: sum(rank.once.values()))

    times = dict.fromkeys(["compute", *reversed(mesh.names or ())], 0.0)
    times["pp"] = max(0, pipeline - microbatches * max(work))
    for seconds, repeats in (slowest.each, microbatches), (last.once, 1):
        for cause, each in seconds.items():
            times["compute" if cause in ("kernels", "launches") else cause] += repeats * each

    held = [
        _held(load, rank, recording, in_flight(position, pp, microbatches, chunks))
        for position, (load, rank) in enumerate(zip(loads, ranks))
    ]
    memory, temporary = zip(*held)
    # The backward pass has twice the forward's arithmetic. What it recomputes is not the model's.
    flops = 3 * microbatches * sum(rank.flops for rank in ranks) / pp
    return Deployment(
        mesh,
        microbatches,
        job.batch * job.each.length,
        times,
        memory,
        tuple(dict(rank.nbytes) for rank in ranks),
        temporary,
        launches=microbatches * slowest.each["launches"],
        mfu=flops / sum(times.values()) / hardware.flops,
        fits=max(sum(stage) + extra for stage, extra in held) <= hardware.memory,
        code=training_code(job, mesh, microbatches, chunks, recording.splits_logits),
    )


class _Rank(NamedTuple):
    each: Seconds  # for each microbatch
    once: Seconds  # after the last
    flops: int  # in one forward pass
    nbytes: dict[str, int]
    state: Memory
    gathered: int  # bytes that ZeRO holds whole for a moment
    updating: int  # bytes that the update adds to `state`


def _price_rank(
    load: Load, recording: Recording, hardware: Hardware, mesh: Mesh, zero: int, microbatches: int
) -> _Rank:
    parts = [(recording.parts[name], count) for stage in load.stages for name, count in stage.parts]
    each = pass_seconds(parts, hardware, mesh)
    nbytes = dict.fromkeys(mesh.names or (), 0)
    for part, count in parts:
        for axis, sent in part.nbytes.items():
            nbytes[axis] += microbatches * count * sent

    # Gradients and weights travel between the replicas. A `Pipeline` averages only once its last pass is over.
    replicated = Replicated(load, recording, hardware, mesh, zero)
    traffic = TRAFFIC[zero]
    forward = FORWARD_SHARE * sum(each.values())
    backward = sum(each.values()) - forward
    passes = (
        len(load.stages) if zero == 2 else 1
    )  # there each backward pass sends all of the rank's gradients
    repeated = [
        replicated.cost(traffic.forward, forward),
        replicated.cost(passes * traffic.backward, backward),
    ]
    single = [replicated.cost(traffic.averaging, backward if mesh["pp"].size == 1 else 0)]
    single.append(replicated.cost(traffic.after_update))
    each["dp"] = sum(cost.seconds for cost in repeated)
    once = {"dp": sum(cost.seconds for cost in single), "kernels": replicated.update_seconds(), "pp": 0.0}
    nbytes["dp"] = microbatches * sum(cost.nbytes for cost in repeated) + sum(cost.nbytes for cost in single)

    # Activations go on, their gradients come back, and the stages that hold the same table sum its gradients.
    for stage in load.stages:
        nbytes["pp"] += microbatches * _output(stage.receives + stage.sends, recording)
    for name, positions in load.tied:
        weight = recording.weights[name]
        gradient = replicated.updated(weight) * weight.itemsize
        holders = [position * mesh["cp", "tp"].size for position in positions]
        once["pp"] += sum(seconds_by_level("all_reduce", gradient, holders, hardware).values())
        nbytes["pp"] += gradient

    state = state_of(load, recording, mesh, zero)
    flops = sum(count * part.flops for part, count in parts)
    return _Rank(each, once, flops, nbytes, state, replicated.gathered(), replicated.updating())


def _sends(load: Load, position: int, recording: Recording, hardware: Hardware, mesh: Mesh) -> float:
    """The seconds of a rank's messages for one microbatch: activations to the next, gradients to the one before."""
    pp = mesh["pp"].size
    seconds = 0.0
    for stage in load.stages:
        seconds += send_seconds(
            _output(stage.sends, recording), position, (position + 1) % pp, hardware, mesh
        )
        seconds += send_seconds(
            _output(stage.receives, recording), position, (position - 1) % pp, hardware, mesh
        )
    return seconds


def _held(load: Load, rank: _Rank, recording: Recording, waiting: list[int]) -> tuple[Memory, int]:
    """A rank's memory, and what comes on top of it for a moment. `waiting` has each stage's microbatches."""
    needs = [activations_of(stage, recording) for stage in load.stages]
    kept = sum(count * need.kept for count, need in zip(waiting, needs))
    ends = sum(
        count * _output(each.receives + each.sends, recording) for count, each in zip(waiting, load.stages)
    )
    activations = kept + max(need.recomputed for need in needs)
    in_a_pass = kept + ends + max(rank.gathered, *(need.passing for need in needs))
    return rank.state._replace(activations=activations), max(
        activations, in_a_pass, rank.updating
    ) - activations


def _output(names: tuple[str, ...], recording: Recording) -> int:
    return sum(recording.parts[name].output for name in names)
