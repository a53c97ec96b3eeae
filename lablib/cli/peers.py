"""The engines that `lablib bench` compares. Each is a function: greedy ids for rows of equal length."""

import importlib.util
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..decoder.decoder import Decoder
from ..decoder.machinery.checkpoint import Checkpoint
from ..transport import world

Engine = Callable[[list[list[int]], int], list[list[int]]]
_GGUF_NAMES = {
    "embed_in": "token_embd",
    "embed_out": "output",
    "final_layer_norm": "output_norm",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attention.query_key_value": "attn_qkv",
    "attention.dense": "attn_output",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
}


def ours(decoder: Decoder, **options: Any) -> Engine:
    return lambda rows, new: [
        beams[0] for beams in decoder.generate(rows, new, eos_token_id=[], **options).tokens
    ]


def transformers(files: Checkpoint) -> Engine:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    model.to(world.device()).generation_config.eos_token_id = None

    def run(rows: list[list[int]], new: int) -> list[list[int]]:
        ids = torch.tensor(rows, device=model.device)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False)
        return out[:, ids.shape[1] :].tolist()

    return run


def has_llama_cpp() -> bool:
    return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))


def llama_cpp(files: Checkpoint, kind: str, most_rows: int, longest: int) -> Engine:
    """llama.cpp through its C interface, on the same weights as "F16" or "Q8_0", with torch's number of threads."""
    import llama_cpp as c

    c._logger.set_verbose(False)
    c.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(files, path := Path(folder) / "model.gguf", kind)
        how = c.llama_model_default_params()
        how.use_mmap = False
        how.n_gpu_layers = 0
        model = c.llama_model_load_from_file(bytes(path), how)
        if not model:
            raise ValueError("llama.cpp could not load this model: leave it out with --peers transformers")
    how, longest = c.llama_context_default_params(), longest + -longest % 256  # as it would round it
    how.n_threads = how.n_threads_batch = torch.get_num_threads()
    how.n_seq_max = most_rows
    how.n_ctx = most_rows * longest
    how.n_batch = most_rows * longest
    context = c.llama_init_from_model(model, how)
    batch = c.llama_batch_init(most_rows * longest, 0, 1)

    def run(rows: list[list[int]], new: int) -> list[list[int]]:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        full = [list(row) for row in rows]
        done = 0
        for _ in range(new):
            fed = [(r, at) for r, row in enumerate(full) for at in range(done, len(row))]
            batch.n_tokens, done = len(fed), len(full[0])
            for i, (r, at) in enumerate(fed):
                batch.token[i] = full[r][at]
                batch.pos[i] = at
                batch.logits[i] = at == done - 1
                batch.n_seq_id[i] = 1
                batch.seq_id[i][0] = r
            code = c.llama_decode(context, batch)
            if code:
                raise ValueError(f"llama.cpp failed with code {code}: leave it out with --peers transformers")
            logits = np.ctypeslib.as_array(c.llama_get_logits(context), (len(full), files.config.vocabulary))
            for row, token in zip(full, logits.argmax(1).tolist()):
                row.append(token)
        return [row[-new:] for row in full]

    weakref.finalize(
        run, lambda: (c.llama_batch_free(batch), c.llama_free(context), c.llama_model_free(model))
    )
    return run


def _write_gguf(files: Checkpoint, path: Path, kind: str) -> None:
    import gguf

    config = files.config
    out = gguf.GGUFWriter(path, "gptneox")
    out.add_context_length(config.context or 2048)
    out.add_embedding_length(config.width)
    out.add_block_count(config.layers)
    out.add_feed_forward_length(config.inner)
    out.add_head_count(config.heads)
    out.add_rope_dimension_count(config.rotary)
    out.add_rope_freq_base(config.rotary_base)
    out.add_parallel_residual(config.parallel_residual)
    out.add_layer_norm_eps(config.eps)
    out.add_vocab_size(config.vocabulary)
    out.add_tokenizer_model("none")
    for name, shape in config.shapes().items():
        tensor = files.read(name).float()
        if "query_key_value" in name:  # it wants all q, then all k, then all v
            tensor = tensor.unflatten(0, (config.heads, 3, -1)).transpose(0, 1).reshape(shape)
        for old, new in _GGUF_NAMES.items():
            name = name.replace(f"{old}.", f"{new}.")
        dtype = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        out.add_tensor(name, gguf.quantize(tensor.numpy(), dtype), raw_dtype=dtype)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
