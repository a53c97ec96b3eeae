"""More ranks along "tp" than key-value heads: some ranks hold copies of one block."""

import pytest
import torch
from helpers import assert_same_grads, twin
from planned_models import padded_batch, tiny_model
from torch.testing import assert_close

from lablib import (
    Layout,
    Mesh,
    clip_grad_norm_,
    full_state_dict,
    load_checkpoint,
    load_sharded,
    parallelize,
    plan_reshard,
    policy_for,
    rank,
    rules,
    save_checkpoint,
    shard_batch,
    trace,
    verify,
)

UNEVEN = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "head_dim": 8,
    "attention_bias": True,
}  # 2 + 1 of each 3


def test_a_layout_with_repeated_blocks(four):
    layout = Layout(Mesh(4), "S0R", (10, 2), parts={0: (4, 6)}, repeats={0: 2})
    whole = torch.arange(20.0).view(10, 2)
    assert [layout.ranges(r)[0] for r in range(4)] == [(range(2), range(4, 7))] * 2 + [
        (range(2, 4), range(7, 10))
    ] * 2
    assert eval(repr(layout)) == layout == layout.with_spec("S0R") != Layout(Mesh(4), "S0R", (10, 2))
    assert layout.with_spec("RS0") == Layout(Mesh(4), "RS0", (10, 2))
    assert all(torch.equal(each, whole) for each in four.run(lambda: layout.gather(layout.shard(whole))))
    with pytest.raises(ValueError, match="are repeated"):
        plan_reshard(layout, "RR")
    with pytest.raises(ValueError, match="repeats must divide the 4"):
        Layout(Mesh(4), "S0", (6,), repeats={0: 3})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("LlamaForCausalLM", UNEVEN),
        pytest.param("Qwen3ForCausalLM", {}, marks=pytest.mark.full),
        ("Gemma3ForCausalLM", {"num_key_value_heads": 1}),
    ],
)
def test_it_matches_the_whole_model_and_its_preview(four, tmp_path, name, changes):
    tiny_model(name, **changes).save_pretrained(tmp_path)

    def run():
        whole, batch, mesh = tiny_model(name, **changes), padded_batch(), Mesh(tp=4)
        preview, model = policy_for(whole).preview(whole, mesh), twin(load_sharded(tmp_path, mesh))
        assert len(model.model.layers[0].self_attn.k_proj.weight) == whole.config.head_dim
        found = verify(model, whole, **batch)
        assert found.passed, str(found)
        loss = model(**batch, labels=batch["input_ids"]).loss
        with trace() as backward:
            loss.backward()
        assert backward.counts == preview.backward
        assert sum(p.nbytes for p in model.parameters()) == preview.nbytes(rank())
        assert torch.equal(*(each.generate(**batch, max_new_tokens=3) for each in (model, whole)))

    four.run(run)


def test_a_run_clips_and_resumes_on_other_meshes(four, tmp_path):
    def step(model, optimizer, batch, clip):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        norm = clip(model.parameters(), 0.1)
        optimizer.step()
        return norm

    def run():
        start = tiny_model("LlamaForCausalLM", num_key_value_heads=1, num_hidden_layers=1)
        whole, batch = twin(start), padded_batch()
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        theirs = torch.optim.SGD(whole.parameters(), lr=1.0, momentum=0.9)
        for number, mesh in enumerate([Mesh(tp=4), Mesh(dp=2, tp=2), Mesh(dp=1, tp=4)]):
            model = parallelize(twin(start), mesh)
            ours = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
            if number:
                load_checkpoint(tmp_path, model, ours)
            norm = step(model, ours, shard_batch(batch, mesh), clip_grad_norm_)
            assert_close(norm, step(whole, theirs, batch, torch.nn.utils.clip_grad_norm_))
            assert_same_grads(model, whole)
            assert_close(full_state_dict(model), dict(whole.state_dict()))
            save_checkpoint(tmp_path, model, ours)

    four.run(run)


def test_verify_looks_past_repeated_keys_for_a_fault(four):
    def run():
        whole = tiny_model("LlamaForCausalLM")
        model = parallelize(twin(whole), Mesh(tp=4))
        model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _, __, y: 2 * y)
        return verify(model, whole, **padded_batch()).first

    assert four.run(run) == ["model.layers.0.self_attn.o_proj"] * 4


@pytest.mark.parametrize(
    ("more", "tp", "words"),
    [
        ({}, 3, "use from 1 to 2 ranks, or a multiple of 2"),
        ({}, 6, "use at most 4 ranks"),
        ({"*.o_proj": rules.Row(heads=rules.KeyValueHeads())}, 4, "for a column layer"),
        (
            {"*.k_proj": rules.Column(heads=rules.KeyValueHeads(), gather_output=True)},
            4,
            "leaves its output split",
        ),
    ],
)
def test_what_cannot_be_repeated_is_refused(more, tp, words):
    model = tiny_model("LlamaForCausalLM")
    with pytest.raises(ValueError, match=words):
        (policy_for(model) | more).preview(model, Mesh(tp=tp))
