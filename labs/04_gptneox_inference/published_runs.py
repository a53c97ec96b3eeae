"""Other people's runs on real GPUs, each with the call that models it. published/README.md has the credits."""

import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import GPT2Config, LlamaConfig

from lablib import Hardware, Mesh, plan_decoding, plan_training

FOLDER = Path(__file__).with_name("published")


class Outcome(NamedTuple):
    seconds: float | None  # a run that did not fit has none
    fits: bool


class Run(NamedTuple):
    task: str  # "training" or "decoding"
    hardware: str  # its name in HARDWARE
    width: int  # of the model, which tells a task's models apart
    setting: str
    published: Outcome
    model: Callable[[str | Hardware], Outcome]  # what the planner expects on that hardware


def published_runs() -> list[Run]:
    runs = [_trained_on_h100s(row) for row in _rows("training-h100.csv")]
    runs += [_trained_on_a100s(row) for row in _rows("training-a100.csv")]
    return runs + [_served(row) for row in _rows("decoding.csv")]


def _rows(name: str) -> list[dict]:
    with open(FOLDER / name, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [{key: int(text) if text.isdigit() else text for key, text in row.items()} for row in rows]


def _trained_on_h100s(row: dict) -> Run:
    config = LlamaConfig(
        hidden_size=row["hidden"],
        num_hidden_layers=row["layers"],
        intermediate_size=row["ffn"],
        num_attention_heads=32,
        vocab_size=131072,
        tie_word_embeddings=bool(row["tied"]),
    )
    mesh = Mesh(dp=row["dp"], pp=row["pp"], tp=row["tp"])
    job = {"batch": 256, "length": 4096, "microbatch": row["microbatch"], "zero": row["zero"]}
    model = partial(_step, config, mesh, **job, sequence_parallel=True, balance="cost")
    seconds = 256 * 4096 / mesh.size / row["tokens_per_s_per_gpu"] if row["fits"] else None
    setting = f"{mesh}, microbatch {row['microbatch']}, ZeRO {row['zero']}"
    return Run("training", "H100", row["hidden"], setting, Outcome(seconds, bool(row["fits"])), model)


def _trained_on_a100s(row: dict) -> Run:
    sizes = {"n_embd": row["hidden"], "n_layer": row["layers"], "n_head": row["heads"]}
    ids = {"vocab_size": 51200, "n_positions": 2048}
    config = GPT2Config(**sizes, **ids, activation_function="gelu")
    mesh = Mesh(pp=row["pp"], tp=row["tp"])
    job = {"batch": row["batch"], "length": 2048, "microbatch": row["microbatch"], "chunks": row["chunks"]}
    # Recomputing only the attention's scores is what fused attention does anyway.
    options = {"recompute": row["recompute"] == "full", "sequence_parallel": bool(row["sequence_parallel"])}
    model = partial(_step, config, mesh, **job, **options)
    setting = f"{mesh}, recomputing {row['recompute']}"
    return Run("training", "A100 80 GB", row["hidden"], setting, Outcome(float(row["seconds"]), True), model)


def _served(row: dict) -> Run:
    config = LlamaConfig(
        hidden_size=row["hidden"],
        num_hidden_layers=row["layers"],
        intermediate_size=row["ffn"],
        num_attention_heads=row["heads"],
        num_key_value_heads=row["kv_heads"],
    )
    mesh = Mesh(tp=row["tp"])
    hardware = {"H100": "H100", "A100": "A100 80 GB"}[row["gpu"]]
    published = Outcome(float(row["seconds"]), True)
    return Run("decoding", hardware, row["hidden"], str(mesh), published, partial(_request, config, mesh))


def _step(config: object, mesh: Mesh, hardware: str | Hardware, **job: object) -> Outcome:
    (plan,) = plan_training(config, mesh.size, hardware, mesh=mesh, **job)
    return Outcome(plan.latency, plan.fits)


def _request(config: LlamaConfig, mesh: Mesh, hardware: str | Hardware) -> Outcome:
    """The prompt gives the first new token. For the other 199, the cache holds 300 tokens on average."""
    (prompt,) = plan_decoding(config, mesh.size, hardware, batch=1, length=200, mesh=mesh)
    (token,) = plan_decoding(config, mesh.size, hardware, batch=1, length=300, mesh=mesh)
    return Outcome(prompt.first_token + 199 * token.latency, token.fits)
