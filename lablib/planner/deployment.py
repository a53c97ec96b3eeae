"""Price every (dp, pp, tp) mesh with the roofline, the ring model and the schedule simulator, and rank them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..comm import Mesh
from ..sharding.cost import collective_time
from .hardware import Hardware, find_hardware
from .machinery.checks import check_job, check_some_plan_fits, check_zero
from .machinery.limits import limit_decoding, limit_meshes, limit_training
from .memory import Memory, training_memory
from .neox import neox_decoding, neox_training
from .t5 import t5_training
from .timing import pipeline_seconds, send_seconds, tied_seconds, tp_seconds
from .work import Rank, Work, divide_up

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True, repr=False)
class Deployment:
    """One step on one mesh, modelled. `memory` and `nbytes` have an entry for the fullest rank of each stage."""

    mesh: Mesh
    microbatches: int
    tokens: int  # in the step, over all replicas
    times: dict[str, float]  # seconds of "compute", and lost to "tp", "pp" (its bubble too) and "dp"
    memory: tuple[Memory, ...]
    nbytes: tuple[dict[str, int], ...]  # passed to calls along each axis, as a trace counts them

    @property
    def peak(self) -> int:
        """The bytes on the fullest rank of all."""
        return max(sum(stage) for stage in self.memory)

    @property
    def latency(self) -> float:
        """Seconds for a step."""
        return sum(self.times.values())

    @property
    def throughput(self) -> float:
        """Tokens per second, over all replicas."""
        return self.tokens / self.latency

    def __repr__(self) -> str:
        shape = " ".join(f"{name}={n:<3}" for name, n in zip(("dp", "pp", "tp"), self.mesh.shape))
        speed = f"{self.latency * 1e3:,.1f} ms a step, {self.throughput:,.0f} tokens/s"
        return f"<{shape} {self.peak / 1e9:.3g} GB a rank, {speed}, modelled>"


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
) -> list[Deployment]:
    """The meshes on which a GPT-NeoX or a T5 can train with Adam under 1F1B, the fastest first.

    batch, microbatch: the rows in a step, over all replicas, and in one pass.
    length, target_length: the tokens in a row, and for T5 in its target (by default, as many).
    zero: 1 splits the optimiser over "dp", which sends no more than 0 does.
    """
    if target_length is None:
        target_length = length
    counts = {"batch": batch, "length": length, "target_length": target_length, "microbatch": microbatch}
    check_job(config, ("gpt_neox", "t5"), devices=devices, **counts)
    hardware = find_hardware(hardware)
    check_zero(zero)

    most_replicas = batch // microbatch  # each needs a microbatch
    shapes = [(dp, pp, tp) for dp, pp, tp in _mesh_shapes(config, devices) if dp <= most_replicas]
    microbatches = {dp: divide_up(batch, dp * microbatch) for dp, _, _ in shapes}
    limit_training(shapes, microbatches)
    tokens = batch * length
    plans = []
    for dp, pp, tp in shapes:
        mesh = hardware.mesh(dp, pp, tp)
        rank = Rank(tp, dtype.itemsize)
        if config.model_type == "t5":
            stages = t5_training(config, rank, pp, microbatch, length, target_length)
        else:
            stages = neox_training(config, rank, pp, microbatch, length)
        plans.append(price_training(stages, hardware, mesh, microbatches[dp], tokens, dtype.itemsize, zero))
    return _fastest_that_fit(plans, hardware)


def price_training(
    stages: list[Work],
    hardware: Hardware,
    mesh: Mesh,
    microbatches: int,
    tokens: int,
    itemsize: int,
    zero: int,
) -> Deployment:
    """Turn each stage's counts for one microbatch into the seconds and the memory of a whole step."""
    dp = mesh["dp"]
    pp = mesh["pp"]
    tp = mesh["tp"]

    # One microbatch in each stage, forward and backward. No message is hidden behind the arithmetic.
    compute = [3 * hardware.seconds(stage.flops, stage.read) for stage in stages]  # backward is two forwards
    collectives = [tp_seconds(stage, tp) for stage in stages]
    inputs = [0] + [stage.output for stage in stages[:-1]]  # bytes. A stage sends its input's gradient back
    stage_seconds = []
    for i, stage in enumerate(stages):
        sends = send_seconds(stage.output, pp) + send_seconds(inputs[i], pp)
        stage_seconds.append(compute[i] + collectives[i] + sends)

    # The slowest stage sets the pace. The rest of the pipeline's time is its bubble and its sends.
    slowest = stage_seconds.index(max(stage_seconds))
    busy = microbatches * (compute[slowest] + collectives[slowest])
    bubble = max(0, pipeline_seconds(stage_seconds, microbatches) - busy)

    memory = []
    for i, stage in enumerate(stages):
        in_flight = min(microbatches, pp.size - i)  # under 1F1B, the forwards that await their backward
        memory.append(training_memory(stage.weights, in_flight * stage.kept, itemsize, dp.size, zero))

    # After the pipeline: sum tied gradients, average all over the replicas, then read and write Adam's state.
    tied = tied_seconds(stages, itemsize, pp)
    average = collective_time("all_reduce", max(held.gradients for held in memory), dp)
    update = max(hardware.seconds(0, 2 * held.optimizer + 3 * held.weights) for held in memory)

    times = {
        "compute": microbatches * compute[slowest] + update,
        "tp": microbatches * collectives[slowest],
        "pp": bubble + tied,
        "dp": average,
    }
    nbytes = []
    for i, stage in enumerate(stages):
        nbytes.append(
            {
                "dp": memory[i].gradients if dp.size > 1 else 0,
                "pp": microbatches * (stage.output + inputs[i]) + stage.tied * itemsize,
                "tp": microbatches * stage.reduced if tp.size > 1 else 0,
            }
        )
    return Deployment(mesh, microbatches, tokens, times, tuple(memory), tuple(nbytes))


def plan_decoding(
    config: "PreTrainedConfig",
    devices: int,
    hardware: str | Hardware = "H100",
    *,
    batch: int,
    length: int,
    dtype: torch.dtype = torch.bfloat16,
) -> list[Deployment]:
    """The meshes on which a GPT-NeoX can generate, the most tokens per second first. A step is one new token.

    batch: the rows that each replica serves at once. Replicas never talk, so each has a batch of its own.
    length: the tokens that each row has in the cache.
    """
    check_job(config, ("gpt_neox",), devices=devices, batch=batch, length=length)
    hardware = find_hardware(hardware)

    shapes = _mesh_shapes(config, devices)
    limit_decoding(shapes, config.num_hidden_layers)
    plans = []
    for dp, pp, tp in shapes:
        mesh = hardware.mesh(dp, pp, tp)
        rank = Rank(tp, dtype.itemsize)
        # Microbatches keep all stages busy, but each reads the weights again. So try with and without.
        options = []
        for microbatches in {1, min(pp, batch)}:
            stages = neox_decoding(config, rank, pp, divide_up(batch, microbatches), length)
            options.append(price_decoding(stages, hardware, mesh, microbatches, batch, dtype.itemsize))
        plans.append(min(options, key=lambda plan: plan.latency))
    return _fastest_that_fit(plans, hardware)


def price_decoding(
    stages: list[Work], hardware: Hardware, mesh: Mesh, microbatches: int, batch: int, itemsize: int
) -> Deployment:
    """Turn each stage's counts for one microbatch into the seconds and the memory of one token for all rows."""
    pp = mesh["pp"]
    tp = mesh["tp"]

    compute = [hardware.seconds(stage.flops, stage.read) for stage in stages]
    collectives = [tp_seconds(stage, tp) for stage in stages]
    stage_seconds = []
    for i, stage in enumerate(stages):
        stage_seconds.append(compute[i] + collectives[i] + send_seconds(stage.output, pp))

    # A token must pass every stage before the next can start, and every stage must serve all the microbatches.
    slowest = stage_seconds.index(max(stage_seconds))
    latency = max(sum(stage_seconds), microbatches * stage_seconds[slowest])
    times = {"compute": microbatches * compute[slowest], "tp": microbatches * collectives[slowest]}
    busy = times["compute"] + times["tp"]
    times["pp"] = max(0, latency - busy)
    times["dp"] = 0

    memory = []
    nbytes = []
    for stage in stages:
        cache_per_row = stage.kept // divide_up(batch, microbatches)
        memory.append(
            Memory(stage.weights * itemsize, gradients=0, optimizer=0, activations=batch * cache_per_row)
        )
        tp_bytes = stage.reduced + stage.gathered if tp.size > 1 else 0
        nbytes.append({"dp": 0, "pp": microbatches * stage.output, "tp": microbatches * tp_bytes})
    tokens = mesh["dp"].size * batch
    return Deployment(mesh, microbatches, tokens, times, tuple(memory), tuple(nbytes))


def _mesh_shapes(config: "PreTrainedConfig", devices: int) -> list[tuple[int, int, int]]:
    """Every (dp, pp, tp) that leaves each rank a head and each stage a layer."""
    layers = config.num_hidden_layers + getattr(config, "num_decoder_layers", 0)
    tp_sizes = [tp for tp in range(1, config.num_attention_heads + 1) if devices % tp == 0]
    pp_sizes = [pp for pp in range(1, layers + 1) if devices % pp == 0]
    shapes = []
    for tp in tp_sizes:
        for pp in pp_sizes:
            if devices % (pp * tp) == 0:
                shapes.append((devices // (pp * tp), pp, tp))
        limit_meshes(len(shapes))
    return shapes


def _fastest_that_fit(plans: list[Deployment], hardware: Hardware) -> list[Deployment]:
    check_some_plan_fits([plan.peak for plan in plans], hardware.memory)
    fitting = [plan for plan in plans if plan.peak <= hardware.memory]
    return sorted(fitting, key=lambda plan: plan.throughput, reverse=True)
