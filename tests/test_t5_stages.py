import pytest
import torch
import torch.nn.functional as F
from helpers import randn, token_ids, twin
from test_policies import tiny
from torch.testing import assert_close

from lablib import (
    Cluster,
    Mesh,
    Pipeline,
    Schedule,
    T5Masks,
    T5Stage,
    clip_grad_norm_,
    comm,
    full_state_dict,
    layout_of,
    load_sharded,
    split_stages,
    vocab_parallel_cross_entropy,
)
from lablib.models.t5_pipeline import place_t5_layers

T5, FORMS = "T5ForConditionalGeneration", ["dense", "unfused", "compact"]
SOURCE, TARGET = [7, 3, 5, 1], [2, 5, 5, 1]


def inputs(form="dense"):
    """Ours, and the same for transformers."""
    masks, ids, decoder_ids = (
        T5Masks.from_lengths(SOURCE, TARGET, form=form),
        token_ids(4, 7),
        token_ids(4, 5, seed=1),
    )
    decoder_ids[:, 0] = 0  # the start token is the padding id
    theirs = dict(zip(["attention_mask", "decoder_attention_mask"], masks.to_transformers()))
    return (
        ids,
        {"decoder_input_ids": decoder_ids, **masks._asdict()},
        theirs | {"input_ids": ids, "decoder_input_ids": decoder_ids},
    )


@pytest.mark.parametrize(
    ("counts", "placed"),
    [
        ((6, 6, 3), ([6], [3, 3])),
        ((8, 8, 5), ([4, 4], [3, 3, 2])),
        ((12, 4, 4), ([4, 4, 4], [4])),
        ((6, 0, 4), ([1, 2, 2, 1], [])),
    ],
)
def test_placement(counts, placed):
    assert place_t5_layers(*counts) == placed


def test_the_shapes_and_polarity_of_each_form():
    def shapes(form):
        masks = T5Masks.from_lengths([512] * 4, [128] * 4, form=form)
        return [
            m and [tuple(t.shape) for t in m] if not torch.is_tensor(m) else tuple(m.shape) for m in masks
        ]

    assert shapes("dense") == [(4, 1, 512, 512), (4, 1, 128, 128), (4, 1, 128, 512)]
    assert shapes("unfused") == [(4, 1, 512, 512), None, (4, 1, 128, 512)]
    assert shapes("compact") == [(4, 1, 1, 512), None, [(4, 1, 1, 128), (4, 1, 1, 512)]]
    assert T5Masks.from_lengths([1, 1], [2, 3]).decoder_attn_mask[0, 0].int().tolist() == [
        [0, 1, 1],
        [0, 0, 1],
        [1, 1, 1],
    ]
    with pytest.raises(ValueError, match="not token ids"):
        T5Masks.from_transformers(token_ids(2, 3), token_ids(2, 3))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_every_form_gives_transformers_logits_at_real_positions_and_no_nan(form, attention):
    model, (ids, ours, theirs) = tiny(T5, attn_implementation=attention), inputs(form)
    assert [mask.sum(1).tolist() for mask in list(theirs.values())[:2]] == [SOURCE, TARGET]
    logits, real = T5Stage(model)(ids, **ours), theirs["decoder_attention_mask"].bool()
    assert_close(logits[real], model(**theirs).logits[real])
    logits.sum().backward()
    assert logits.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters())


def test_no_pre_process_no_post_process_and_saving_and_loading_state():
    model, (ids, ours, _) = tiny(T5), inputs()
    expected = T5Stage(model)(ids, **ours, lm_labels=token_ids(4, 5))

    def four_stages(of):
        for side, other in ("encoder", "decoder"), ("decoder", "encoder"):
            for i in 0, 1:
                yield T5Stage(
                    of,
                    pre_process=i == 0,
                    post_process=i == 1,
                    **{f"add_{other}": False, f"{side}_layers": [i]},
                )

    a, b, c, d = loaded = list(four_stages(type(model)(model.config).double().eval()))
    for stage, original in zip(loaded, four_stages(model)):
        assert set(original.state_dict()) < set(model.state_dict())
        stage.load_state_dict(original.state_dict())
    assert not any("embed" in key for key in b.state_dict()) and not any(
        "final" in key or "head" in key for key in c.state_dict()
    )
    with pytest.raises(ValueError, match="set_input_tensor first"):
        b(**ours)
    b.set_input_tensor(a(ids, **ours))
    c.set_input_tensor(memory := b(**ours))
    d.set_input_tensor([hidden := c(**ours), memory])
    assert hidden.shape == (5, 4, 20) and expected.shape == (4, 5)
    assert_close(d(**ours, lm_labels=token_ids(4, 5)), expected)
    for bad, words in (
        (lambda: a.set_input_tensor([memory] * 2), "one tensor"),
        (lambda: a(ids, None, ids), "boolean"),
    ):
        with pytest.raises(ValueError, match=words):
            bad()


def pipelined(name, mesh, schedule, sizes=None, **changes):
    whole, (ids, ours, theirs) = tiny(name, num_layers=3, **changes), inputs("compact")
    stages = split_stages(twin(whole), mesh, schedule=schedule, sizes=sizes, gather_logits=name != T5)
    if name == "T5EncoderModel":
        theirs = {key: theirs[key] for key in ("input_ids", "attention_mask")}
    real, output = theirs.get("decoder_attention_mask", theirs["attention_mask"]), whole(**theirs)[0]
    if name == T5:
        target = token_ids(4, 5, seed=3).masked_fill(real == 0, -100)
        expected = F.cross_entropy(output.transpose(1, 2), target, reduction="sum")
    else:
        target = randn(*output.shape) * real[..., None]
        expected = (output * target).sum()

    def loss(y, target):
        return (
            vocab_parallel_cross_entropy(y, target, mesh["tp"], reduction="sum")
            if name == T5
            else (y * target).sum()
        )

    expected.backward()
    assert Pipeline(stages, schedule, loss, reduction="sum").step(
        ids, target=target, **ours
    ) == pytest.approx(expected.item())
    # T5's norm works in float32 whatever the model's dtype, so gradients agree only that far.
    for key, p in stages.model.named_parameters():
        assert_close(p.grad, layout_of(p).shard(whole.get_parameter(key).grad), rtol=1e-5, atol=1e-5)
    assert_close(
        clip_grad_norm_(stages, 1), torch.nn.utils.clip_grad_norm_(whole.parameters(), 1), rtol=1e-6, atol=0
    )
    assert_close(full_state_dict(stages), dict(whole.state_dict()))


@pytest.mark.parametrize(
    "case",
    [
        (T5, Mesh(pp=4), Schedule.one_f_one_b(4, 3), ([3], [1, 1, 1])),
        (T5, Mesh(pp=2, tp=2), Schedule.interleaved(2, 2)),
        (T5, Mesh(tp=4), Schedule.gpipe(1, 2)),
        ("T5Model", Mesh(pp=4), Schedule.gpipe(4, 2)),
        ("T5EncoderModel", Mesh(pp=2, tp=2), Schedule.gpipe(2, 2)),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def test_a_pipeline_gives_every_gradient(four, case):
    four.run(pipelined, *case)


@pytest.fixture(scope="module")
def eight():
    with Cluster(8, device="cpu", preload=["transformers.models.t5.modeling_t5"]) as cluster:
        yield cluster


def test_two_encoder_stages_two_decoder_stages_and_tp_two(eight):
    eight.run(pipelined, T5, Mesh(pp=4, tp=2), Schedule.one_f_one_b(4, 4), feed_forward_proj="gated-gelu")


@pytest.mark.full
def test_megatrons_own_configuration(eight, tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=29184, d_model=768, d_kv=64, num_heads=12, d_ff=3072, num_layers=12)
    whole = T5ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    ids, real = torch.arange(4).repeat(2, 1), T5Masks.from_lengths([4, 3], [2, 4])
    source, target = real.to_transformers()
    with torch.no_grad():
        expected = whole(ids, source, ids, target).logits

    @torch.no_grad()
    def run():
        mesh = Mesh(pp=2, tp=4)
        first = mesh["pp"].index == 0
        stage = load_sharded(tmp_path, mesh, gather_logits=False).t5_stages[mesh["pp"].index]
        assert (stage.add_encoder, stage.add_decoder, stage.pre_process, stage.post_process) == (
            first,
            not first,
            True,
            True,
        )
        assert (
            len((stage.encoder if first else stage.decoder).block) == 12 and (stage.encoder is None) != first
        )
        hidden, masks = torch.zeros(4, 2, 768), [torch.ones(1, 4, 4, dtype=torch.bool)] * 3
        assert first or stage(ids, ids, *masks, output_encoder_hidden_only=True) is None
        assert not first or stage(ids, ids, *masks, output_encoder_hidden_only=True).shape == hidden.shape
        stage.set_input_tensor(hidden)
        assert (stage.encoder.input_tensor if first else stage.encoder_hidden_state) is hidden
        for output in stage(ids, ids, *masks), stage(None, ids, *masks, encoder_hidden_states=hidden):
            assert output.shape == ((4, 2, 768) if first else (2, 4, 7296)) and output.isfinite().all()
        if first:
            return comm.send(stage(ids, ids, *real), mesh["pp"], 1)
        stage.set_input_tensor(comm.recv(hidden, mesh["pp"], 0))
        logits = comm.all_gather(stage(ids, ids, *real), mesh["tp"], dim=-1)
        return assert_close(logits[target.bool()], expected[target.bool()], rtol=1e-4, atol=1e-4)

    eight.run(run)
