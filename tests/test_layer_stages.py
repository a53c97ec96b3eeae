"""Stages of today's models, by their configs' pp plans, and of a user's own, by the names of its layers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import seeded, tiny_neox, token_ids, twin
from hypothesis import given
from hypothesis import strategies as st
from planned_models import padded_batch, tiny_model
from test_policies import tiny
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lablib import (
    Mesh,
    Pipeline,
    RankError,
    Schedule,
    export_pretrained,
    full_state_dict,
    layout_of,
    load_sharded,
    rank,
    split_stages,
    trace,
    verify,
)
from lablib.policies.balance import balanced_sizes

PP = Mesh(pp=2)


def passes(stages, whole, *args, **kwargs):
    found = verify(stages, whole, *args, **kwargs)
    assert found.passed, str(found)


def loss_of(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


@pytest.mark.parametrize(
    ("name", "changes", "sizes"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, None),
        ("LlamaForSequenceClassification", {}, [4, 0]),  # it finds each row's last token by the ids
        ("Qwen3Model", {}, [0, 4]),
        ("GraniteForCausalLM", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, None),
        ("Gemma2ForCausalLM", {"final_logit_softcapping": 0.5}, [1, 3]),
        ("GPT2LMHeadModel", {}, None),
    ],
)
def test_what_a_model_does_around_its_layers_is_done_once(two, name, changes, sizes):
    def run():
        whole = tiny_model(name, **changes)
        stages = split_stages(twin(whole), PP, sizes=sizes)
        assert len(list(stages.parameters())) < len(list(whole.parameters()))
        passes(stages, whole, **padded_batch())
        with pytest.raises(ValueError, match="run it by a Pipeline"):
            stages.model(**padded_batch())

    two.run(run)


def test_llama_trains_interleaved_and_recomputed_from_a_checkpoint_and_exports(four, tmp_path):
    whole = tiny_model("LlamaForCausalLM", tie_word_embeddings=True)
    whole.save_pretrained(tmp_path / "in")
    batch = padded_batch()
    ids, mask = batch["input_ids"], batch["attention_mask"]
    expected = loss_of(whole(**batch).logits, ids)
    expected.backward()
    grads = {name: p.grad for name, p in whole.named_parameters(remove_duplicate=False)}

    def run():
        schedule = Schedule.interleaved(2, 2)
        stages = load_sharded(tmp_path / "in", Mesh(pp=2, tp=2), schedule=schedule)
        stages.model.gradient_checkpointing_enable()
        loss = Pipeline(stages.train(), schedule, loss_of).step(ids, target=ids, attention_mask=mask)
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        for name, p in stages.model.named_parameters():
            assert_close(p.grad, layout_of(p).shard(grads[name]))
        export_pretrained(tmp_path / "out", stages)

    four.run(run)
    assert_close(type(whole).from_pretrained(tmp_path / "out").state_dict(), whole.state_dict())


def test_only_the_hidden_state_travels_in_the_dtype_that_the_model_has_now(two):
    def run():
        whole, ids = tiny_model("LlamaForCausalLM"), token_ids(2, 7)
        pipeline = Pipeline(split_stages(twin(whole), PP).double(), Schedule.gpipe(2, 1))
        with trace() as messages:
            logits = pipeline.predict(ids)
        if rank() == 1:
            assert_close(logits, whole.double()(ids).logits, rtol=1e-12, atol=1e-12)
        return [event.nbytes for event in messages.events if event.op == "send"]

    assert two.run(run)[0] == [2 * 7 * 64 * 8]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("Gemma3nForCausalLM", {}, "cannot be cut between its layers"),
        ("MixtralForCausalLM", {"output_router_logits": True}, "balancing loss"),
        ("OlmoeForCausalLM", {}, "name them, as in layers='model.layers'"),
    ],
)
def test_a_model_whose_layers_share_more_is_refused_while_it_is_whole(name, changes, words):
    model = tiny_model(name, **changes)
    before = dict(model.named_modules())
    with pytest.raises(ValueError, match=words):
        split_stages(model, PP)
    assert dict(model.named_modules()) == before


class Layer(nn.Linear):
    def forward(self, x, scale, *_):
        return x + super().forward(x).tanh() * scale


class Mine(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.twist = twist
        self.embed = nn.Embedding(53, 6)
        self.positions = nn.Parameter(torch.randn(7, 6))
        self.scale = nn.Parameter(torch.randn(6))  # every stage uses it
        self.blocks = nn.ModuleList(Layer(6, 6) for _ in range(4))
        self.head = nn.Linear(6, 53)

    def forward(self, ids):
        first = x = self.embed(ids) + self.positions
        extra = {"second tensor": first, "notes": {}}.get(self.twist)
        blocks = {"out of turn": [*self.blocks[:3], *self.blocks[2:]], "unused": self.blocks[:3]}
        for block in blocks.get(self.twist, self.blocks):
            if self.twist in ("recomputed", "reentrant"):
                x = checkpoint(block, x, self.scale, use_reentrant=self.twist == "reentrant")
            else:
                x = block(x, self.scale, extra) * 0.9
        if self.twist == "tied by hand":
            return F.linear(x, self.embed.weight)
        if self.twist == "reads values" and first.sum() > 0:
            x = -x
        return self.head(x + first if self.twist == "skip connection" else x)


@pytest.mark.parametrize("twist", [None, "recomputed"])
def test_a_model_of_ones_own_is_cut_at_the_layers_that_are_named(two, twist):
    def run():
        whole = seeded(lambda: Mine(twist))
        for layers in "blocks", ["blocks.1", "blocks.2"]:
            passes(split_stages(twin(whole), PP, layers=layers), whole, token_ids(2, 7))
        stages = split_stages(twin(whole), PP, layers="blocks", schedule=Schedule.interleaved(2, 2))
        passes(stages, whole, token_ids(2, 7))
        assert_close(full_state_dict(stages), dict(whole.state_dict()))
        return {name.rpartition(".")[0] or name for name, _ in stages.model.named_parameters()}

    shared = {"positions", "scale"}
    assert two.run(run) == [
        shared | {"embed", "blocks.0", "blocks.2"},
        shared | {"blocks.1", "blocks.3", "head"},
    ]


@pytest.mark.parametrize(
    ("twist", "words"),
    [
        ("second tensor", "takes a second tensor"),
        ("notes", "takes a dict"),
        ("out of turn", "calls blocks.2 out of turn"),
        ("unused", "never calls blocks.3"),
        ("reentrant", "use_reentrant=False"),
        ("skip connection", "output needs more from other stages"),
        ("tied by hand", "give a tied head a module of its own"),
        ("reads values", "values that another stage computes"),
    ],
)
def test_a_model_of_ones_own_that_is_no_chain_is_refused_in_its_first_step(two, twist, words):
    def run():
        stages = split_stages(seeded(lambda: Mine(twist)), PP, layers="blocks")
        Pipeline(stages, Schedule.gpipe(2, 1), loss_of).step(token_ids(2, 7), target=token_ids(2, 7))

    with pytest.raises(RankError, match=f"ValueError: .*{words}"):
        two.run(run)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layers": "block"}, ValueError, "no module 'block'"),
        ({"layers": ["blocks", "blocks.0"]}, ValueError, "each once"),
        ({"layers": 3}, TypeError, "takes names"),
        ({"layers": "blocks", "balance": "time"}, ValueError, '"layers" or "cost"'),
        ({"layers": "blocks", "balance": "cost", "sizes": [2, 2]}, ValueError, "leave out one"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        split_stages(Mine(), PP, **options)


def test_a_batch_norm_between_the_layers_is_refused():
    model = Mine()
    model.norms = nn.ModuleList(nn.BatchNorm1d(7) for _ in model.blocks)
    with pytest.raises(ValueError, match="norms.0 keeps running statistics"):
        split_stages(model, PP, layers="blocks")


@pytest.mark.full
def test_real_weights_in_stages(two):
    def run():
        from transformers import AutoModelForCausalLM

        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        stages = load_sharded(name, PP, balance="cost")
        logits = Pipeline(stages, Schedule.gpipe(2, 2)).predict(token_ids(2, 7))
        if rank() == 1:
            assert_close(
                logits,
                AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(token_ids(2, 7)).logits,
                rtol=1e-4,
                atol=1e-4,
            )
        return sum(key.endswith("input_layernorm") for key, _ in stages.named_modules())

    assert two.run(run) == [19, 11]  # the head costs as much as eight layers


@given(st.lists(st.integers(1, 9), min_size=3, max_size=7), st.integers(1, 3), st.integers(1, 30))
def test_no_other_sizes_make_the_dearest_stage_cheaper(costs, stages, head):
    def dearest(sizes):
        stops = list(itertools.accumulate(sizes))
        loads = [sum(costs[stop - size : stop]) for size, stop in zip(sizes, stops)]
        return max(*loads, loads[-1] + head)

    every_way = itertools.product(range(len(costs) + 1), repeat=stages)
    best = min(dearest(sizes) for sizes in every_way if sum(sizes) == len(costs))
    sizes = balanced_sizes(costs, stages, before=0, after=head)
    assert (dearest(sizes), sum(sizes), len(sizes)) == (best, len(costs), stages)


def test_balance_by_cost_counts_the_head(four):
    def run():
        mesh, counts = Mesh(dp=2, pp=2), []
        llama = tiny_model("LlamaForCausalLM", vocab_size=640)  # its head costs as much as two layers
        for whole in llama, tiny_neox(vocab_size=700, num_hidden_layers=4):
            for balance in "layers", "cost":
                stages = split_stages(twin(whole), mesh, balance=balance)
                counts.append(sum(name.endswith("input_layernorm") for name, _ in stages.named_modules()))
            passes(stages, whole, token_ids(2, 7))
        t5 = tiny(
            "T5ForConditionalGeneration", num_layers=4, d_ff=4, d_kv=1
        )  # its head costs as much as a block
        t5.resize_token_embeddings(120)
        stages = split_stages(t5, Mesh(pp=4), balance="cost")
        return counts, sum(map(len, stages.t5_stages[rank()].layers.values()))

    counts, t5_blocks = zip(*four.run(run))
    assert counts[:2] == ([2, 3, 2, 3], [2, 1, 2, 1])
    assert t5_blocks == (2, 2, 3, 1)
