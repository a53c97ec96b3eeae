"""Checkpoints in every format, whole and damaged."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import saved_neox, token_ids
from oracle import on_mesh
from recorded import DATA
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lablib import Decoder


def convert(model, folder, degree, dtype=torch.float32):
    """Write FasterTransformer's format, from its description."""
    config, state = model.config, {k.removeprefix("gpt_neox."): v for k, v in model.state_dict().items()}
    width, heads = config.hidden_size, config.num_attention_heads
    folder.mkdir()

    def write(name, tensor):
        tensor.to(dtype).contiguous().numpy().tofile(folder / f"model.{name}.bin")

    write("wte", state.pop("embed_in.weight"))
    for name, tensor in state.items():
        if "query_key_value" in name:
            parts = tensor.t().unflatten(-1, (heads, 3, -1)).transpose(-3, -2).chunk(degree, -2)
        elif "dense_h_to_4h" in name or name.endswith(("dense.weight", "dense_4h_to_h.weight")):
            parts = tensor.t().chunk(degree, -1 if "dense_h_to_4h" in name else 0)
        else:
            write(
                name.replace("final_layer_norm", "final_layernorm"),
                tensor / (degree if "dense" in name else 1),
            )
            parts = ()
        for shard, part in enumerate(parts):
            write(f"{name}.{shard}", part)
    for layer in (f"layers.{i}" for i in range(config.num_hidden_layers) if config.use_parallel_residual):
        both = state[f"{layer}.attention.dense.bias"] + state[f"{layer}.mlp.dense_4h_to_h.bias"]
        write(f"{layer}.mlp.attention.bias.sum", both / degree)
    (folder / "config.ini").write_text(
        f"\ufeff[gptneox]\r\nhead_num = {heads}\nsize_per_head = {width // heads}\nnum_layer = 3\n\n"
        f"inter_size = {config.intermediate_size}\nrotary_embedding = 2\nvocab_size = 53\nstart_id = 1\nend_id = 0\n"
        f"use_gptj_residual = {int(config.use_parallel_residual)}\nweight_data_type = fp{8 * dtype.itemsize}\n"
    )
    return folder


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_fastertransformers_own_folders(clusters, form, tp, pp):
    check_fastertransformers_folder(clusters, DATA / "fastertransformer" / form, 2, tp, pp)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_fastertransformers_own_folders_for_one_gpu(clusters, shared, form, tp, pp):
    check_fastertransformers_folder(clusters, shared / "fixtures/ft-gptneox" / form, 1, tp, pp)


def check_fastertransformers_folder(clusters, root, degree, tp, pp):
    expected = load_file(root / "expected.safetensors")
    ids = expected["input_ids"]
    logits, out = on_mesh(
        clusters, tp, pp, root / f"ft/{degree}-gpu", lambda d: (d.logits(ids).tolist(), d.generate(ids, 8))
    )
    assert_close(torch.tensor(logits), expected["logits"], atol=1e-4, rtol=0)
    assert [row[0] for row in out.tokens] == expected["greedy_ids"][:, 7:].tolist()


@pytest.mark.parametrize(("parallel", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_a_converted_folder_loads_on_another_degree(clusters, tmp_path, parallel, dtype):
    model = saved_neox(tmp_path, dtype, hidden_act="gelu_new", use_parallel_residual=parallel)
    folder, ids = convert(model, tmp_path / "2-gpu", 2, dtype), token_ids(2, 9)
    for tp in 1, 3:
        assert_close(
            on_mesh(clusters, tp, 1, folder, lambda d: d.logits(ids)), model(ids).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("form", ["many files", "bin", "old bin"])
def test_other_forms_of_transformers_folders(tiny, tmp_path, form):
    if form == "many files":
        tiny.model.save_pretrained(tmp_path, max_shard_size="50KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    else:
        (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (tiny.folder / "config.json").read_bytes())
        state = tiny.model.state_dict()
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "bin")
    assert torch.equal(
        Decoder.from_pretrained(tmp_path).logits([[1, 2, 3]]), tiny.decoder.logits([[1, 2, 3]])
    )


def test_a_bin_file_cannot_run_code(tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(tiny.folder / "config.json", tmp_path)
    torch.save({"x": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="other than tensors"):
        Decoder.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_weight(folder):
    state = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in state.items() if "1.mlp" not in k}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 9000), "model.safetensors is missing, truncated"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "config.json").unlink(), "no checkpoint"),
        (lambda f: (f / "config.json").write_text("{"), "not a JSON object"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer in .* is damaged"),
        (lambda f: edit_config(f, model_type="gpt2"), "'gpt2' model"),
        (lambda f: edit_config(f, vocab_size=60), "config.json makes it"),
        (lambda f: edit_config(f, hidden_act="mish"), "activation 'mish'"),
        (lambda f: edit_config(f, rope_parameters={"rope_type": "yarn"}), "scales its rotary"),
        (drop_a_weight, "has no layers.1.mlp"),
    ],
)
def test_damage_is_named(tiny, tmp_path, damage, words):
    damage(folder := shutil.copytree(tiny.folder, tmp_path / "model"))
    with pytest.raises(ValueError, match=words):
        Decoder.from_pretrained(folder)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("num_hidden_layers", [2, 4, 10**12, 0, "3", 3.5, True, None]),
        ("num_attention_heads", [0, 5, -6]),
        ("hidden_size", [96, "wide", 10**400]),
        ("intermediate_size", [71, []]),
        ("vocab_size", [52, -1]),
        ("max_position_embeddings", [0, "long"]),
        ("layer_norm_eps", [-1e-5, float("nan"), "small"]),
        ("use_parallel_residual", ["false", None, 2]),
        ("tie_word_embeddings", ["no"]),
        ("attention_bias", [False, "yes"]),
        ("bos_token_id", [-1, "0"]),
        ("eos_token_id", [-1, "0", [0, 1.5]]),
        ("hidden_act", ["mish", None, []]),
        ("head_dim", [16]),
        ("is_causal", [False]),
        ("quantization_config", [{"bits": 4}]),
        ("rotary_pct", [25, "all"]),
        ("rotary_emb_base", [0]),
        ("rope_theta", [500]),
        ("rope_scaling", [{"type": "linear", "factor": 2}, {"factor": 2}, "linear"]),
        ("rope_parameters", [{"rope_theta": -1}, {"partial_rotary_factor": 0.4}]),
    ],
)
def test_a_wrong_value_in_config_json_is_named(tiny, tmp_path, key, values):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    for value in values:
        edit_config(folder, **{key: value})
        with pytest.raises(ValueError, match=rf"config\.json.*{key}"):
            Decoder.from_pretrained(folder)


def test_a_missing_or_repeated_key_in_config_json_is_named(tiny, tmp_path):
    text = (tiny.folder / "config.json").read_text()
    for new, words in ('"other"', "is missing"), ('"vocab_size": 9, "vocab_size"', "is given twice"):
        (tmp_path / "config.json").write_text(text.replace('"vocab_size"', new))
        with pytest.raises(ValueError, match=f"config.json, vocab_size {words}"):
            Decoder.from_pretrained(tmp_path)


def test_weights_that_the_config_does_not_explain_are_refused(tiny, tmp_path):
    def load_with(name, size):
        state = load_file(tiny.folder / "model.safetensors") | {name: torch.ones(size)}
        save_file(state, tmp_path / "model.safetensors")
        return Decoder.from_pretrained(tmp_path)

    shutil.copy(tiny.folder / "config.json", tmp_path)
    speeds = "gpt_neox.layers.0.attention.rotary_emb.inv_freq"
    for name, words in ("embed_out.bias", "has embed_out.bias"), (speeds, "check num_attention_heads"):
        with pytest.raises(ValueError, match=words):
            load_with(name, 53)
    for name in "v_head.weight", speeds:
        assert torch.equal(load_with(name, 1).logits([[1, 2]]), tiny.decoder.logits([[1, 2]]))


def edit_ini(folder, key, value):
    """Give a key a new value, or with None remove it."""
    path = folder / "config.ini"
    rest = re.sub(rf"(?m)^{key} =.*\n", "", path.read_text())
    path.write_text(rest if value is None else f"{rest}{key} = {value}\n")


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("num_layer", [2, 4, 10**12, -3, "three", "3.5", "", "3\nnum_layer = 3", None]),
        ("head_num", [4, 0, None]),
        ("size_per_head", [16, "on"]),
        ("inter_size", [72, 71]),
        ("vocab_size", [52]),
        ("rotary_embedding", [3, 10, -2]),
        ("start_id", [-1, 53]),
        ("end_id", [53, None]),
        ("use_gptj_residual", ["maybe", 2]),
        ("weight_data_type", ["fp16", "int8", None]),
        ("layernorm_eps", [1e-3]),
        ("activation_type", ["relu"]),
    ],
)
def test_a_wrong_value_in_config_ini_is_named(tiny, tmp_path, key, values):
    folder = convert(tiny.model, tmp_path / "2-gpu", 2)
    for value in values:
        edit_ini(folder, key, value)
        with pytest.raises(ValueError, match=rf"config\.ini.*{key}"):
            Decoder.from_pretrained(folder)


def test_the_wrong_residual_form_does_not_pass_in_silence(tiny, tmp_path):
    folder = convert(tiny.model, tmp_path / "2-gpu", 2)
    edit_ini(folder, "use_gptj_residual", 0)
    with pytest.warns(UserWarning, match="use_gptj_residual is 0"):
        Decoder.from_pretrained(folder)
    edit_ini(folder, "use_gptj_residual", "True  ; a comment")
    (folder / "model.layers.0.mlp.attention.bias.sum.bin").unlink()
    with pytest.raises(ValueError, match="use_gptj_residual in config.ini calls for it"):
        Decoder.from_pretrained(folder)


def test_a_folder_that_states_no_context_still_has_a_limit(tiny, tmp_path):
    decoder = Decoder.from_pretrained(convert(tiny.model, tmp_path / "1-gpu", 1))
    with pytest.raises(ValueError, match="beyond the context of 65536"):
        decoder.generate([[5]], 10**6)


def test_damage_to_a_converted_folder_is_named(tiny, tmp_path):
    folder = convert(tiny.model, tmp_path / "2-gpu", 2)
    with pytest.raises(ValueError, match="Try .*2-gpu"):
        Decoder.from_pretrained(tmp_path)
    (folder / "model.layers.2.attention.dense.weight.1.bin").unlink()
    with pytest.raises(ValueError, match="layers.2.attention.dense.weight.1.bin is missing"):
        Decoder.from_pretrained(folder)
    os.truncate(folder / "model.wte.bin", 100)
    with pytest.raises(ValueError, match="wte.bin has 100 bytes"):
        Decoder.from_pretrained(folder)


def test_with_no_network_a_cached_model_loads_and_another_is_refused(pythia):
    code = """
from lablib import Decoder
print(Decoder.from_pretrained("EleutherAI/pythia-70m").config.layers)
Decoder.from_pretrained("EleutherAI/pythia-12b")"""
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, text=True, capture_output=True)
    assert done.stdout == "6\n" and "is not in the cache, and could not be downloaded" in done.stderr
