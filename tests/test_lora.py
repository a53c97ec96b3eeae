"""LoRA through peft, under "dp" and "tp"."""

import peft
import pytest
import torch
from helpers import twin
from planned_models import padded_batch, tiny_model
from torch.testing import assert_close

from lablib import (
    Mesh,
    clip_grad_norm_,
    export_pretrained,
    load_checkpoint,
    parallelize,
    policy_for,
    rank,
    save_checkpoint,
    shard_batch,
    split_stages,
    trace,
    verify,
)

TP = Mesh(tp=2)


def with_lora(name, **options):
    """B is random too: at its usual zero, A would get no gradient."""
    settings = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(tiny_model(name), peft.LoraConfig(**settings | options)).eval()


@pytest.mark.parametrize(
    ("name", "options", "tp"),
    [
        ("LlamaForCausalLM", {"target_modules": ["k_proj", "o_proj", "embed_tokens", "lm_head"]}, 4),
        ("Qwen3ForCausalLM", {"modules_to_save": ["lm_head", "q_norm"]}, 2),
        pytest.param("Phi3ForCausalLM", {}, 2, marks=pytest.mark.full),  # fused, and gathered
        pytest.param("GPT2LMHeadModel", {"fan_in_fan_out": True}, 2, marks=pytest.mark.full),
        pytest.param("LlamaForSequenceClassification", {"task_type": "SEQ_CLS"}, 2, marks=pytest.mark.full),
    ],
)
def test_it_matches_the_whole_model(clusters, name, options, tp):
    def run():
        whole, batch, mesh = with_lora(name, **options), padded_batch(), Mesh(tp=tp)
        model = parallelize(twin(whole), mesh)
        assert sum(p.nbytes for p in model.parameters()) == policy_for(whole).preview(whole, mesh).nbytes(
            rank()
        )
        found = verify(model, whole, **batch)
        assert found.passed, str(found)
        if whole.can_generate():
            assert torch.equal(*(each.generate(**batch, max_new_tokens=3) for each in (model, whole)))

    clusters(tp).run(run)


@pytest.mark.parametrize("shape", [{"dp": 2, "tp": 2}, pytest.param({"dp": 4}, marks=pytest.mark.full)])
def test_a_run_resumes_and_exports_for_plain_peft(four, tmp_path, shape):
    batch = {key: torch.cat([value, value.roll(1, 1)]) for key, value in padded_batch().items()}
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    tiny_model("LlamaForCausalLM").save_pretrained(tmp_path / "out")  # the export must leave this there

    def step(model, batch, clip):
        model(**batch).loss.backward()
        clip(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        model.zero_grad()

    def run():
        mesh = Mesh(**shape)
        for resumed in False, True:
            model = parallelize(with_lora("LlamaForCausalLM"), mesh, gather_logits=not resumed)
            if resumed:
                load_checkpoint(tmp_path / "run", model)
            step(model, shard_batch(batch, mesh), clip_grad_norm_)
            save_checkpoint(tmp_path / "run", model)
        export_pretrained(tmp_path / "out", model)

    four.run(run)
    whole = with_lora("LlamaForCausalLM")
    for _ in range(2):
        step(whole, batch, torch.nn.utils.clip_grad_norm_)
    loaded = peft.PeftModel.from_pretrained(tiny_model("LlamaForCausalLM"), tmp_path / "out")
    assert_close(loaded.state_dict(), whole.state_dict())
    assert (tmp_path / "out/model.safetensors").exists()


def test_its_dropout_keeps_copies_equal_and_only_r_features_more_travel(two):
    def run():
        model = parallelize(with_lora("LlamaForCausalLM", lora_dropout=0.5, target_modules=["down_proj"]), TP)
        mlp = model.get_base_model().model.layers[0].mlp.train()
        torch.manual_seed(rank())
        with trace() as messages:
            y = mlp(torch.ones(5, 64))
        assert [event.nbytes for event in messages.events] == [5 * 64 * 4, 5 * 3 * 4]
        return y.detach(), mlp.down_proj.lora_dropout.default(torch.ones(99))

    (y, mask), (other_y, other_mask) = two.run(run)
    assert torch.equal(y, other_y) and not torch.equal(mask, other_mask)


def test_what_is_not_plain_lora_is_refused():
    with pytest.raises(ValueError, match="DoraLinearVariant, and only plain LoRA"):
        parallelize(with_lora("LlamaForCausalLM", use_dora=True), TP)
    with pytest.raises(ValueError, match="not a IA3Config"):
        parallelize(peft.get_peft_model(tiny_model("LlamaForCausalLM"), peft.IA3Config()), TP)
    with pytest.raises(ValueError, match="cannot cut a model of peft"):
        split_stages(with_lora("LlamaForCausalLM"), Mesh(pp=2))
