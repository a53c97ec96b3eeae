"""Models from the hub: revisions, formats and refusals, through the hub's own client and a hub on loopback."""

import json
import os
import shutil

import pytest
import torch
from helpers import tiny_neox, token_ids
from huggingface_hub import constants
from mock_hub import NAME, mock_hub
from test_pretrained import knowing, known_word
from torch.testing import assert_close

from lablib import Decoder, Mesh, RankError, cli, export_pretrained, full_state_dict, load_sharded, rank
from lablib.cli import bench, fetch


def decoder(name, mesh=None, **options):
    return Decoder.from_pretrained(name, mesh, kernels="torch", **options)


def sharded(name, mesh=None, **options):
    return load_sharded(name, mesh or Mesh(), **options)


loaders = pytest.mark.parametrize("load", [decoder, sharded])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "mine")
        yield hub


def saved(folder, word, layers, **options):
    """A model that differs from any other in its config, its weights and its tokenizer."""
    model = tiny_neox(num_hidden_layers=layers, initializer_range=layers / 10).float()
    model.save_pretrained(folder, **options)
    knowing(word).save_pretrained(folder)
    return model


def assert_is(loaded, model, word, folder):
    ids = token_ids(1, 5)
    if isinstance(loaded, Decoder):
        assert_close(loaded.logits(ids), model(ids).logits)
        assert loaded.tokenizer.decode([1]) == word
    else:
        assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        export_pretrained(folder / "export", loaded)
        assert known_word(folder / "export") == word


def to_bin(folder, model, shards=1, **options):
    for path in folder.glob("model*"):
        path.unlink()
    state = model.state_dict(keep_vars=True)
    if shards == 1:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    files = {key: f"pytorch_model-{i % shards}.bin" for i, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, folder / file, **options)
    return (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


@loaders
def test_a_revision_gives_its_config_weights_and_tokenizer_also_offline(hub, tmp_path, monkeypatch, load):
    final, early = saved(tmp_path / "final", "cat", 2), saved(tmp_path / "early", "dog", 1)
    hub.push(tmp_path / "final")
    commit = hub.push(tmp_path / "early", "step1")
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert_is(load(NAME), final, "cat", tmp_path)
        assert_is(load(NAME, revision="step1"), early, "dog", tmp_path)
        assert_is(load(NAME, revision=commit), early, "dog", tmp_path)
    with pytest.raises(ValueError, match="at revision 'step2' is not in the cache"):
        load(NAME, revision="step2")


@loaders
def test_a_branch_that_moves_during_a_download_gives_no_mix(hub, tmp_path, load):
    old = saved(tmp_path / "old", "cat", 2, max_shard_size="20KB")
    saved(tmp_path / "new", "dog", 1)
    hub.push(tmp_path / "old")
    hub.next_branches = {"main": hub.push(tmp_path / "new", "next")}
    assert_is(load(NAME), old, "cat", tmp_path)
    assert hub.branches["main"] == hub.branches["next"]


@loaders
def test_ranks_whose_caches_hold_different_commits_are_refused(hub, tmp_path, two, load):
    commits = []
    for host in range(2):
        saved(tmp_path / f"model-{host}", "cat", 1 + host)
        commits.append(hub.push(tmp_path / f"model-{host}"))
        constants.HF_HUB_CACHE = str(tmp_path / f"cache-{host}")
        load(NAME)
    load(NAME, revision=commits[0])
    load_it, options = (
        (Decoder.from_pretrained, {"kernels": "torch"}) if load is decoder else (load_sharded, {})
    )

    def on_own_host(revision):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / f"cache-{rank()}"))
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            load_it(NAME, Mesh(tp=2), revision=revision, **options)

    with pytest.raises(RankError, match=f"different commits of the model .{commits[0]}, {commits[1]}"):
        two.run(on_own_host, None)
    two.run(on_own_host, commits[0])


@loaders
def test_a_bad_revision_is_refused(hub, tmp_path, load):
    saved(tmp_path / "model", "cat", 1)
    hub.push(tmp_path / "model")
    for revision in "step7", "b" * 40:
        with pytest.raises(ValueError, match=f"has no revision '{revision}'"):
            load(NAME, revision=revision)
    for revision in "", "../main", "step 1":
        with pytest.raises(ValueError, match="no name of a branch"):
            load(NAME, revision=revision)
    with pytest.raises(TypeError, match="revision is a string"):
        load(NAME, revision=1000)
    for folder in tmp_path / "model", str(tmp_path / "model"), "./nowhere":
        with pytest.raises(ValueError, match="is a local path: leave the revision out"):
            load(folder, revision="main")


@loaders
def test_a_gated_model_is_told_from_a_misspelt_one(hub, tmp_path, monkeypatch, load):
    model = saved(tmp_path / "model", "cat", 1)
    hub.push(tmp_path / "model")
    hub.token = "granted"
    with pytest.raises(ValueError, match=f"is gated: ask for access at {hub.url}/{NAME}.*HF_TOKEN"):
        load(NAME)
    with pytest.raises(ValueError, match="check the spelling. If it is private"):
        load("mock/tinny")
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert_is(load(NAME), model, "cat", tmp_path)


@loaders
def test_one_set_of_weights_is_downloaded(hub, tmp_path, load):
    folder = tmp_path / "model"
    model = saved(folder, "cat", 1)
    makers = [
        lambda part: to_bin(part, model, shards=2),
        lambda part: to_bin(part, model),
        lambda part: model.save_pretrained(part, max_shard_size="20KB"),
        lambda part: model.save_pretrained(part),
    ]
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    hub.push(folder)
    with pytest.raises(ValueError, match="has no weights that lablib can read"):
        load(NAME)
    for i, make in enumerate(makers):  # each adds a better format to those before it
        (part := tmp_path / f"part-{i}").mkdir()
        make(part)
        shutil.copytree(part, folder, dirs_exist_ok=True)
        hub.push(folder)
        shutil.rmtree(tmp_path / "cache")
        hub.sent.clear()
        assert_is(load(NAME), model, "cat", tmp_path)
        assert {name for name in hub.sent if "model" in name} == {path.name for path in part.glob("*model*")}


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}])
def test_bin_files_load_into_shards(two, tmp_path, options):
    model = saved(tmp_path, "cat", 2)
    to_bin(tmp_path, model, **options)
    for state in two.run(lambda: full_state_dict(load_sharded(tmp_path, Mesh(tp=2)))):
        assert_close(state, dict(model.state_dict()), atol=0, rtol=0)


@loaders
@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_bin_file_is_not_run(tmp_path, load, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    to_bin(tmp_path, saved(tmp_path, "cat", 1))
    path = tmp_path / "pytorch_model.bin"
    whole = path.read_bytes()
    torch.save({"weight": MakesAFolder()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="pytorch_model.bin holds something other than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
    for damaged in b"", b"hello", b"J", whole[:1000]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="pytorch_model.bin (holds|is missing)"):
            load(tmp_path)


def test_the_commands_take_a_revision(hub, tmp_path, monkeypatch, capsys):
    saved(tmp_path / "final", "cat", 2)
    saved(tmp_path / "early", "dog", 1)
    hub.push(tmp_path / "final")
    commit = hub.push(tmp_path / "early", "step1")
    generate = ["generate", "--ckpt_path", NAME, "--kernels", "torch", "--json", "--ids", "1", "--revision"]
    assert cli.main([*generate, "step1"]) == 0
    result = json.loads(capsys.readouterr().out)["results"][0]
    assert result["prompt"] == "dog"
    assert [result["continuations"][0]["tokens"]] == decoder(tmp_path / "early").generate([[1]]).tokens[0]
    assert cli.main([*generate, "step2"]) == 2 and "no revision 'step2'" in capsys.readouterr().err

    def refuse(folder):
        raise ValueError(f"would measure {folder.name}")

    monkeypatch.setattr(bench.Decoder, "from_pretrained", refuse)
    assert cli.main(["bench", "--ckpt_path", NAME, "--revision", "step1"]) == 2
    assert f"would measure {commit}" in capsys.readouterr().err


def test_fetch_says_when_a_model_is_not_the_one_that_was_tested(hub, tmp_path, monkeypatch, capsys):
    assert list(fetch.TESTED_COMMITS) == list(fetch.MODELS)
    saved(tmp_path / "model", "cat", 1)
    commit = hub.push(tmp_path / "model")
    monkeypatch.setattr(fetch, "MODELS", {NAME: fetch.MODELS["EleutherAI/pythia-14m"]})
    for tested in commit, "b" * 40:
        monkeypatch.setitem(fetch.TESTED_COMMITS, NAME, tested)
        assert cli.main(["fetch"]) == 0
        note = f"{NAME} is at commit {commit[:7]}, and the course was tested with {tested[:7]}"
        assert (note in capsys.readouterr().out) == (tested != commit)
