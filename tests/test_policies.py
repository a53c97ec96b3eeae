import runpy
from pathlib import Path

import pytest
import torch
from helpers import assert_same_grads, randn, seeded, tiny_neox, token_ids, twin
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from lablib import (
    Mesh,
    Policy,
    RankError,
    full_state_dict,
    layout_of,
    load_sharded,
    parallelize,
    policy_for,
    rank,
    register_policy,
    rules,
    trace,
    world_size,
)


def tiny(name, **changes):
    import transformers

    t5 = {"d_model": 20, "d_kv": 4, "num_heads": 6, "d_ff": 31, "num_layers": 2, "decoder_start_token_id": 0}
    llama = {"hidden_size": 40, "num_attention_heads": 10, "num_key_value_heads": 5, "intermediate_size": 31}
    sizes = {
        "T5": t5,
        "GP": {"n_embd": 24, "n_head": 6, "n_layer": 2},
        "Ll": llama | {"num_hidden_layers": 2},
    }[name[:2]]
    cls = getattr(transformers, name)
    config = cls.config_class(
        vocab_size=53, bos_token_id=1, eos_token_id=1, pad_token_id=0, **sizes | changes
    )
    model = seeded(lambda: cls(config)).eval()
    with torch.no_grad():
        for i, parameter in enumerate(model.parameters()):
            parameter += randn(*parameter.shape, seed=i) / 10
    return model


def batch(model):
    inputs = {
        "input_ids": token_ids(2, 7),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long(),
    }
    return inputs | ({"decoder_input_ids": token_ids(2, 5, seed=1)} if hasattr(model, "decoder") else {})


def matches(whole, inputs, **tolerance):
    mesh = Mesh(tp=world_size())
    preview, model = policy_for(whole).preview(whole, mesh), parallelize(twin(whole), mesh)
    expected = whole(**inputs)[0]
    expected.backward(upstream := randn(*expected.shape))
    with trace() as forward:
        output = model(**inputs)[0]
    with trace() as backward:
        output.backward(upstream)
    assert_close(output, expected, **tolerance)
    assert_same_grads(model, whole, **tolerance)
    assert (forward.counts, backward.counts) == (preview.forward, preview.backward)
    assert sum(p.nbytes for p in model.parameters()) == preview.nbytes(rank())
    assert_close(full_state_dict(model), dict(whole.state_dict()), rtol=0, atol=0)
    return model


FLAN = {"feed_forward_proj": "gated-gelu"}
MODELS = [
    ("T5ForConditionalGeneration", {}),
    ("T5Model", FLAN),
    ("T5EncoderModel", {}),
    ("GPT2LMHeadModel", {}),
]
MODELS += [("GPT2Model", {}), ("LlamaForCausalLM", {"tie_word_embeddings": True}), ("LlamaModel", {})]


@pytest.mark.parametrize(("name", "changes"), MODELS, ids=[name for name, _ in MODELS])
def test_each_family_matches_the_whole_model_and_its_own_preview(four, name, changes):
    def run():
        whole = tiny(name, **changes)
        model, inputs = matches(whole, batch(whole)), batch(whole)
        inputs.pop("decoder_input_ids", None)
        for options in [{}, {"num_beams": 2}, {"do_sample": True}] if hasattr(whole, "lm_head") else []:
            torch.manual_seed(0)
            expected = whole.generate(**inputs, max_new_tokens=4, **options)
            torch.manual_seed(rank())
            assert torch.equal(model.generate(**inputs, max_new_tokens=4, **options), expected)

    four.run(run)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "GPT2LMHeadModel"])
def test_the_split_loss_and_dropout(two, name):
    def run():
        whole, labels = tiny(name).float(), token_ids(2, 7).masked_fill(token_ids(2, 7, seed=2) < 9, -100)
        torch.manual_seed(rank())
        model = twin(parallelize(twin(whole), Mesh(tp=2), gather_logits=False))
        with trace() as messages:
            output = model(token_ids(2, 7), labels=labels)
        assert_close(output.loss, whole(token_ids(2, 7), labels=labels).loss)
        assert "all_gather" not in messages.counts
        assert torch.equal(*(m.generate(token_ids(2, 7), max_new_tokens=3) for m in (model, whole)))
        model.train()(token_ids(2, 7), labels=labels).loss.backward()
        return [p.grad for key, p in model.named_parameters() if "norm" in key or "ln_" in key]

    assert_close(*two.run(run), rtol=0, atol=0)  # with dropout on, what is replicated has not drifted


def test_t5_drops_copies_alike_and_blocks_independently(two):
    def run():
        torch.manual_seed(0)  # one seed on both ranks, which must not make the blocks' masks equal
        model = parallelize(tiny("T5Model", d_ff=32, dropout_rate=0.5).train(), Mesh(tp=2))
        masks, attention = {}, model.encoder.block[1].layer[0].SelfAttention
        for name, module in model.named_modules():
            if name.endswith("dropout"):  # feed it ones, so that its output is its mask
                module.register_forward_pre_hook(lambda _, args: torch.ones_like(args[0]))
                module.register_forward_hook(lambda _, __, y, name=name: masks.update({name: y == 0}))
        model(**batch(model))
        attention.config._attn_implementation = "eager"  # which returns the weights
        return masks | {"attention": attention(randn(2, 7, 20))[2] == 0}

    first, second = two.run(run)
    assert len(first) == 17 and all(mask.any() for mask in first.values())
    for name in first:
        assert torch.equal(first[name], second[name]) != (name == "attention" or "DenseReluDense" in name), (
            name
        )


def test_a_shard_cannot_be_saved_as_if_it_were_the_model(two, tmp_path):
    with pytest.raises(RankError, match="call export_pretrained"):
        two.run(lambda: parallelize(tiny_neox(), Mesh(tp=2)).save_pretrained(tmp_path))


def test_a_policy_of_ones_own(two):
    class Mine(nn.Sequential):
        pass

    def run():
        whole = seeded(lambda: Mine(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 3)))
        policy = Policy({"[02]": rules.Column()}) | {"2": rules.Row()}
        assert_close(parallelize(twin(whole), Mesh(tp=2), policy=policy)(randn(3)), whole(randn(3)))
        register_policy(Mine, policy)
        assert len(parallelize(whole, Mesh(tp=2))[0].weight) == 3 - rank()

    two.run(run)


def test_a_policy_prints_and_previews_without_ranks_or_weights():
    model = tiny_neox().to("meta")
    policy = policy_for(model)
    assert "*.attention.dense" in repr(policy) and "Row(heads='num_attention_heads')" in repr(policy)
    assert "<b>" not in Policy({"<b>": rules.Row()})._repr_html_()
    assert "forward: {'all_reduce': 5, 'all_gather': 1}" in repr(policy.preview(model, Mesh(dp=512, tp=3)))


@pytest.mark.parametrize(
    ("table", "tp", "words"),
    [
        ({"*.nothing": rules.Row()}, 2, "matches no module"),
        ({"*.mlp": rules.Row()}, 2, "for an nn.Linear, not a LlamaMLP"),
        ({"*.o_proj": rules.Row(heads="n_heads")}, 2, "config has no 'n_heads'"),
        ({"*.self_attn": rules.Attention(dropout="p")}, 2, "no attribute 'p'"),
        ({"lm_head": rules.Column()}, 2, "one tied weight"),
        (None, 6, "use from 1 to 5 ranks"),
    ],
)
def test_a_policy_that_cannot_apply_says_why_before_anything_is_sent(table, tp, words):
    with pytest.raises(ValueError, match=words):
        parallelize(tiny("LlamaForCausalLM", tie_word_embeddings=True), Mesh(tp=tp), policy=table)


T5_SMALL, FLAN_SMALL = "google-t5/t5-small", "google/flan-t5-small"
ANSWERS = {T5_SMALL: "Das Haus ist wunderbar.", FLAN_SMALL: "Das Haus ist schön."}
SLOW = [(T5_SMALL, 3), (T5_SMALL, 4), (FLAN_SMALL, 2), (FLAN_SMALL, 3), (FLAN_SMALL, 4)]
SLOW += [
    ("openai-community/gpt2", 2),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
    ("EleutherAI/pythia-70m", 3),
]


@pytest.mark.parametrize(
    ("name", "size"), [(T5_SMALL, 2), *(pytest.param(*c, marks=pytest.mark.full) for c in SLOW)]
)
def test_real_weights_give_the_same_logits_loss_gradients_and_text(clusters, tmp_path, name, size):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = dict(tokenizer("translate English to German: The house is wonderful.", return_tensors="pt"))

    def results(model):
        tied = model.lm_head.weight is model.get_input_embeddings().weight
        output = model(**prompt, labels=prompt["input_ids"])
        output.loss.backward()
        return (
            tied,
            model.generate(**prompt, max_new_tokens=10)[0].tolist(),
            output.logits.detach(),
            output.loss.detach(),
        )

    auto = AutoModelForSeq2SeqLM if name in ANSWERS else AutoModelForCausalLM
    tied, text, *numbers = results(whole := auto.from_pretrained(name, dtype=torch.float64))
    assert name not in ANSWERS or tokenizer.decode(text, skip_special_tokens=True) == ANSWERS[name]
    save_file({key: p.grad for key, p in whole.named_parameters()}, tmp_path / "grads")

    def run():
        model = load_sharded(name, Mesh(tp=size), dtype=torch.float64)
        my_tied, my_text, *mine = results(model)
        assert (my_tied, my_text) == (tied, text)
        pairs = list(zip(mine, numbers))
        pairs += [
            (p.grad, layout_of(p).shard(safe_open(tmp_path / "grads", "pt").get_tensor(k)))
            for k, p in model.named_parameters()
        ]
        for got, want in pairs:  # T5's and Llama's norms work in float32 even in a float64 model
            assert (got - want).norm() <= 1e-5 * want.norm() + 1e-9

    clusters(size).run(run)
    (tmp_path / "grads").unlink()


@pytest.mark.full
@pytest.mark.parametrize("name", ["T5Model", "T5EncoderModel"])
def test_the_other_t5_classes_on_real_weights(four, name):
    def run():
        import transformers

        cls = getattr(transformers, name)
        whole = cls.from_pretrained(FLAN_SMALL, dtype=torch.float64)
        model = load_sharded(FLAN_SMALL, Mesh(tp=4), model_class=cls, dtype=torch.float64)
        got, want = (each(**batch(whole))[0] for each in (model, whole))
        for output in got, want:
            output.backward(randn(*want.shape))
        grads = [
            (p.grad, layout_of(p).shard(whole.get_parameter(k).grad)) for k, p in model.named_parameters()
        ]
        assert all((a - b).norm() <= 1e-5 * b.norm() + 1e-9 for a, b in [(got, want), *grads])

    four.run(run)


@pytest.mark.full
def test_the_courses_policy_for_bert_on_real_weights(clusters):
    from transformers import BertForMaskedLM

    name, ids = "google-bert/bert-base-uncased", token_ids(2, 7, vocabulary=30000)
    policy = runpy.run_path(str(Path(__file__).parents[1] / "labs/03_t5_policy/solutions.py"))[
        "bert_blocks"
    ]()
    expected = BertForMaskedLM.from_pretrained(name, dtype=torch.float64)(ids).logits.detach()
    clusters(3).run(
        lambda: assert_close(
            load_sharded(name, Mesh(tp=3), policy=policy, dtype=torch.float64)(ids).logits, expected
        )
    )


def test_a_rule_prints_every_option_that_is_not_its_default():
    assert repr(rules.Row(input_is_split=False)) == "Row(input_is_split=False)"
    assert repr(rules.Row(input_is_split=True)) == "Row()"
