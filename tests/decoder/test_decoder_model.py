"""The decoder's logits and its split over ranks, against transformers."""

import itertools

import pytest
import torch
from helpers import saved_neox, token_ids, with_meta_default
from oracle import PROMPTS, on_mesh, reference
from torch.testing import assert_close

from lablib import Decoder, Mesh, PerRow, RankError, device, rank, trace
from lablib.decoder.config import Config
from lablib.kernels import Kernels

MESHES = [
    (2, 1),
    (1, 2),
    (2, 2),
    (4, 1),
    (1, 3),
]  # 6 heads, 3 layers, 70 features and 53 tokens: little divides
VARIANTS = {
    "sequential": {"use_parallel_residual": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    "whole rotary": {"rotary_pct": 1.0, "rotary_emb_base": 50, "hidden_act": "relu"},
    "tied, no bias": {"tie_word_embeddings": True, "attention_bias": False, "hidden_act": "silu"},
    "long heads": {"num_attention_heads": 1, "hidden_size": 80},
}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_follow_the_config(tmp_path, variant, kernels):
    model, ids = saved_neox(tmp_path, **VARIANTS[variant]), token_ids(2, 150)  # two chunks, cut within a row
    decoder = Decoder.from_pretrained(tmp_path, kernels=kernels)
    assert_close(decoder.logits(ids), model(ids).logits, atol=1e-4, rtol=0)
    assert_close(decoder.reference_logits(ids), model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (2, 2)])
def test_the_plain_forward_gives_what_the_launches_and_transformers_give(
    clusters, tmp_path, tp, pp, parallel
):
    model = saved_neox(tmp_path, use_parallel_residual=parallel)
    ids = token_ids(2, 9)

    def work(decoder):
        return torch.stack([decoder.reference_logits(ids), decoder.logits(ids)])

    plain, launched = on_mesh(clusters, tp, pp, tmp_path, work)
    assert_close(plain, launched, atol=1e-4, rtol=0)
    assert_close(plain, model(ids).logits, atol=1e-4, rtol=0)


def test_the_plain_forward_reads_int8_weights_and_skips_padding(tmp_path):
    saved_neox(tmp_path, hidden_size=96)  # more inputs than share one scale
    decoder = Decoder.from_pretrained(tmp_path, quantize="int8")
    batch = {"input_ids": token_ids(2, 5), "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]]}
    assert_close(decoder.reference_logits(**batch), decoder.logits(**batch), atol=1e-4, rtol=0)


def test_a_decoder_runs_on_kernels_of_one_s_own(tiny):
    class Watching(Kernels):
        def attention(self, qkv, keys, values, table, *others):
            self.table = table
            return super().attention(qkv, keys, values, table, *others)

    kernels = Watching(device(), torch.float32)
    decoder = Decoder.from_pretrained(tiny.folder, kernels=kernels)
    assert decoder.generate(PROMPTS, 4).tokens == tiny.decoder.generate(PROMPTS, 4).tokens
    decoder.generate([[5, 6]], 3, num_beams=2, eos_token_id=[])
    assert kernels.table[:, :2].tolist() == [[0, 1], [0, 1]]  # beams share the prompt's slots
    for conflict in {"dtype": torch.float16}, {"quantize": "int8"}:
        with pytest.raises(ValueError, match="drop dtype= and quantize="):
            Decoder.from_pretrained(tiny.folder, kernels=kernels, **conflict)
    with pytest.raises(ValueError, match="device is 'cpu', 'cuda'"):
        Decoder.from_pretrained(tiny.folder, kernels=Kernels(torch.device("meta"), torch.float32))


@pytest.mark.parametrize(("tp", "pp"), MESHES)
def test_any_mesh_gives_the_same_logits_and_tokens(clusters, tiny, tp, pp):
    ids = token_ids(3, 100)
    logits = on_mesh(clusters, tp, pp, tiny.folder, lambda decoder: decoder.logits(ids))
    assert_close(logits, tiny.model(ids).logits, atol=1e-4, rtol=0)
    mixed = {
        "num_beams": PerRow([1, 3, 1, 2, 1]),
        "top_k": PerRow([None, None, 5, None, 0]),
        "max_new_tokens": PerRow([9, 12, 3, 7, 20]),
        "seed": 3,
    }

    def work(decoder):
        return [decoder.generate(PROMPTS, microbatches=count, **mixed) for count in (None, 2, 5)]

    for out in on_mesh(clusters, tp, pp, tiny.folder, work):
        assert out.tokens == tiny.decoder.generate(PROMPTS, **mixed).tokens


@pytest.mark.parametrize(("parallel", "per_layer"), [(True, 1), (False, 2)])
def test_a_layer_takes_one_all_reduce_or_two(clusters, tmp_path, parallel, per_layer):
    model, ids = saved_neox(tmp_path, use_parallel_residual=parallel), token_ids(1, 5)

    def work(decoder):
        with trace() as t:
            logits = decoder.logits(ids)
        with trace() as plain:
            decoder.reference_logits(ids)
        assert plain.counts == t.counts
        return t.counts["all_reduce"], logits.tolist()

    count, logits = on_mesh(clusters, 2, 1, tmp_path, work)
    assert count == 3 * per_layer + 1  # and one for the embedding
    assert_close(torch.tensor(logits), model(ids).logits, atol=1e-4, rtol=0)


def test_all_stages_stop_at_the_step_where_the_last_row_ends(clusters, tiny):
    ends = PerRow([row[0][3] for row in tiny.decoder.generate(PROMPTS, 4, min_new_tokens=4).tokens])

    def work(decoder):
        with trace() as t:
            out = decoder.generate(PROMPTS, 500, eos_token_id=ends)
        return out, t.counts["broadcast"]

    out, steps = on_mesh(clusters, 1, 2, tiny.folder, work)
    assert out.finish_reasons == [["eos"]] * 5 and steps == max(n for (n,) in out.lengths) <= 4


def test_prompts_longer_than_a_chunk_and_of_unequal_length(clusters, tiny):
    prompts = [token_ids(n, seed=n).tolist() for n in (300, 1, 211, 513)]
    expected = [reference(tiny.model, prompt, 4)[0] for prompt in prompts]
    assert on_mesh(clusters, 2, 2, tiny.folder, lambda d: d.generate(prompts, 4).tokens) == expected


def test_padding_takes_no_work(clusters, tiny):
    def work(decoder):
        with trace() as t:
            decoder.generate(PROMPTS, 1)
        return {event.nbytes for event in t.events if event.op == "all_reduce"}

    assert on_mesh(clusters, 2, 1, tiny.folder, work) == {sum(map(len, PROMPTS)) * 48 * 4}


def test_ranks_hold_each_weight_once(four, tiny):
    folder = tiny.folder
    held = four.run(lambda: Decoder.from_pretrained(folder, Mesh(pp=2, tp=2), kernels="torch").nbytes)
    norms = sum(
        p.nbytes for name, p in tiny.model.named_parameters() if "norm" in name
    )  # on both ranks of a stage
    merged = 3 * 48 * 4  # a layer's two output biases become one
    assert sum(held) == sum(p.nbytes for p in tiny.model.parameters()) + norms - merged


@pytest.mark.parametrize("vocabulary", [10, 3000, 50_000])
def test_no_other_cut_has_a_lighter_busiest_stage(vocabulary):
    config = Config(layers=9, heads=4, head_size=32, inner=512, vocabulary=vocabulary, rotary=8)

    def busiest(edges):
        loads = [12 * 128**2 * (b - a) for a, b in itertools.pairwise(edges)]
        return max(*loads, loads[-1] + 128 * vocabulary)

    for count in range(1, 6):
        ours = [0, *(stage.stop for stage in config.stages(count))]
        assert busiest(ours) == min(
            busiest([0, *cut, 9]) for cut in itertools.combinations(range(1, 9), count - 1)
        )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_sums_are_fp32_whatever_the_files_hold(tmp_path, stored, kernels):
    model, ids = saved_neox(tmp_path, stored), token_ids(2, 20)
    exact = model(ids).logits
    assert_close(Decoder.from_pretrained(tmp_path, kernels=kernels).logits(ids), exact, atol=1e-4, rtol=0)
    narrow = Decoder.from_pretrained(tmp_path, kernels=kernels, dtype=stored).logits(ids)
    theirs = model.to(stored)(ids).logits.float()
    assert 0 < (narrow - exact).norm() < 1.5 * (theirs - exact).norm()


def test_no_tensor_is_made_without_naming_its_device(tiny):
    def work():
        decoder = Decoder.from_pretrained(tiny.folder, kernels="torch")
        options = {
            "num_beams": PerRow([2, 1]),
            "repetition_penalty": 1.2,
            "top_p": PerRow([None, 0.9]),
            "seed": 0,
        }
        logits = [method([[1, 2]]).tolist() for method in (decoder.logits, decoder.reference_logits)]
        return decoder.generate(PROMPTS[:2], 5, **options).tokens, logits

    assert with_meta_default(work) == work()


@pytest.mark.parametrize(
    ("mesh", "words"),
    [(Mesh(tp=7), "tp from 1 to 6"), (Mesh(pp=4), "pp from 1 to 3"), (Mesh(dp=2), "'tp' and 'pp' only")],
)
def test_a_mesh_that_cannot_work_is_refused(tiny, mesh, words):
    with pytest.raises(ValueError, match=words):
        Decoder.from_pretrained(tiny.folder, mesh)


def test_ranks_that_were_asked_different_things_are_told(two, tiny):
    folder = tiny.folder
    with pytest.raises(RankError, match="rank 1 got other prompts"):
        two.run(lambda: Decoder.from_pretrained(folder, Mesh(tp=2)).generate([[rank()]]))


def test_ranks_agree_on_a_sample_though_their_seeds_differ(clusters, tiny):
    first, second = on_mesh(
        clusters,
        2,
        1,
        tiny.folder,
        lambda d: [d.generate(PROMPTS, 8, do_sample=True).tokens for _ in range(2)],
    )
    assert first != second
