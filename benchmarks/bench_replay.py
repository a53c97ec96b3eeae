"""`replay` on this machine's measured `Hardware`, against the clock of untraced steps. Nothing is fitted to them.

`python bench_replay.py [model ...]`
"""

import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import transformers
from common import heading, report, seconds

import lablib
from lablib import Cluster, Hardware, Mesh, Pipeline, Schedule, comm, measure_hardware, replay, trace
from lablib.comm.ops import Allocation, Message, Operation, Release

MODELS = {  # the repository, changes to its config, and the rounds to time
    "pythia-14m": ("EleutherAI/pythia-14m", {}, 11),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": 4}, 5),
}
SPLITS = {
    "one rank": (Mesh(), 0),
    "dp=2": (Mesh(dp=2), 0),
    "tp=2": (Mesh(tp=2), 0),
    "pp=2": (Mesh(pp=2), 0),
    "ZeRO 3": (Mesh(dp=2), 3),
}
ROWS, LENGTH = 2, 128


def training_step(config: transformers.PretrainedConfig, mesh: Mesh, zero: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ids = torch.randint(config.vocab_size, (ROWS, LENGTH))
    if mesh["pp"].size > 1:
        model = lablib.split_stages(model, mesh, gather_logits=False)
        loss = partial(lablib.vocab_parallel_cross_entropy, axis=mesh["tp"])
        backward = partial(Pipeline(model, Schedule.one_f_one_b(2, ROWS), loss).step, ids, target=ids)
    else:
        model = lablib.parallelize(model, mesh, zero=zero)
        batch = lablib.shard_batch({"input_ids": ids, "labels": ids}, mesh)
        backward = lambda: model(**batch, use_cache=False).loss.backward()  # noqa: E731
    optimizer = lablib.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-5)

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def clock_and_record(config: transformers.PretrainedConfig, rounds: int) -> tuple[list[Hardware], list, list]:
    """On both ranks. A mesh of one runs on each, so that both cores are as busy as when they were measured.

    A shared machine's speed drifts, so each round measures it anew, and then times every split. The first round
    only warms up: a rank's memory is still growing.
    """
    steps = [training_step(config, mesh, zero) for mesh, zero in SPLITS.values()]
    traces = []
    for step in steps:
        step()
        with trace(ops=True) as recorded:
            step()
        traces.append(recorded)
    machines, times = [], []
    for _ in range(1 + rounds):
        machines.append(measure_hardware())
        times.append([comm.barrier(Mesh(2)[0]) or seconds(step) for step in steps])
    return machines[1:], traces, times[1:]


def long_trace(operations: int) -> comm.Trace:
    """Each operation makes a tensor and frees one, and every 50th is followed by an all-reduce."""
    recorded = comm.Trace(0, 0, 0, stands_for=tuple(range(1, 8)))
    for i in range(operations):
        operation = Operation("mm", 10**9 + i % 5000, 10**6, 10**6, "bfloat16", "layer", "", "forward")
        recorded.ops += [Allocation(i, 10**6, "temporary", "layer"), operation, Release(i)]
        if i % 50 == 0:
            recorded.ops.append(Message(len(recorded.events)))
            recorded.events.append(comm.Event("all_reduce", 10**6, tuple(range(8)), None, "", "", 0, 0))
    return recorded


if __name__ == "__main__":
    heading("Replay: modelled time over measured")
    with Cluster(2, device="cpu", quiet=True) as cluster:
        for name in sys.argv[1:] or MODELS:
            repository, changes, rounds = MODELS[name]
            config = transformers.AutoConfig.from_pretrained(repository, **changes)
            (machines, _), traces, times = zip(*cluster.run(clock_and_record, config, rounds))
            steps = torch.tensor(times).amax(0).T  # for each split, the slower rank's time in each repeat
            for split, pair, taken in zip(SPLITS, zip(*traces), steps.tolist()):
                ratio = median(replay(pair, here).seconds / clock for here, clock in zip(machines, taken))
                what = f"{name}, {split}: {ratio:.2f} of {median(taken) * 1e3:,.0f} ms, off by"
                report(what, [100 * abs(ratio - 1)], "%", at_most=20)
                report("    the clock's slowest repeat, over its quickest", [max(taken) / min(taken)], "x")

    heading("Replay: its own speed")
    million = long_trace(10**6)
    report("a million operations", [seconds(lambda: replay(million)) for _ in range(3)], "s", at_most=2)
