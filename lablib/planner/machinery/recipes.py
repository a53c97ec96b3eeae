"""The lines of lablib that run a plan. They need `checkpoint`, the name or the folder of the model."""

from typing import Any

import torch

from ...comm import Mesh
from .outline import working_dtype

_STAGES = """\
{imports}

mesh = {mesh}
schedule = {schedule}
stages = load_sharded(checkpoint, mesh, schedule=schedule, {options}).train()
{recompute}optimizer = ShardedOptimizer(stages, torch.optim.AdamW, fused=True)


def loss(logits, target):
    return {loss}


pipeline = Pipeline(stages, schedule, loss, reduction="tokens")


def step({arguments}):  # {shapes}
    part = shard_batch({batch}, mesh)
    pipeline.step(part["input_ids"], target=part["labels"]{shared})
    optimizer.step()
    optimizer.zero_grad()
"""
_WHOLE = """\
{imports}

mesh = {mesh}
model = load_sharded(checkpoint, mesh, {options}).train()
{recompute}optimizer = ShardedOptimizer(model, torch.optim.AdamW, fused=True)


def backward({arguments}):
    part = shard_batch({batch}, mesh)
    (model(**part{no_cache}).loss / {microbatches}).backward()


def step({arguments}):  # {shapes}
    *earlier, last = zip({microbatched})
    with no_sync(model):
        for microbatch in earlier:
            backward(*microbatch)
    backward(*last)
    optimizer.step()
    optimizer.zero_grad()
"""
_WIDENED = "# torch cannot train in {dtype}, so these lines need more memory than the plan.\n"
_DECODER = """\
import torch
from lablib import Decoder, Mesh

decoder = Decoder.from_pretrained(checkpoint, {mesh}, dtype={dtype}){replicas}


def step(prompts, max_new_tokens):
    return decoder.generate(prompts, max_new_tokens, microbatches={microbatches})
"""


def training_code(job: Any, mesh: Mesh, microbatches: int, chunks: int, splits_logits: bool) -> str:
    config = job.outline.model.config
    has_stages = mesh["pp"].size > 1
    dtype = working_dtype(job.outline.dtype)
    imports = "import torch\n"
    if dtype != job.outline.dtype:
        imports = _WIDENED.format(dtype=job.outline.dtype) + imports
    options = {
        "dtype": dtype,
        "gather_logits": False if splits_logits else None,
        "zero": job.zero or None,
        "sequence_parallel": True if job.each.sequence_parallel and mesh["tp"].size > 1 else None,
        "balance": '"cost"' if job.balance == "cost" and has_stages else None,
    }
    rows = microbatches * mesh["dp", "ep"].size * job.each.rows
    arguments = {"input_ids": "ids", "labels": "labels"}
    shapes = f"the whole batch, [{rows}, {job.each.length}]"
    if config.is_encoder_decoder:
        arguments = {"input_ids": "ids", "decoder_input_ids": "decoder_ids", "labels": "labels"}
        shapes += f" and twice [{rows}, {job.each.target_length}]"
    elif has_stages:
        shapes += ". A label is the token that follows"
    holder = "stages.model" if has_stages else "model"
    fields = {
        "mesh": _written(mesh, mesh.names or ()),
        "options": ", ".join(f"{name}={value}" for name, value in options.items() if value is not None),
        "recompute": f"{holder}.gradient_checkpointing_enable()\n" if job.each.recompute else "",
        "arguments": ", ".join(arguments.values()),
        "batch": "{" + ", ".join(f'"{key}": {name}' for key, name in arguments.items()) + "}",
        "shapes": shapes,
    }
    if not has_stages:
        return _WHOLE.format(
            imports=imports + "from lablib import Mesh, ShardedOptimizer, load_sharded, no_sync, shard_batch",
            no_cache=", use_cache=False" if hasattr(config.get_text_config(), "use_cache") else "",
            microbatches=microbatches,
            microbatched=", ".join(f"{name}.chunk({microbatches})" for name in arguments.values()),
            **fields,
        )
    schedule = f"Schedule.one_f_one_b({mesh['pp'].size}, {microbatches})"
    if chunks > 1:
        schedule = f"Schedule.interleaved({mesh['pp'].size}, {microbatches}, chunks={chunks})"
    imports += "from lablib import Mesh, Pipeline, Schedule, ShardedOptimizer, load_sharded, shard_batch"
    loss = "torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten())"
    if splits_logits:
        imports += "\nfrom lablib import vocab_parallel_cross_entropy"
        loss = 'vocab_parallel_cross_entropy(logits, target, mesh["tp"])'
    shared = ', decoder_input_ids=part["decoder_input_ids"]' if config.is_encoder_decoder else ""
    return _STAGES.format(imports=imports, schedule=schedule, loss=loss, shared=shared, **fields)


def decoding_code(mesh: Mesh, microbatches: int, dtype: torch.dtype) -> str:
    replicas = f"  # in each of {mesh['dp'].size} separate jobs" if mesh["dp"].size > 1 else ""
    return _DECODER.format(
        mesh=_written(mesh, ("pp", "tp")), dtype=dtype, replicas=replicas, microbatches=microbatches
    )


def _written(mesh: Mesh, axes: tuple[str, ...]) -> str:
    return "Mesh({})".format(", ".join(f"{axis}={mesh[axis].size}" for axis in axes))
