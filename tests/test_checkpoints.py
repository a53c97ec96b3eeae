import json
import os
import signal
from pathlib import Path

import checks
import pytest
import torch
from helpers import tiny_neox, token_ids, twin
from test_policies import tiny
from torch.testing import assert_close

from lablib import (
    Mesh,
    Pipeline,
    RankError,
    Schedule,
    clip_grad_norm_,
    export_pretrained,
    full_state_dict,
    load_checkpoint,
    load_sharded,
    parallelize,
    rank,
    save_checkpoint,
    split_stages,
    trace,
)
from lablib.checkpoints import archive

T5 = "T5ForConditionalGeneration"


def untied_t5():
    model = tiny(T5, tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach().flip(0))
    return model


MODELS = {
    "t5": lambda: tiny(T5),
    "flan": untied_t5,
    "gpt2": lambda: tiny("GPT2LMHeadModel"),
    "neox": tiny_neox,
}


def logits(model):
    ids = token_ids(2, 6)
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        checks.next_token_loss(logits(model), token_ids(2, 6)).backward()
        optimizer.step()


@pytest.mark.parametrize("name", MODELS)
def test_load_train_save_resume_on_another_mesh_and_export(clusters, tmp_path, name):
    whole = MODELS[name]()
    whole.save_pretrained(tmp_path / "start", max_shard_size="20KB")
    tied = whole.lm_head.weight is whole.get_input_embeddings().weight

    def run(mesh, resume):
        model = load_sharded(tmp_path / "start", mesh, dtype=torch.float64)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
        optimizer = torch.optim.AdamW(model.parameters(), lr=9 if resume else 1e-3, eps=1e-3)
        if resume:
            assert load_checkpoint(tmp_path / "run", model, optimizer) == {"step": 2}
        steps(model, optimizer, 2)
        save_checkpoint(tmp_path / "run", model, optimizer, extra={"step": 2})
        export_pretrained(tmp_path / "export", model)

    clusters(4).run(run, Mesh(dp=2, tp=2), False)
    clusters(3).run(run, Mesh(tp=3), True)
    steps(whole, torch.optim.AdamW(whole.parameters(), lr=1e-3, eps=1e-3), 4)
    exported = type(whole).from_pretrained(tmp_path / "export", dtype=torch.float64)
    assert_close(exported.state_dict(), whole.state_dict())
    assert_close(logits(exported), logits(whole), rtol=1e-5, atol=1e-5)  # T5's norm is float32
    assert len(list((tmp_path / "run").iterdir())) == 2  # the manifest, and only the last save's files


@pytest.mark.parametrize("name", ["t5", "neox"])
def test_pipeline_stages_save_load_and_export(four, tmp_path, name):
    def run():
        whole = MODELS[name]()
        stages = split_stages(twin(whole), Mesh(pp=2, tp=2))
        save_checkpoint(tmp_path / "run", stages)
        export_pretrained(tmp_path / "export", stages)
        for mesh in Mesh(), Mesh(dp=2, pp=2):
            blank = type(whole)(whole.config).double()
            blank = split_stages(blank, mesh) if mesh.size > 1 else blank
            load_checkpoint(tmp_path / "run", blank)
            assert_close(full_state_dict(blank), dict(whole.state_dict()))

    four.run(run)
    whole = MODELS[name]()
    assert_close(logits(type(whole).from_pretrained(tmp_path / "export", dtype=torch.float64)), logits(whole))


@pytest.mark.parametrize("name", ["t5", "flan", "neox"])
def test_a_pipeline_loads_only_its_own_stages_and_trains_as_a_cut_model_does(four, tmp_path, name):
    MODELS[name]().save_pretrained(tmp_path)

    def run():
        mesh, schedule, ids = Mesh(pp=2, tp=2), Schedule.gpipe(2, 2), token_ids(2, 6)
        loaded, cut = load_sharded(tmp_path, mesh, dtype=torch.float64), split_stages(MODELS[name](), mesh)
        shared, norms = {} if name == "neox" else {"decoder_input_ids": ids}, []
        for stages in loaded, cut:
            Pipeline(stages, schedule, checks.next_token_loss).step(ids, target=ids, **shared)
            norms.append(clip_grad_norm_(stages, 1))
        assert_close(*norms)
        assert_close(*({key: (p, p.grad) for key, p in s.named_parameters()} for s in (loaded, cut)))

    four.run(run)


def test_a_folder_that_the_ranks_do_not_share_is_refused(two, tmp_path):
    with pytest.raises(RankError, match="a folder that all hosts share"):
        two.run(lambda: save_checkpoint(tmp_path / str(rank()), parallelize(tiny_neox(), Mesh(tp=2))))
    assert not list(tmp_path.glob("*/*"))


def test_another_optimiser_or_a_false_tie_is_refused(tmp_path):
    model = untied_t5()
    save_checkpoint(tmp_path, model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="state of AdamW with 1 parameter group"):
        load_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="which this model ties"):
        load_checkpoint(tmp_path, type(model)(model.config))  # transformers ties whatever it builds afresh
    with pytest.raises(FileNotFoundError, match="use load_checkpoint"):
        load_sharded(tmp_path, Mesh())
    with pytest.raises(TypeError, match="as extra="):
        save_checkpoint(tmp_path, model, {"step": 1})
    with pytest.raises(TypeError, match="plain JSON"):
        save_checkpoint(tmp_path, model, extra=torch.ones(1))


def test_a_resumed_run_draws_the_masks_that_it_would_have_drawn(two, tmp_path):
    def run():
        model = parallelize(tiny(T5).train(), Mesh(tp=2))
        logits(model)
        save_checkpoint(tmp_path, model)
        other = tiny(T5).train()
        torch.manual_seed(99 + rank())
        load_checkpoint(tmp_path, parallelize(other, Mesh(tp=2)))
        assert torch.equal(logits(model), logits(other))

    two.run(run)


def test_fp16_keeps_t5s_feed_forward_output_in_fp32(two, tmp_path):
    whole = tiny(T5).float()
    with torch.no_grad():
        whole.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e5)
    whole.save_pretrained(tmp_path)

    def run():
        model = load_sharded(tmp_path, Mesh(tp=2), dtype=torch.float16)
        with trace() as messages:
            assert logits(model).isfinite().all()
        return [event.payload.split("[")[0] for event in messages.events[:3]]

    assert two.run(run)[0] == ["float16", "float16", "float32"]


@pytest.mark.parametrize("fault", ["killed while writing", "killed before the rename", "disk full"])
def test_an_interrupted_save_leaves_the_last_one_whole(two, tmp_path, fault):
    def save(step):
        model = parallelize(tiny_neox(), Mesh(tp=2))
        with pytest.MonkeyPatch.context() as patch:
            if step == 2 and rank() == (fault != "killed before the rename"):
                patch.setattr(*((os, "replace") if "rename" in fault else (archive, "save_file")), fail)
            save_checkpoint(tmp_path, model, extra=step)

    def fail(*_):
        if fault == "disk full":
            raise OSError(28, "No space left on device")
        os.kill(os.getpid(), signal.SIGKILL)

    two.run(save, 1)
    with pytest.raises(RankError, match="No space left" if fault == "disk full" else "died"):
        two.run(save, 2)
    assert fault != "disk full" or len(list(tmp_path.iterdir())) == 2  # it has given the space back
    assert load_checkpoint(tmp_path, tiny_neox()) == 1
    two.run(save, 3)
    assert load_checkpoint(tmp_path, tiny_neox()) == 3 and len(list(tmp_path.iterdir())) == 2


def test_damage_is_refused_by_name_and_changes_nothing(tmp_path):
    save_checkpoint(tmp_path, tiny_neox(), extra=7)
    manifest, (shards,) = tmp_path / "checkpoint.json", tmp_path.glob("*/*.safetensors")
    text, data, model = manifest.read_bytes(), shards.read_bytes(), tiny_neox(initializer_range=0.1)
    before = twin(model).state_dict()
    for path, content, words in [
        (shards, data[:-1] + bytes([data[-1] ^ 1]), "rank-0.safetensors is damaged"),
        (shards, data[:99], "rank-0.safetensors is damaged"),
        (manifest, text[:99], "checkpoint.json is damaged"),
        (manifest, text.replace(b'"extra": 7', b'"extra": 8'), "checkpoint.json is damaged"),
        (manifest, text.replace(b'"version": 2', b'"version": 3'), "upgrade lablib"),
    ]:
        manifest.write_bytes(text), shards.write_bytes(data), path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            load_checkpoint(tmp_path, model)
    assert_close(model.state_dict(), before)
    manifest.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode()
    )
    assert load_checkpoint(tmp_path, model) == 7  # as an editor on Windows would save it
    for other in tiny_neox(num_hidden_layers=1), tiny_neox(intermediate_size=8):
        with pytest.raises(ValueError, match="another model's"):
            load_checkpoint(tmp_path, other)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(tmp_path / "nowhere", model)


def test_a_checkpoint_of_format_1_still_opens():
    """From two ranks: a fused column layer with weights 0, 1, 2, ... and momentum of ones. Never regenerate it."""
    layer = torch.nn.Linear(2, 6, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    assert load_checkpoint(Path(__file__).parent / "data/checkpoint-v1", layer, optimizer) == {"step": 1}
    assert layer.weight.flatten().tolist() == list(range(12)) and optimizer.param_groups[0]["momentum"] == 0.9
    assert optimizer.state[layer.weight]["momentum_buffer"].tolist() == [[1, 1]] * 6


def test_a_truncated_or_foreign_pretrained_file_is_named(tmp_path):
    from transformers import AutoModelForCausalLM

    tiny_neox().gpt_neox.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no lm_head.weight"):
        load_sharded(tmp_path, Mesh(), model_class=AutoModelForCausalLM)
    (tmp_path / "model.safetensors").write_bytes(b"oops")
    with pytest.raises(ValueError, match="model.safetensors is missing or damaged"):
        load_sharded(tmp_path, Mesh())


def test_a_cached_model_needs_no_network_and_a_broken_download_says_so(tmp_path, monkeypatch):
    def snapshot_download(name, revision, allow_patterns, local_files_only=False):
        if not local_files_only:
            raise ConnectionError
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    tiny_neox().save_pretrained(tmp_path, max_shard_size="20KB")
    assert_close(logits(load_sharded("some/model", Mesh(), dtype=torch.float64)), logits(tiny_neox()))
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match="could not be downloaded"):
        load_sharded("some/model", Mesh())
