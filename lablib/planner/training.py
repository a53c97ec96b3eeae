"""`plan_training`: dry-run a few of a model's layers, replay them, and work out a step on every mesh."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import Mesh
from ..comm.mesh import ROWS
from .deployment import Deployment, Ranking, rank_meshes
from .hardware import Hardware, find_hardware
from .machinery.checks import check_pass, check_training, check_training_mesh
from .machinery.dealing import deal
from .machinery.limits import limit_training
from .machinery.meshes import given_mesh, meshes_of
from .machinery.outline import Outline, outline_of
from .machinery.recipes import training_code
from .machinery.recording import Pass, record
from .memory import in_flight
from .ranks import PlannedRank
from .timing import divide_up, pipeline_seconds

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
    if target_length is None:
        target_length = length
    each = Pass(microbatch, length, target_length, recompute, sequence_parallel)
    check_training(config, devices, batch, each, zero, chunks, balance, dtype)
    machine = find_hardware(hardware)
    outline = outline_of(config, dtype)
    check_pass(outline, each)

    price = functools.partial(price_training, Job(outline, batch, each, int(zero), chunks, balance), machine)
    if mesh is not None:
        return Ranking([price(given_mesh(mesh, devices, machine))], dropped={})
    meshes = meshes_of(devices, machine, outline.experts)
    limit_training(meshes, outline.layers)
    return rank_meshes(meshes, price, machine.memory)


def price_training(job: Job, hardware: Hardware, mesh: Mesh) -> Deployment:
    """One step: each rank's work on a microbatch, the pipeline that they make, and what comes after it."""
    pp = mesh["pp"].size
    chunks = job.chunks if pp > 1 else 1
    check_training_mesh(job.outline, mesh, job.batch, job.each.rows, chunks)
    microbatches = divide_up(job.batch, mesh[ROWS].size * job.each.rows)

    # The model's own code, split as this mesh splits a layer, says what each part does. Most stages are alike.
    recording = record(job.outline, mesh, job.each)
    loads = deal(job.outline, tuple(range(pp)) * chunks, job.balance)
    priced = {load: PlannedRank(load, recording, hardware, mesh, job.zero) for load in set(loads)}
    ranks = [priced[load] for load in loads]

    # The slowest rank sets the pace. The rest of the pipeline's time is its bubble and its sends.
    work = [sum(rank.seconds.values()) for rank in ranks]
    sends = [rank.sending_seconds(position) for position, rank in enumerate(ranks)]
    slowest = ranks[work.index(max(work))]
    seconds = {cause: microbatches * each for cause, each in slowest.seconds.items()}
    seconds["pp"] = max(0, pipeline_seconds(work, sends, microbatches, chunks) - microbatches * max(work))

    # Then the replicas average their gradients, and update the weights.
    last = max(ranks, key=lambda rank: sum(rank.final_seconds.values()))
    for cause, final in last.final_seconds.items():
        seconds[cause] += final
    times = {"compute": seconds["kernels"] + seconds["launches"]}
    times |= {axis: seconds.get(axis, 0) for axis in reversed(mesh.names or ())}

    waiting = [in_flight(position, pp, microbatches, chunks) for position in range(pp)]
    held = [rank.memory(counts, microbatches) for rank, counts in zip(ranks, waiting)]
    memory, temporary = zip(*held)
    flops = 3 * microbatches * sum(rank.flops for rank in ranks) / pp  # going back takes twice as many
    return Deployment(
        mesh,
        microbatches,
        job.batch * job.each.length,
        times,
        memory,
        tuple(rank.step_bytes(microbatches) for rank in ranks),
        temporary,
        launches=seconds["launches"],
        mfu=flops / sum(times.values()) / hardware.flops,
        fits=max(sum(state) + extra for state, extra in held) <= hardware.memory,
        code=training_code(job, mesh, microbatches, chunks, recording.splits_logits),
    )
