"""How quick the planner is, and its time for each mesh of two ranks against the clock, fitted only on one rank."""

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial

import torch
import transformers
from bench_dry_run import LLAMA_70B
from common import heading, report, seconds

import lablib
from lablib import Cluster, Decoder, Hardware, Mesh, Pipeline, Schedule, comm, split_stages, widgets

NEOX = transformers.GPTNeoXConfig(
    vocab_size=2048, hidden_size=512, num_attention_heads=8, intermediate_size=2048, num_hidden_layers=4
)
T5 = transformers.T5Config(vocab_size=2048, num_layers=2, dropout_rate=0)
PYTHIA, BATCH, LENGTH, NEW = "EleutherAI/pythia-160m", 8, 128, 16
SHAPES = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)]


def training(config: transformers.PretrainedConfig, dp: int, pp: int, tp: int) -> Callable[[], float]:
    mesh, ids = (
        Mesh(dp=dp, pp=pp, tp=tp),
        torch.randint(2048, (BATCH // dp, LENGTH), generator=torch.manual_seed(0)),
    )
    t5 = config.model_type == "t5"
    model = (transformers.AutoModelForSeq2SeqLM if t5 else transformers.AutoModelForCausalLM).from_config(
        config
    )
    stages = split_stages(model, mesh, gather_logits=False)
    loss = partial(lablib.vocab_parallel_cross_entropy, axis=mesh["tp"])
    pipeline = Pipeline(stages, Schedule.one_f_one_b(pp, len(ids)), loss)
    optimizer = torch.optim.Adam(stages.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        pipeline.step(ids, target=ids, **({"decoder_input_ids": ids} if t5 else {}))
        optimizer.step()

    return partial(seconds, step)


def decoding(dp: int, pp: int, tp: int) -> Callable[[], float]:
    decoder = Decoder.from_pretrained(PYTHIA, Mesh(pp=pp, tp=tp), dtype=torch.float16)
    return lambda: seconds(lambda: decoder.generate([[100]], NEW, min_new_tokens=NEW)) / NEW


def clock(make: Callable[..., Callable[[], float]], rounds: int) -> list[float]:
    """On both ranks. A mesh of one runs on each, so that both cores are busy there too."""
    steps, times = [make(*shape) for shape in SHAPES], []
    for _ in range(rounds + 1):
        times.append([comm.barrier(Mesh(2)[0]) or step() for step in steps])
    return [statistics.median(column) for column in zip(*times[1:])]


def rates() -> dict[str, float]:
    a, big = torch.randn(1024, 1024), torch.ones(32 << 20)
    comm.barrier(Mesh(2)[0])
    return {
        "flops": 2 * 1024**3 / min(seconds(lambda: a @ a) for _ in range(5)),
        "bandwidth": big.nbytes / min(seconds(big.sum) for _ in range(5)),
    }


def speed() -> None:
    heading("Planner: a 70B Llama on 4,096 devices")
    job = {"batch": 2048, "length": 4096, "zero": 1}
    first = seconds(lambda: lablib.plan_training(LLAMA_70B, 4096, **job))
    report("the first ranking, with its dry runs", [first], "s", at_most=15)
    explorer = widgets.planner_explorer(LLAMA_70B, 4096, **job)
    moves = {
        "hardware": ["H200", "B200", "MI300X", "H100"],
        "devices": [2048, 1024, 512, 4096],
        "batch": [4096, 1024, 512, 2048],
        "zero": [0, 2, 3, 1],
        "chunks": [2, 3, 4, 1],
        "balance": ["cost", "layers"],
    }
    for name, values in moves.items():
        taken = [seconds(partial(setattr, explorer.controls[name], "value", value)) for value in values]
        report(f"the slowest move of {name}", [max(taken) * 1e3], "ms", at_most=300)


if __name__ == "__main__":
    speed()
    heading("Planner: modelled time over measured, after fitting `efficiency` on one rank")
    sizes = {"batch": BATCH, "length": LENGTH, "dtype": torch.float32}
    pythia = transformers.AutoConfig.from_pretrained(PYTHIA)
    with Cluster(
        2, device="cpu", quiet=True, preload=["transformers.models.gpt_neox.modeling_gpt_neox"]
    ) as cluster:
        links, peak = lablib.calibrate(Mesh(2)), cluster.run(rates)[0]
        for name, make, plan, message in [
            (
                "GPT-NeoX training",
                partial(training, NEOX),
                partial(lablib.plan_training, NEOX, **sizes),
                LENGTH * 512 * 4,
            ),
            (
                "T5 training",
                partial(training, T5),
                partial(lablib.plan_training, T5, **sizes),
                LENGTH * 512 * 4,
            ),
            ("decoding", decoding, partial(lablib.plan_decoding, pythia, batch=1, length=NEW // 2), 768 * 4),
        ]:
            measured = dict(zip(SHAPES, map(max, *cluster.run(clock, make, 5))))
            here = Hardware(memory=1e12, **peak, efficiency=1, inside=links.link(0, "all_reduce", message))
            here = dataclasses.replace(here, efficiency=plan(1, here)[0].latency / measured[1, 1, 1])
            report(f"{name}: efficiency, at {measured[1, 1, 1] * 1e3:.3g} ms a step", [here.efficiency], "")
            for each in plan(2, here):
                if (
                    make is decoding and each.mesh["dp"].size > 1
                ):  # replicas never talk, so that is the fitted run
                    continue
                taken = measured[each.mesh.shape]
                axis = each.mesh.names[each.mesh.shape.index(2)]
                report(f"{name}: {axis}=2, at {taken * 1e3:.3g} ms a step", [each.latency / taken], "x")
