"""`load_sharded` gives what `from_pretrained` gives, and an export opens with its tokenizer or not at all."""

import itertools
import json
import os
import shutil
import warnings

import pytest
import torch
from helpers import tiny_neox
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import nn
from torch.testing import assert_close
from transformers import (
    AutoTokenizer,
    GPTJConfig,
    GPTJForCausalLM,
    GPTNeoXForCausalLM,
    PreTrainedTokenizerFast,
)

from lablib import Mesh, export_pretrained, full_state_dict, load_sharded, rank


def knowing(word):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0, word: 1}, "?")))


def known_word(folder):
    return AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(1)


def pretrained(folder, word=None, **changes):
    tiny_neox(**changes).save_pretrained(folder, max_shard_size="20KB")
    if word:
        knowing(word).save_pretrained(folder)
    return folder


def with_oddities():
    class Odd(GPTNeoXForCausalLM):
        _keep_in_fp32_modules_strict = ["final_layer_norm"]

        def __init__(self, config):
            super().__init__(config)
            layer = self.gpt_neox.layers[1]
            layer.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
            layer.codes = nn.Parameter(torch.full((2,), 1001), requires_grad=False)
            layer.register_buffer("mean", torch.zeros(2))
            layer.register_buffer("exact", torch.zeros(2, dtype=torch.float32))
            layer.register_buffer("count", torch.tensor(0))
            layer.register_buffer("scale", torch.tensor(0.3), persistent=False)

    return Odd


def test_buffers_frozen_weights_and_dtypes_are_as_from_pretrained_makes_them(two, tmp_path):
    Odd = with_oddities()
    model = Odd(tiny_neox().config)
    for name in "mean", "exact", "count":
        getattr(model.gpt_neox.layers[1], name).add_(1001)
    model.save_pretrained(tmp_path)
    expected = Odd.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    assert len({tensor.dtype for tensor in expected.values()}) == 3

    def run():
        for mesh in Mesh(tp=2), Mesh(pp=2):
            loaded = load_sharded(tmp_path, mesh, model_class=with_oddities(), dtype=torch.bfloat16)
            assert_close(full_state_dict(loaded), dict(expected), rtol=0, atol=0)

    two.run(run)
    layer = load_sharded(tmp_path, Mesh(), model_class=Odd, dtype=torch.bfloat16).gpt_neox.layers[1]
    assert not layer.frozen.requires_grad and layer.scale == torch.tensor(0.3, dtype=torch.bfloat16)

    stored = load_file(tmp_path / "model.safetensors")
    del stored["gpt_neox.layers.1.mean"]
    save_file({key: tensor.clone() for key, tensor in stored.items()}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="lacks 1 buffer"):
        assert not load_sharded(tmp_path, Mesh(), model_class=Odd).gpt_neox.layers[1].mean.any()


def test_a_table_that_is_not_saved_keeps_its_precision(tmp_path):
    model = GPTJForCausalLM(GPTJConfig(vocab_size=9, n_embd=8, n_layer=1, n_head=2, rotary_dim=4))
    model.save_pretrained(tmp_path)
    loaded = load_sharded(tmp_path, Mesh(), dtype=torch.float16)
    expected = GPTJForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert_close(dict(loaded.named_buffers()), dict(expected.named_buffers()))


def test_what_an_older_or_a_quantised_config_says_is_heeded(tmp_path):
    path = pretrained(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    (tmp_path / "generation_config.json").unlink()
    path.write_text(json.dumps(config | {"num_beams": 3}))
    assert load_sharded(tmp_path, Mesh()).generation_config.num_beams == 3
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(ValueError, match="quantised"):
        load_sharded(tmp_path, Mesh())


def test_a_pipeline_or_any_ranks_whole_model_exports_with_its_tokenizer(two, tmp_path):
    start = pretrained(tmp_path / "start", "cat")

    def run():
        export_pretrained(tmp_path / "stages", load_sharded(start, Mesh(pp=2)))
        whole = GPTNeoXForCausalLM.from_pretrained(start)
        export_pretrained(tmp_path / "all", whole)
        if rank() == 1:
            export_pretrained(tmp_path / "one", whole)

    two.run(run)
    for name in "stages", "all", "one":
        exported = GPTNeoXForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float64)
        assert_close(exported.state_dict(), tiny_neox().state_dict())
        assert known_word(tmp_path / name) == "cat"


def test_which_tokenizer_an_export_gets(tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.chdir(tmp_path)
    pretrained(tmp_path / "cat", "cat")
    cat = load_sharded("cat", Mesh())
    monkeypatch.undo()
    with warnings.catch_warnings(action="error", category=UserWarning):
        export_pretrained(out, tiny_neox())
    with pytest.warns(UserWarning, match="found no tokenizer.*tokenizer="):
        export_pretrained(out, load_sharded(pretrained(tmp_path / "mute"), Mesh()))
    for given, word in (knowing("dog"), "dog"), (None, "cat"), (pretrained(tmp_path / "owl", "owl"), "owl"):
        export_pretrained(out, cat, tokenizer=given)
        assert known_word(out) == word
    with pytest.raises(ValueError, match="holds no tokenizer"):
        export_pretrained(out, cat, tokenizer=tmp_path / "mute")

    export_pretrained(out, tiny_neox(vocab_size=9))
    assert not list(out.glob("tokenizer*"))  # it was another model's
    knowing("mine").save_pretrained(out)
    with pytest.warns(UserWarning, match="keeps the tokenizer that was there"):
        export_pretrained(out, cat)
    assert known_word(out) == "mine"


def test_a_download_brings_the_tokenizer_so_that_the_export_needs_no_network(tmp_path, monkeypatch):
    hub = pretrained(tmp_path / "hub", "cat")
    cache = tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(name, revision, allow_patterns, local_files_only=False):
        for pattern in () if local_files_only else allow_patterns:
            for path in hub.glob(pattern):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    model = load_sharded("some/model", Mesh())
    shutil.rmtree(hub)
    export_pretrained(tmp_path / "out", model)
    assert known_word(tmp_path / "out") == "cat"


def test_an_export_that_stops_at_any_rename_leaves_no_mix(tmp_path, monkeypatch):
    """The old one is in shards and has another config. A copy made at the rename is what a kill would leave."""
    out = pretrained(tmp_path / "out", initializer_range=0.1, hidden_act="relu")
    (out / "notes.txt").touch()
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    model = tiny_neox()
    replace = os.replace

    def fail_once(source, target):
        if next(calls) == stop:
            shutil.copytree(out, tmp_path / f"killed-{stop}")
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_once)
    for stop in itertools.count():
        calls = itertools.count()
        try:
            export_pretrained(out, model)
            break
        except OSError:
            assert {path.name: path.read_bytes() for path in out.iterdir()} == before
            killed = tmp_path / f"killed-{stop}"
            assert stop == 0 or not list(killed.glob("model.safetensors*"))
    monkeypatch.undo()

    export_pretrained(killed, model)
    for folder in out, killed:
        assert set(os.listdir(folder)) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
            "notes.txt",
        }
        assert_close(load_sharded(folder, Mesh(), dtype=torch.float64).state_dict(), model.state_dict())
