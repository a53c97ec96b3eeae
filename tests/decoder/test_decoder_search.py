"""Choosing tokens, against transformers' `generate` and its logits processors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import PROMPTS, reference
from scipy.stats import chisquare
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lablib import PerRow
from lablib.decoder.request import Options
from lablib.decoder.sampling import distribution, draw
from lablib.kernels import choose_kernels

ENDS = [0, 3, 12, 20, 33, 41, 50]  # many, so that beams end at different steps


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"eos_token_id": ENDS},
        {"eos_token_id": ENDS, "min_new_tokens": 6},
        {  # an end token alone is not banned, but a longer word that ends in one is
            "eos_token_id": ENDS,
            "min_new_tokens": 2,
            "bad_words_ids": [[end] for end in ENDS] + [[token, end] for token in range(20) for end in ENDS],
        },
        {
            "bad_words_ids": [[token] for token in range(20, 45)]
            + [[a, b] for a in range(20) for b in range(1, 10)]
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_each_row_gets_what_transformers_gives_it_alone(tiny, beams, options):
    prompts = (
        PROMPTS[1:] if "bad_words_ids" in options else PROMPTS
    )  # theirs skips a word longer than the row
    out = tiny.decoder.generate(prompts, 12, num_beams=beams, **options)
    assert out.tokens == [
        reference(tiny.model, prompt, 12, num_beams=beams, **options)[0] for prompt in prompts
    ]


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
def test_beams_end_and_rank_as_in_transformers(tiny, early_stopping, length_penalty):
    options = {"num_beams": 4, "early_stopping": early_stopping, "length_penalty": length_penalty}
    out = tiny.decoder.generate(PROMPTS, 14, eos_token_id=ENDS, **options)
    for row, prompt in enumerate(PROMPTS):
        tokens, scores = reference(tiny.model, prompt, 14, eos_token_id=ENDS, **options)
        assert out.tokens[row] == tokens and out.scores[row] == pytest.approx(scores, abs=1e-4)
        assert out.finish_reasons[row] == ["eos" if beam[-1] in ENDS else "length" for beam in tokens]


@pytest.mark.parametrize("beams", [1, 4])
def test_log_probs_are_those_of_a_pass_with_no_cache(tiny, beams):
    out = tiny.decoder.generate(PROMPTS, 10, num_beams=beams)
    for prompt, row, row_log_probs in zip(PROMPTS, out.tokens, out.log_probs):
        for tokens, log_probs in zip(row, row_log_probs):
            table = tiny.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].log_softmax(1)
            assert_close(torch.tensor(log_probs), table[range(len(tokens)), tokens], atol=1e-4, rtol=0)


def test_a_high_diversity_rate_leaves_each_beam_its_own_first_token(tiny):
    def first_tokens(rate):
        out = tiny.decoder.generate(PROMPTS, 8, num_beams=4, diversity_rate=rate, eos_token_id=[])
        return [len({beam[0] for beam in row}) for row in out.tokens]

    assert first_tokens(100) == [4] * 5 and max(first_tokens(0)) < 4


def test_a_stop_sequence_ends_its_row_and_stays(tiny):
    free = [row[0] for row in tiny.decoder.generate(PROMPTS[:3], 10, eos_token_id=[]).tokens]
    stops = PerRow([[free[0][2:4]], None, [[PROMPTS[2][-1], free[2][0]]]])  # the last reaches into the prompt
    out = tiny.decoder.generate(PROMPTS[:3], 10, eos_token_id=[], stop_sequences=stops)
    assert out.tokens == [[free[0][:4]], [free[1]], [free[2][:1]]]
    assert out.finish_reasons == [["stop"], ["length"], ["stop"]] and out.lengths == [[4], [10], [1]]


def test_token_zero_can_be_banned_and_so_can_too_many(tiny):
    others = [[token] for token in range(53) if token != 9]
    assert tiny.decoder.generate([[5]], 3, bad_words_ids=others, eos_token_id=[]).tokens == [[[9, 9, 9]]]
    for options in {}, {"top_k": 5}, {"top_p": 0.5}, {"num_beams": 2}:
        with pytest.raises(ValueError, match="bans them all"):
            tiny.decoder.generate([[5]], 3, bad_words_ids=[*others, [9]], eos_token_id=[], **options)


@given(
    st.integers(0, 999),
    st.sampled_from([0.3, 1.0, 2.5]),
    st.sampled_from([0, 1, 7, 300, 999]),
    st.sampled_from([0.0, 0.1, 0.6, 0.95, 1.0]),
    st.sampled_from(["numba", "torch"]),
)
def test_filters_equal_transformers_processors(seed, temperature, top_k, top_p, kernels):
    logits = 3 * torch.randn(401, generator=torch.Generator().manual_seed(seed))
    theirs = TemperatureLogitsWarper(temperature)(None, logits.double()[None])
    theirs = TopKLogitsWarper(top_k)(None, theirs) if top_k else theirs
    theirs = TopPLogitsWarper(top_p)(None, theirs)[0].log_softmax(0).numpy()
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p)
    ids, log_probs = distribution(
        logits, options, choose_kernels(kernels, torch.device("cpu"), torch.float32)
    )
    assert sorted(ids) == np.isfinite(theirs).nonzero()[0].tolist()
    np.testing.assert_allclose(log_probs, theirs[ids], atol=1e-9)


@pytest.mark.parametrize("varying", ["seed", "step"])
def test_pairs_of_draws_fit_the_distribution_and_are_independent(varying):
    ids, p = np.array([0, 1, 2, 3, 50_000]), np.array([0.4, 0.25, 0.2, 0.1, 0.05])
    draws = np.array([draw(ids, np.log(p), **{"seed": 7, "step": 0, varying: i}) for i in range(20_000)])
    seen = np.bincount(draws[::2] * 5 + draws[1::2], minlength=25)
    assert chisquare(seen, np.outer(p, p).ravel() * 10_000).pvalue > 0.01


def test_generated_tokens_fit_the_filtered_distribution(tiny):
    best, ids = (tiny.model(torch.tensor([[5]])).logits[0, 0].detach().double() / 1.5).topk(6)
    out = tiny.decoder.generate([[5]] * 3000, 1, top_k=6, temperature=1.5, seed=0)
    seen = [sum(row == [[token]] for row in out.tokens) for token in ids.tolist()]
    assert chisquare(seen, best.softmax(0).numpy() * 3000).pvalue > 0.01


def test_a_sample_depends_on_its_own_row_and_seed_only(tiny):
    heats = [0.5, 1.0, 2.0, 1.0, 3.0]
    together = tiny.decoder.generate(PROMPTS, 10, temperature=PerRow(heats), seed=40).tokens
    for row, prompt in enumerate(PROMPTS):
        assert tiny.decoder.generate([prompt], 10, temperature=heats[row], seed=40 + row).tokens == [
            together[row]
        ]
    same = tiny.decoder.generate([[5]] * 3, 10, do_sample=True, seed=PerRow([1, 1, 2])).tokens
    assert same[0] == same[1] != same[2]
    assert tiny.decoder.generate(PROMPTS, 5, top_k=9, do_sample=False) == tiny.decoder.generate(PROMPTS, 5)


def test_edges(tiny):
    generate = tiny.decoder.generate
    assert generate([[]], 4) == generate([""], 4) == generate([[1]], 4) == generate(torch.tensor([[1]]), 4)
    assert (
        generate([], 4).tokens == [] and generate([[5]], 0).tokens == [[[]]] and generate([[5]]).texts is None
    )
    assert generate([[5] * 598], 2, eos_token_id=[]).lengths == [[2]]
    assert len(generate([[5]], 1, num_beams=60).tokens[0]) == 53


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ([[5] * 590], {}, "590 tokens and 32 new ones, beyond the context of 600"),
        ([[5], [53]], {}, "prompt 1 has the id 53"),
        ([[-1]], {}, "outside the vocabulary"),
        ([[1.5]], {}, "list of whole numbers"),
        ([5, 6], {}, "list of whole numbers"),
        ("Hello", {}, "for one prompt, write"),
        (["Hello"], {}, "no tokenizer"),
        ([[5]], {"temperature": 0}, "temperature is a number above 0"),
        ([[5]], {"temperature": float("nan")}, "temperature"),
        ([[5]], {"top_p": 1.5}, "from 0 to 1"),
        ([[5]], {"top_k": [1]}, "PerRow"),
        ([[5]], {"top_k": PerRow([1, 2])}, "2 values for 1 prompts"),
        ([[5]], {"topk": 3}, "try top_k"),
        ([[5]], {"early_stopping": "always"}, "True, False or 'never'"),
        ([[5]], {"num_beams": 2, "top_k": 4}, "does not sample"),
        ([[5]], {"stop_sequences": [[]]}, "empty entry"),
        ([[5]], {"bad_words_ids": [[99]]}, "outside the vocabulary"),
        ([[5]], {"microbatches": 0}, "from 1 up"),
        ([[5]] * 5000, {"num_beams": 1024, "max_new_tokens": 599}, "KV cache would take"),
    ],
)
def test_bad_input_is_named(tiny, prompts, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        tiny.decoder.generate(prompts, **options)
