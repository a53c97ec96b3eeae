"""Real weights and real text."""

import functools

import pytest
import torch
from oracle import on_mesh, reference
from transformers import AutoModelForCausalLM, AutoTokenizer

NEAR_TIE, NEW, BEAMS = 0.03, 16, 3
TEXTS = [
    "Hello",
    "The capital of France is",
    "What is the boiling point of water?",
    "Hello,",
    "Gama start,",
    "def fibonacci(n):\n    if n < 2:",
    "1, 2, 3, 5, 8, 13,",
    "Der schnelle braune Fuchs springt",
    "今日は天気が",
    "I love 🙂 and",
    "   ",
    "Q: Who wrote Hamlet?\nA:",
    "SELECT name FROM users WHERE",
    "In 1969, two astronauts",
    "\\begin{equation} x^2 +",
    "Dear Sir or Madam,\n\nI am writing to",
    "The patient presented with",
    "<html><head><title>",
    "a",
    "A matrix can be cut by rows or by columns, and each choice decides which messages must follow. " * 4,
]
GRID = [(name, tp, pp) for name in ("70m", "160m") for tp, pp in [(1, 1), (2, 1), (1, 2), (2, 2), (3, 2)]]


@functools.cache
def expected(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text).input_ids for text in TEXTS]
    greedy, beams = ([reference(model, ids, NEW, num_beams=n)[0] for ids in prompts] for n in (1, BEAMS))
    return model, tokenizer, prompts, greedy, beams


@torch.no_grad()
def assert_a_near_tie(model, prompt, history, width):
    """Follow our search with the reference's scores to where it first departs from them: that must be a near tie."""
    live = [((), 0.0)]
    for kept in history:
        table = (
            model(torch.tensor([prompt + list(tokens) for tokens, _ in live])).logits[:, -1].log_softmax(1)
        )
        totals = {tokens: total + row for (tokens, total), row in zip(live, table)}
        live = [(tokens, float(totals[tokens[:-1]][tokens[-1]])) for tokens, _ in kept if tokens[-1] != 0]
        bar = torch.cat([row[1:] for row in totals.values()]).topk(width).values[-1]
        if shortfall := max(0, float(bar) - min(total for _, total in live)):
            assert shortfall < NEAR_TIE
            return
    scores = sorted(total for _, total in live)  # the same beams to the end, so only their order can differ
    assert min(b - a for a, b in zip(scores, scores[1:])) < NEAR_TIE


@pytest.mark.parametrize(
    ("size", "tp", "pp"),
    [
        case if case in [("70m", 1, 1), ("70m", 2, 2)] else pytest.param(*case, marks=pytest.mark.full)
        for case in GRID
    ],
)
def test_greedy_and_beams_equal_transformers(clusters, size, tp, pp):
    model, tokenizer, prompts, *theirs = expected(name := f"EleutherAI/pythia-{size}")
    ours = on_mesh(
        clusters,
        tp,
        pp,
        name,
        lambda d: [d.generate(TEXTS, NEW, num_beams=n, history=True) for n in (1, BEAMS)],
    )
    for out, wanted, width in zip(ours, theirs, (1, BEAMS)):
        differing = [row for row in range(len(TEXTS)) if out.tokens[row] != wanted[row]]
        print(f"{width} beams: near ties in rows {differing}")
        for row in differing:
            assert_a_near_tie(model, prompts[row], out.history[row], width)
        assert out.texts == [tokenizer.batch_decode(row, skip_special_tokens=True) for row in out.tokens]


def test_a_stream_adds_up_to_the_text_and_splits_no_character(pythia):
    prompts, options = ["今日は天気が", "🙂🙂🙂🙂", "Hello"], {"top_k": 20, "seed": 1}
    out, tokens = pythia.generate(prompts, 20, **options), list(pythia.stream(prompts, 20, **options))
    for row in range(3):
        own = [token for token in tokens if token.row == row]
        assert [[token.id for token in own]] == out.tokens[row]
        assert ["".join(token.text for token in own)] == out.texts[row]
        assert [token.finish_reason for token in own] == [None] * (len(own) - 1) + out.finish_reasons[row]
    assert any(token.text == "" for token in tokens)
    with pytest.raises(ValueError, match="cannot stream"):
        pythia.stream(prompts, num_beams=2)


def test_stops_and_bad_words_as_text(pythia):
    prompts = ["The capital of France is"]
    ((free,),) = pythia.generate(prompts, 12).texts
    words = free.split()
    stop = f"{words[1][-2:]} {words[2][:1]}"  # cut nowhere near the tokens' edges
    stopped = pythia.generate(prompts, 12, stop_sequences=[stop])
    assert stopped.finish_reasons == [["stop"]] and stopped.texts[0][0].split() == words[:3]
    assert words[1] not in pythia.generate(prompts, 12, bad_words_ids=[words[1]]).texts[0][0].split()
