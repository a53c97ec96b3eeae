"""Prompts in every container, and requests of every size: read as they were meant, or refused."""

import itertools

import numpy as np
import pytest
import torch
from oracle import PROMPTS, reference
from torch.testing import assert_close
from transformers import AutoTokenizer, BatchEncoding

from lablib import PerRow
from lablib.decoder import decoder as decoder_module

PYTHIA = "EleutherAI/pythia-70m"


def padded(side):
    """PROMPTS, padded with an id that is outside the vocabulary, so that it cannot be read unnoticed."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, PROMPTS)), True, 99, side)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids != 99).long()})


@pytest.fixture(scope="module")
def expected(tiny):
    return [reference(tiny.model, prompt, 5)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.tolist, torch.Tensor.numpy])
def test_a_padded_batch_is_read_without_its_padding(tiny, expected, side, form):
    batch = {key: form(value) for key, value in padded(side).items()}
    generate = tiny.decoder.generate
    assert generate(batch, 5).tokens == expected
    assert generate(**batch, max_new_tokens=5).tokens == expected
    assert generate(batch["input_ids"], 5, attention_mask=batch["attention_mask"]).tokens == expected
    rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
    assert generate(rows, 5).tokens == expected
    assert generate(rows[2], 5).tokens == expected[2:3]
    assert [token.id for token in tiny.decoder.stream(batch, 5) if token.row == 0] == expected[0][0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_of_a_padded_batch_stay_in_their_places(tiny, side):
    batch = padded(side)
    real = batch.attention_mask.bool()
    theirs = tiny.model(batch.input_ids * real, attention_mask=real).logits
    assert_close(tiny.decoder.logits(**batch), theirs * real[..., None], atol=1e-4, rtol=0)


def test_a_real_tokenizers_output_means_its_text(pythia):
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA, pad_token="<|endoftext|>")
    texts = ["One, two, three,", "Hello"]
    tokens = pythia.generate(texts, 3).tokens
    for batch in tokenizer(texts), tokenizer(texts, padding=True, return_tensors="pt", return_length=True):
        assert pythia.generate(batch, 3).tokens == tokens
    assert pythia.generate(tokenizer(texts[0]), 3).tokens == tokens[:1]
    banned = pythia.generate(texts, 3, bad_words_ids=tokenizer([" four", ","])).tokens
    assert banned == pythia.generate(texts, 3, bad_words_ids=[" four", [13]]).tokens != tokens


def test_other_ordered_containers_are_read_in_order(tiny, expected):
    for row in tuple, iter, np.array, np.uint8, torch.tensor, lambda ids: list(torch.tensor(ids)):
        assert tiny.decoder.generate(map(row, PROMPTS), 5).tokens == expected


@pytest.mark.parametrize("container", [iter, set])
def test_an_option_holds_for_every_row_whatever_holds_it(tiny, expected, container):
    firsts = [row[0][0] for row in expected]
    words = [(token,) for token in firsts]
    for name, value in ("eos_token_id", firsts), ("stop_sequences", words), ("bad_words_ids", words):
        out = tiny.decoder.generate(PROMPTS, 5, **{name: container(value)})
        assert out == tiny.decoder.generate(PROMPTS, 5, **{name: value})


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ({(5, 6), (7, 8)}, "not the set"),
        ([{5, 6}], "not the set"),
        ([b"\5\6"], "not the bytes"),
        ([bytearray([5])], "not the bytearray"),
        ({"first": [5]}, "no 'input_ids'"),
        ([{5: 6}], "no 'input_ids'"),
        ([[True, False]], "has the bool"),
        (torch.ones(1, 2, dtype=torch.bool), "has the bool"),
        ([[torch.tensor(True)]], "has the Tensor"),
        (np.ones((1, 2)), "has the float"),
        (torch.tensor(5), "not the Tensor"),
        ({"input_ids": ["5"]}, "not the str"),
        ({"input_ids": [[5]], "position_ids": [[3]]}, "'position_ids', which the decoder cannot use"),
        ({"input_ids": [[5], [6]], "attention_mask": [[1]]}, "1 rows and input_ids 2"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "1 entries for 2 ids"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "1 for a token and 0 for padding"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "has a gap"),
        ([{"input_ids": [[5], [6]]}], "a batch of 2 rows"),
    ],
)
def test_what_would_be_misread_is_refused(tiny, prompts, words):
    for call in tiny.decoder.generate, tiny.decoder.stream, tiny.decoder.logits:
        with pytest.raises((TypeError, ValueError), match=words):
            call(prompts)


def test_options_that_would_be_misread_are_refused(tiny):
    for values in {1, 2}, {0: 1}, "12":
        with pytest.raises(TypeError, match="PerRow's argument is a list"):
            PerRow(values)
    for options in {"eos_token_id": True}, {"eos_token_id": ""}, {"bad_words_ids": [b"\5"]}, {"top_p": True}:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            tiny.decoder.generate([[5]], **options)


def test_a_stop_string_may_be_a_special_token(pythia):
    options = {"eos_token_id": [], "bad_words_ids": [[token] for token in range(1, pythia.config.vocabulary)]}
    out = pythia.generate(["Hello"], 2, stop_sequences=["<|endoftext|>"], **options)
    assert out.tokens == [[[0]]] and out.finish_reasons == [["stop"]]


def test_a_huge_text_is_refused_after_a_small_part_is_tokenised(pythia, monkeypatch):
    encode = pythia.tokenizer.encode
    seen = []
    monkeypatch.setattr(pythia.tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    text = "to be or not " * 1_500_000
    for prompts, options in ([text], {}), ([[5]], {"bad_words_ids": [text]}):
        with pytest.raises(ValueError, match="19,500,000 characters, far beyond the context"):
            pythia.generate(prompts, **options)
    assert sum(seen) < len(text) / 100
    with pytest.raises(TypeError, match="for one prompt") as refusal:
        pythia.generate(text)
    assert len(str(refusal.value)) < 200


def test_a_long_text_of_few_tokens_fits(pythia):
    text = ("-" * 64 + "=" * 64) * 1024
    assert len(pythia.tokenizer.encode(text)) == pythia.config.context
    assert pythia.generate([text], 0).tokens == [[[]]]


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (itertools.repeat([5]), {}, "prompts has more than 100,000 entries"),
        (torch.ones(1, 1, dtype=torch.long).expand(10**10, 1), {}, "more than 100,000 entries"),
        ([itertools.repeat(5)], {}, "prompt 0 has more than 4,000,000 entries"),
        ([[5] * 500] * 10_000, {}, "more than 4,000,000 tokens in the batch"),
        ([[5]] * 100, {"num_beams": 1024, "max_new_tokens": 1}, "102,400 beams in all"),
        ([[5]], {"max_new_tokens": 10**30}, "beyond the context"),
        ([[5]], {"temperature": 10**400}, "temperature is a number"),
        ([[5]], {"stop_sequences": itertools.repeat([5])}, "stop_sequences has more than"),
        ([[5]], {"num_beams": 1024, "eos_token_id": [5] * 100}, "use fewer of either"),
    ],
)
def test_huge_requests_are_refused(tiny, prompts, options, words):
    with pytest.raises(ValueError, match=words):
        tiny.decoder.generate(prompts, **options)


def test_logits_count_against_free_memory(pythia, monkeypatch):
    monkeypatch.setattr(decoder_module, "free_bytes", lambda device: 10**8)  # twice what the caches take
    with pytest.raises(ValueError, match="with the logits"):
        pythia.logits([[5] * 2000])
    with pytest.raises(ValueError, match="with the logits"):
        pythia.generate([[5]] * 1000, 2)


def test_any_number_of_microbatches_gives_the_same(tiny, expected):
    assert tiny.decoder.generate(PROMPTS, 5, microbatches=10**12).tokens == expected
