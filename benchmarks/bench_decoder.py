"""The decoder against its targets. Name parts to run only those: python benchmarks/bench_decoder.py speed 410m"""

import math
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import heading, report, seconds

from lablib import Cluster, Decoder, Mesh
from lablib.cli import bench, peers
from lablib.decoder.machinery.checkpoint import open_checkpoint

NEW, ROUNDS = 32, 5
PROMPTS = ["Hello,", "The capital of France is", "def fibonacci(n):", "In 1969, two astronauts"]


def ratios(a, b):
    return [x / y for x, y in zip(a, b)]


def speed(name):
    rates = bench.measure(name, NEW, 256, ROUNDS, None)
    for (work, engine), samples in rates.items():
        unit = {"read": "GB/s", "multiply": "GFLOP/s"}.get(work, "tokens/s")
        report(f"{work}: {engine}", [s / (1 if unit == "tokens/s" else 1e9) for s in samples], unit)
    decoder, one, eight = Decoder.from_pretrained(name), ("decode", "lablib"), ("decode, batch 8", "lablib")
    for ours, theirs, target in [
        (one, ("decode", "llama.cpp F16"), 1.25),
        (one, ("decode", "transformers fp32"), 4),
        (("decode", "lablib int8"), ("decode", "llama.cpp Q8_0"), 1.3),
        (eight, one, 4),
        (eight, ("decode, batch 8", "llama.cpp F16"), 1),
        (("prefill", "lablib"), ("prefill", "llama.cpp F16"), 1),
        (("decode", "top-k 50"), one, 0.97),
        (("decode", "2 beams"), one, 0.85),
    ]:
        if theirs in rates:
            report(
                f"{' '.join(ours)} / {' '.join(theirs)}",
                ratios(rates[ours], rates[theirs]),
                "x",
                at_least=target,
            )
    nbytes = decoder.bytes_per_token
    read = ratios([rate * nbytes for rate in rates[one]], rates["read", "the machine"])
    report("decode's share of the read rate", read, "x", at_least=0.75)
    flops = [rate * nbytes for rate in rates[eight]]  # two operations for each weight, which is two bytes
    report("batch 8's share of the arithmetic", ratios(flops, rates["multiply", "the machine"]), "x")


def quality(name):
    decoder, files = Decoder.from_pretrained(name), open_checkpoint(name)
    rows = [decoder.tokenizer.encode(prompt) for prompt in PROMPTS]
    engines = {"lablib": peers.ours(decoder)}
    if peers.has_llama_cpp():  # which shows that it was given the model correctly
        engines["llama.cpp F16"] = peers.llama_cpp(files, "F16", 1, 64)
    expected = [engine([row], NEW) for engine in [peers.transformers(files)] for row in rows]
    for label, engine in engines.items():
        same = sum(engine([row], NEW) == tokens for row, tokens in zip(rows, expected))
        print(f"  {label} gives transformers' fp32 greedy tokens on {same} of {len(rows)} prompts")
    from pydoc_data.topics import topics  # prose that comes with Python

    ids = torch.tensor(decoder.tokenizer.encode("\n".join(topics.values()))).unfold(0, 512, 12_000)[:8]

    def perplexity(decoder):
        return math.exp(
            statistics.mean(float(F.cross_entropy(decoder.logits(row[None])[0, :-1], row[1:])) for row in ids)
        )

    exact, small = perplexity(decoder), perplexity(Decoder.from_pretrained(name, quantize="int8"))
    target = 2 if name.endswith("410m") else None
    report(
        f"int8 raises perplexity from {exact:.2f}, on {ids.numel()} tokens, by",
        [100 * (small / exact - 1)],
        "%",
        at_most=target,
    )


def load(name, mesh):
    sys.modules["__main__"].decoder = Decoder.from_pretrained(name, mesh)


def decode_two():
    return seconds(lambda: sys.modules["__main__"].decoder.generate([[5], [6]], NEW, eos_token_id=[]))


def parallel(name):
    setups = {"one rank, both cores": (Mesh(tp=1), 2), "one rank, one core": (Mesh(tp=1), 1)}
    setups |= {"tp=2": (Mesh(tp=2), 1), "pp=2": (Mesh(pp=2), 1)}
    clusters = {
        label: Cluster(mesh.size, threads=n, device="cpu", quiet=True) for label, (mesh, n) in setups.items()
    }
    for label, cluster in clusters.items():
        cluster.run(load, name, setups[label][0])
    cases = {label: (partial(cluster.run, decode_two), 2 * NEW) for label, cluster in clusters.items()}
    rates = bench.take_turns(cases, ROUNDS)
    for label, cluster in clusters.items():
        report(f"batch 2: {label}", rates[label], "tokens/s")
        cluster.close()
    for ours, theirs, target in ("tp=2", "one rank, both cores", 0.85), ("pp=2", "one rank, one core", 0.9):
        report(f"{ours} / {theirs}", ratios(rates[ours], rates[theirs]), "x", at_least=target)


def scaling(name):
    decoder = Decoder.from_pretrained(name)

    def step(batch, context):
        stream = decoder.stream([[5] * context] * batch, 12, eos_token_id=[])
        times = [seconds(lambda: [next(stream) for _ in range(batch)]) for _ in range(12)]
        return 1e3 * statistics.median(times[2:])

    for what, sizes in (
        ("context", [(1, n) for n in (128, 512, 1024, 2036)]),
        ("batch", [(n, 4) for n in (1, 4, 16, 64)]),
    ):
        counts, times = [size[what == "context"] for size in sizes], [step(*size) for size in sizes]
        print(f"  ms a step by {what}:", ", ".join(f"{n}: {t:.1f}" for n, t in zip(counts, times)))
        each = ratios(times, counts)
        report(
            f"time over {what}: its worst growth from one size to the next",
            [max(ratios(each[1:], each))],
            "x",
            at_most=1,
        )


def memory(name):
    """In a new process, whose imports include Numba and the kernels' machine code."""
    code = f"""
import lablib
def status(field): return next(int(l.split()[1]) * 1024 for l in open("/proc/self/status") if l.startswith(field))
lablib.Decoder.from_pretrained("EleutherAI/pythia-14m").generate([[5]], 2)
before = status("VmRSS")
decoder = lablib.Decoder.from_pretrained({name!r})
loading = status("VmHWM")
open("/proc/self/clear_refs", "w").write("5")
decoder.generate([[5] * 256], 32, eos_token_id=[])
print(loading - before, status("VmHWM") - before)"""
    loading, running = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    files = open_checkpoint(name)
    weights = Decoder.from_pretrained(name).nbytes
    cache = 2 * files.config.layers * files.config.width * (256 + 31) * 4
    on_disk = sum(path.stat().st_size for path in files.folder.glob("*.safetensors"))
    print(
        f"  file {on_disk / 1e6:.0f} MB, of which weights {weights / 1e6:.0f} MB; cache {cache / 1e6:.0f} MB"
    )
    report("peak memory while loading / (file + cache)", [loading / (on_disk + cache)], "x", at_most=1.15)
    report("peak memory while generating / (file + cache)", [running / (on_disk + cache)], "x", at_most=1.15)
    with Cluster(4, device="cpu", quiet=True) as cluster:
        held = cluster.run(lambda: Decoder.from_pretrained(name, Mesh(pp=2, tp=2)).nbytes)
    report("weights on the four ranks of tp=2, pp=2 / on one rank", [100 * sum(held) / weights], "%")


if __name__ == "__main__":
    parts = [speed, quality, parallel, scaling] + [memory] * Path("/proc/self/status").exists()
    for size in [size for size in ("160m", "410m") if size in sys.argv] or ("160m", "410m"):
        for part in [part for part in parts if part.__name__ in sys.argv] or parts:
            heading(f"Decoder, pythia-{size}: {part.__name__}")
            part(f"EleutherAI/pythia-{size}")
