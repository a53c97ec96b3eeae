"""Every public view, and for each widget a reader's visit to it. The browser test and the benchmark share this."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from models import Block
from transformers import GPTNeoXConfig, T5Config, T5ForConditionalGeneration

from lablib import Cluster, Decoder, Layout, Mesh, RowParallelLinear, Schedule, T5Masks, plan_reshard, widgets
from lablib.comm import Event, Trace
from lablib.comm.ops import Allocation, Message, Operation, Release
from lablib.runtime import worker

NOT_VIEWS = {"rank_color"}
STILLS = {
    "draw": lambda: widgets.draw(Mesh(dp=2, tp=4)),
    "draw_schedule": lambda: widgets.draw_schedule(Schedule.gpipe(2, 3)),
    "show_source": lambda: widgets.show_source(RowParallelLinear.forward),
}


class Option(NamedTuple):
    """A choice by its place in the list, for options that are computed."""

    position: int


def move(control, value):
    if isinstance(value, Option):
        control.index = value.position % len(control.options)
    else:
        control.value = value


class Visit(NamedTuple):
    make: Callable[[], Any]
    moves: list[tuple[str, Any, str]]  # a control, its new value, and words of the picture's new caption


VISITS: dict[str, Visit] = {}


def visit(*moves):
    return lambda make: VISITS.setdefault(make.__name__, Visit(make, list(moves)))


@visit(
    ("spec", "RS1", "blocks of 8×3"),
    ("mesh", "2x4", "blocks of 8×2, 8×0"),
    ("shape", "4x8x8", "S0RR: shape 4×8×8"),  # RS1 no longer fits, so the list of specs changes
    ("spec", "RS0S1", "blocks of 4×4×2"),
    ("mesh", "8x8", "blocks of 4×1×1"),
)
def layout_explorer():
    return widgets.layout_explorer()


def traces():
    def events(rank):
        starts = [(i + 0.3 + rank / 10) / 1e3 for i in range(12)]
        return [
            Event("all_reduce", 8, (0, 1, 2, 3), None, "float32[2]", "<b>y</b> = f(x)", start, (i + 1) / 1e3)
            for i, start in enumerate(starts)
        ]

    return [Trace(rank, 0, 0.012, events(rank)) for rank in range(4)]


@visit(("calls", (3, 12), "10 all_reduce"), ("calls", (3, 3), "1 all_reduce, 8 B"), ("lane", 2, "rank 2: 1"))
def timeline():
    return widgets.timeline(traces())


@visit(("step", 2, "S0S1 becomes RS1"), ("step", 1, "reduce_scatter"))
def reshard_player():
    return widgets.reshard_player(plan_reshard(Layout(Mesh((2, 4)), "S0R+P1", (8, 8)), "RS1"))


@visit(
    ("ranks", 2, "on 2 ranks: all_reduce takes 120 µs"),
    ("alpha", 1000, "takes 2.1 ms"),
    ("beta", 1000, "takes 3 ms"),
    ("size", 10, "10 MB on 2 ranks: all_reduce takes 12 ms"),
    ("size", "1.5 GB", "1.5 GB on 2 ranks"),
    ("ranks", 96, "on 96 ranks"),
)
def cost_explorer():
    return widgets.cost_explorer()


@visit(*[("budget", Option(i), "a rank, modelled") for i in (0, 2, -1)])
def solution_explorer():
    with torch.device("meta"):  # the problem of notebook 1.5
        block, batch = Block(2048, 16, "split"), torch.empty(8, 2048, 2048, requires_grad=True)
    servers = Mesh((2, 4), links=("infiniband", "nvlink"))
    return widgets.solution_explorer(
        block, (batch,), servers, memory_budget=1.1e9, flops=1e14, optimizer="adam"
    )


@visit(
    ("layer", "row", "row: all_reduce forward; nothing backward"),
    ("layer", "sequence parallel", "all_gather, reduce_scatter forward"),
    ("ranks", 8, "sequence parallel"),
)
def layer_explorer():
    return widgets.layer_explorer()


@visit(
    ("microbatches", 20, "20 microbatches: bubble 13%"),
    ("kind", "interleaved 1F1B", "8 stages, 20 microbatches: bubble 7%"),
    ("stages", 8, "16 stages"),
    ("microbatches", 32, "16 stages, 32 microbatches: bubble 10%"),
)
def schedule_explorer():
    return widgets.schedule_explorer()


@visit(
    ("dp", 8, "dp=8"),
    ("zero", 3, "ZeRO 3"),
    ("pp", 8, "pp=8"),
    ("tp", 4, "tp=4"),
    ("tokens", 8192, "ZeRO 3"),
)
def memory_explorer():
    return widgets.memory_explorer(GPTNeoXConfig())


@visit(("weight", "encoder.block.0.layer.1.DenseReluDense.wo.weight", "RS0, 512×512 of 512×2048"))
def policy_explorer():
    with torch.device("meta"):
        return widgets.policy_explorer(T5ForConditionalGeneration(T5Config()), Mesh(tp=4))


@visit(("stages", 2, "encoder [6], decoder [6]"), ("stages", 6, "encoder [2, 2, 2]"))
def t5_stage_explorer():
    return widgets.t5_stage_explorer(T5Config())


@visit(("row", 1, "row 1: encoder hides 0"))
def mask_explorer():
    source, target = [["a", "<b>", "<pad>"], ["c", "d", "e"]], [["<s>", "f"], ["<s>", "g"]]
    masks = T5Masks.from_lengths([2, 3], [2, 2])
    return widgets.mask_explorer(masks, source, target)


@visit(
    ("devices", 4096, "meshes of 4,096 devices fit; best by throughput"),
    ("by", "memory", "best by memory"),
    ("hardware", "A100 40 GB", "best by memory"),
    ("batch", 4096, "42 meshes"),
    ("zero", 1, "best by memory"),
    ("chunks", 2, "35 meshes"),
    ("balance", "cost", "35 meshes"),
    ("devices", 2, "0 of 3 meshes of 2 devices"),  # each move below makes a dry run for each size of tp
    ("microbatch", 4, "3 meshes"),
    ("length", 8192, "3 meshes"),
    ("sequence_parallel", True, "3 meshes"),
    ("recompute", True, "3 meshes"),
)
def planner_explorer():
    return widgets.planner_explorer(GPTNeoXConfig(), batch=1024, length=2048)


def recorded_stages(stages, microbatches, layers, replicas=2):
    """A pipeline under 1F1B, as a dry run would record it. A layer is a product and an elementwise kernel."""
    traces = []
    for stage, row in enumerate(Schedule.one_f_one_b(stages, microbatches).rows):
        copies = tuple(range(stage, stages * replicas, stages))
        trace = Trace(stage, 0, 0, held=[Allocation(-1, 20 * 10**9, "weights", "")], stands_for=copies[1:])

        def call(op, group, peer, nbytes, trace=trace):
            trace.ops.append(Message(len(trace.events)))
            site = "<b>y</b> = f(x)"
            trace.events.append(Event(op, nbytes, group, peer, "", site, 0, 0, asynchronous=op == "send"))

        for action in row:
            way, phase, work = (1, "forward", 1) if action.kind == "F" else (-1, "backward", 2)
            if 0 <= stage - way < stages:
                call("recv", (stage - way, stage), stage - way, 10**8)
            for layer in range(layers):
                number, module = action.microbatch * layers + layer, f"layers.{layer}"
                kept = Allocation(number, 6 * 10**9 // layers, "activations", module)
                trace.ops.append(kept if way == 1 else Release(number))
                trace.ops.append(Operation("mm", work * 10**11, 10**8, 10**7, "bfloat16", module, "", phase))
                trace.ops.append(Operation("silu", 0, 10**8, 10**8, "bfloat16", module, "", phase))
            if 0 <= stage + way < stages:
                call("send", (stage, stage + way), stage + way, 10**8)
        call("all_reduce", copies, None, 10**9)
        trace.ops.append(Operation("_fused_adam_", 0, 10**10, 10**10, "float32", "", "", "update"))
        traces.append(trace)
    return traces


@visit(
    ("hardware", "A100 40 GB", "44 GB does not fit"),
    ("zoom", 64, "of it, from"),
    ("at", 0.5, "from 0 s"),
)
def replay_explorer():
    return widgets.replay_explorer(recorded_stages(4, 8, 16))


PYTHIA = "EleutherAI/pythia-70m"


@functools.cache
def decoder():
    return Decoder.from_pretrained(PYTHIA)


@functools.cache
def decoding_ranks():
    """They end with this process."""
    cluster = Cluster(2, quiet=True)
    cluster.run(lambda: worker.set_variable("decoder", Decoder.from_pretrained(PYTHIA, Mesh(tp=2))))
    return cluster


@visit(("step", 5, "16 of 16 slots"), ("tp", 4, "tp=4"), ("pp", 3, "pp=3"))
def cache_explorer():
    return widgets.cache_explorer(decoder(), ["Hello", "The capital of France is"])


@visit(("percent", 51, "timelines of four ranks; two"))
def stage_timeline():
    return widgets.stage_timeline({"four ranks": traces(), "two": traces()[:2]})


@visit(
    ("prompt", "<b>Paris</b> is the", "temperature 0.7"),
    ("temperature", 1.5, "temperature 1.5"),
    ("top_k", 5, "top_k 5"),
    ("top_p", 0.25, "top_p 0.25"),
)
def sampling_explorer():
    return widgets.sampling_explorer(decoder(), "The capital of France is")


@visit(
    ("num_beams", 5, "5 beams"), ("diversity_rate", 2.0, "5 beams"), ("prompt", "Hello, my", "'Hello, my'")
)
def beam_explorer():
    return widgets.beam_explorer(decoder(), "The capital of France is")


# Sampled text is random, so the twin cannot predict it: the temperature has a test of its own.
UNPREDICTABLE = {"prompt_box": {"temperature"}}


@visit(("tokens", 1, "from 2 ranks"), ("prompt", "<img src=x> is", "'<img src=x> is'"))
def prompt_box():
    return widgets.prompt_box(decoding_ranks())
