"""Price every (dp, pp, tp) mesh with the roofline, the ring model and the schedule simulator, and rank them."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from ..comm import Axis, Mesh
from ..pipeline.schedule import Schedule
from ..sharding.cost import collective_time
from .hardware import HARDWARE, Hardware
from .limits import MAX_WORK, check_config, check_counts, check_work
from .memory import Memory, training_memory
from .work import Shard, Work, neox_decoding, neox_training, t5_training

_one_f_one_b = functools.lru_cache(32)(Schedule.one_f_one_b)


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
        return max(map(sum, self.memory))

    @property
    def latency(self) -> float:
        return sum(self.times.values())

    @property
    def throughput(self) -> float:
        return self.tokens / self.latency

    def __repr__(self) -> str:
        shape = " ".join(f"{name}={n:<3}" for name, n in zip(("dp", "pp", "tp"), self.mesh.shape))
        speed = f"{self.latency * 1e3:,.1f} ms a step, {self.throughput:,.0f} tokens/s"
        return f"<{shape} {self.peak / 1e9:.3g} GB a rank, {speed}, modelled>"


def plan_training(
    config: Any,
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
    target = length if target_length is None else target_length
    counts = {"batch": batch, "length": length, "target_length": target, "microbatch": microbatch}
    hardware = _check(config, ("gpt_neox", "t5"), hardware, devices=devices, **counts)
    if zero not in (0, 1):
        raise ValueError(
            f"the planner prices ZeRO stages 0 and 1, not {zero!r}; estimate_memory sizes all four"
        )
    shapes = [shape for shape in _shapes(config, devices) if shape[0] * microbatch <= batch]
    microbatches = {dp: -(-batch // (dp * microbatch)) for dp, _, _ in shapes}
    check_work([(pp, min(pp, microbatches[dp])) for dp, pp, _ in shapes])
    plans = []
    for dp, pp, tp in shapes:
        mesh = hardware.mesh(dp, pp, tp)
        sizes = config, Shard(tp, dtype.itemsize), pp, microbatch, length
        stages = t5_training(*sizes, target) if config.model_type == "t5" else neox_training(*sizes)
        m = microbatches[dp]
        plans.append(price_training(stages, hardware, mesh, m, batch * length, dtype.itemsize, zero))
    return _ranked(plans, hardware)


def price_training(
    stages: list[Work], hardware: Hardware, mesh: Mesh, m: int, tokens: int, itemsize: int, zero: int
) -> Deployment:
    dp, pp, tp = (mesh[name] for name in ("dp", "pp", "tp"))
    # One microbatch, forward and backward, in each stage. No message is hidden behind the arithmetic.
    compute = [3 * hardware.seconds(stage.flops, stage.read) for stage in stages]
    talk = [_tp_seconds(stage, tp) for stage in stages]
    sends = [(stage.output, stages[i - 1].output if i else 0) for i, stage in enumerate(stages)]
    passing = [_send_seconds(on, pp) + _send_seconds(back, pp) for on, back in sends]
    each = [sum(parts) for parts in zip(compute, talk, passing)]
    pipeline, slowest = pipeline_seconds(each, m), each.index(max(each))

    memory = tuple(
        training_memory(stage.weights, min(m, pp.size - i) * stage.kept, itemsize, dp.size, zero)
        for i, stage in enumerate(stages)
    )
    # After the pipeline: sum tied gradients, average all over the replicas, then read and write Adam's state.
    tied = [stage.tied * itemsize for stage in stages if stage.tied] or [0]
    holders = Mesh(len(tied), alpha=mesh.alpha[1], beta=mesh.beta[1])[0]
    update = max(hardware.seconds(0, 2 * held.optimizer + 3 * held.weights) for held in memory)
    bubble = max(0, pipeline - m * (compute[slowest] + talk[slowest]))
    times = {
        "compute": m * compute[slowest] + update,
        "tp": m * talk[slowest],
        "pp": bubble + collective_time("all_reduce", tied[0], holders),
        "dp": collective_time("all_reduce", max(held.gradients for held in memory), dp),
    }
    nbytes = tuple(
        {
            "dp": held.gradients * (dp.size > 1),
            "pp": m * sum(sent) + stage.tied * itemsize,
            "tp": m * stage.reduced * (tp.size > 1),
        }
        for stage, sent, held in zip(stages, sends, memory)
    )
    return Deployment(mesh, m, tokens, times, memory, nbytes)


def pipeline_seconds(each: list[float], microbatches: int) -> float:
    """Simulate until the pipeline is full. After that, each microbatch adds one turn of the slowest stage."""
    first = min(microbatches, len(each))
    schedule = _one_f_one_b(len(each), first)
    run = schedule.simulate(forward=[t / 3 for t in each], backward=[2 * t / 3 for t in each])
    return run.duration + (microbatches - first) * max(each)


def plan_decoding(
    config: Any,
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
    hardware = _check(config, ("gpt_neox",), hardware, devices=devices, batch=batch, length=length)
    shapes = _shapes(config, devices)
    # Dealing out ten layers takes about as long as simulating one microbatch.
    check_work([(pp, (config.num_hidden_layers - pp) // 10) for _, pp, _ in shapes])
    plans = []
    for dp, pp, tp in shapes:
        mesh = hardware.mesh(dp, pp, tp)
        options = []
        for m in {1, min(pp, batch)}:  # microbatches keep all stages busy, but each reads the weights again
            stages = neox_decoding(config, Shard(tp, dtype.itemsize), pp, -(-batch // m), length)
            options.append(price_decoding(stages, hardware, mesh, m, batch, dtype.itemsize))
        plans.append(min(options, key=lambda plan: plan.latency))
    return _ranked(plans, hardware)


def price_decoding(
    stages: list[Work], hardware: Hardware, mesh: Mesh, m: int, batch: int, itemsize: int
) -> Deployment:
    pp, tp = mesh["pp"], mesh["tp"]
    compute = [hardware.seconds(stage.flops, stage.read) for stage in stages]
    talk = [_tp_seconds(stage, tp) for stage in stages]
    each = [c + t + _send_seconds(stage.output, pp) for c, t, stage in zip(compute, talk, stages)]
    # A token must pass every stage before the next can start, and every stage must serve all m microbatches.
    latency, slowest = max(sum(each), m * max(each)), each.index(max(each))
    times = {"compute": m * compute[slowest], "tp": m * talk[slowest]}
    times |= {"pp": max(0, latency - sum(times.values())), "dp": 0}
    memory = tuple(Memory(s.weights * itemsize, 0, 0, s.kept // -(-batch // m) * batch) for s in stages)
    nbytes = tuple(
        {"dp": 0, "pp": m * s.output, "tp": m * (s.reduced + s.gathered) * (tp.size > 1)} for s in stages
    )
    return Deployment(mesh, m, mesh["dp"].size * batch, times, memory, nbytes)


def _tp_seconds(stage: Work, tp: Axis) -> float:
    gather = collective_time("all_gather", stage.gathered, tp) if stage.gathered else 0
    return stage.calls * collective_time("all_reduce", stage.reduced / stage.calls, tp) + gather


def _send_seconds(nbytes: int, pp: Axis) -> float:
    alpha, beta = pp.mesh.link(pp.dims[0], "send")
    return alpha + beta * nbytes if nbytes else 0


def _shapes(config: Any, devices: int) -> list[tuple[int, int, int]]:
    """Every (dp, pp, tp) that leaves each rank a head and each stage a layer."""
    layers = config.num_hidden_layers + getattr(config, "num_decoder_layers", 0)
    tps = [tp for tp in range(1, config.num_attention_heads + 1) if devices % tp == 0]
    pps = [pp for pp in range(1, layers + 1) if devices % pp == 0]
    pairs = ((pp, tp) for tp in tps for pp in pps if devices % (pp * tp) == 0)
    shapes = [(devices // (pp * tp), pp, tp) for pp, tp in itertools.islice(pairs, MAX_WORK)]
    check_work([(1, 0)] * len(shapes))  # too many, even if each were the simplest
    return shapes


def _ranked(plans: list[Deployment], hardware: Hardware) -> list[Deployment]:
    if not plans:
        raise ValueError(
            "each replica needs a microbatch, and no mesh has so few replicas: use a larger batch or fewer devices"
        )
    if (least := min(plan.peak for plan in plans)) > hardware.memory:
        raise ValueError(
            f"no mesh fits: the leanest needs {least / 1e9:,.3g} GB a rank, and a device has "
            f"{hardware.memory / 1e9:,.3g} GB. Use more devices, or fewer or shorter rows at a time."
        )
    return sorted((plan for plan in plans if plan.peak <= hardware.memory), key=lambda plan: -plan.throughput)


def _check(config: Any, families: tuple[str, ...], hardware: str | Hardware, **counts: int) -> Hardware:
    if (family := getattr(config, "model_type", None)) not in families:
        raise ValueError(
            f"this takes a transformers config of type {' or '.join(families)}, not {family or type(config).__name__}"
        )
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} is a whole number from 1 up, not {count!r}")
    check_counts(**counts)
    check_config(config)
    if not isinstance(hardware, Hardware) and hardware not in list(HARDWARE):
        raise ValueError(f"hardware is a Hardware(...) or one of {list(HARDWARE)}, not {hardware!r}")
    return hardware if isinstance(hardware, Hardware) else HARDWARE[hardware]
