"""Choosing tokens: a real next-token distribution under its filters, and the tree of a beam search."""

import functools
from collections.abc import Iterable
from typing import Any

import ipywidgets as w
import numpy as np

from ..decoder.decoder import Decoder
from ..decoder.machinery.text import Tokenizer
from ..decoder.request import Options
from ..decoder.sampling import distribution
from .explorer import Explorer
from .lettering import Font
from .number_control import REAL, Number
from .pointing import PointableExplorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture

_BARS = 14
_MAX_PROMPT = 200_000  # characters
# A byte-level vocabulary writes each byte as a character: as itself if that prints, and otherwise from U+0100 up.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTING}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(b for b in range(256) if b not in _PRINTING)}


def words_of(decoder: Decoder) -> Tokenizer:
    if not isinstance(decoder, Decoder) or decoder.mesh.size > 1 or decoder.tokenizer is None:
        raise ValueError(
            "this view needs a whole Decoder with a tokenizer: Decoder.from_pretrained(name), here"
        )
    return decoder.tokenizer


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A text that no picture could hold is refused before the time is spent to tokenise it."""
    if len(prompt) > _MAX_PROMPT:
        raise ValueError(f"type a shorter prompt: this one has {len(prompt):,} characters")
    return tokenizer.encode(prompt)


def label(text: str) -> str:
    """Text on one line, with its white space showing."""
    text = "".join(c if c.isprintable() else "↵" if c == "\n" else repr(c)[1:-1] for c in text)
    return "·" + text[1:] if text.startswith(" ") else text or "∅"


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A token may hold only some of a character's bytes. Those are written as Python writes them: \\xe6."""
    text = tokenizer.decode([token], skip_special_tokens=False)
    piece = tokenizer._backend.id_to_token(token) or ""
    if "\ufffd" in text and all(c in _BYTE_OF for c in piece):
        text = bytes(_BYTE_OF[c] for c in piece).decode(errors="backslashreplace")
    return label(text or f"<{token}>")


def key_to(labels: Iterable[str]) -> str:
    """What a reader needs to be told of these labels."""
    text = "".join(labels)
    key = ["· is a space"]
    if "\\x" in text:
        key.append("\\x: a byte of a character")
    if Font().spell(text) != text:
        key.append("‹name›: a character that the font lacks")
    return "; ".join(key)


def _percent(probability: float) -> str:
    return "<0.1%" if probability < 0.0005 else f"{probability:.1%}"


def _ending(prompt: str, room: float) -> str:
    """The end of a prompt, which is what the next token follows, to go in a title."""
    return Font(11, "bold").shorten(repr(prompt[-200:]), room, keep_end=True)


def _prompt(text: str) -> Any:
    return w.Text(text, description="prompt", continuous_update=False, layout={"width": "720px"})


def sampling_explorer(
    decoder: Decoder, prompt: str, *, temperature: float = 0.7, top_k: int = 0, top_p: float = 0.5
) -> Explorer:
    """The likeliest next tokens, before and after temperature, top-k and top-p."""
    tokenizer = words_of(decoder)
    kernels = decoder._model.kernels

    @functools.lru_cache(8)
    def logits_after(text: str) -> Any:
        if not 0 < len(ids := encode(tokenizer, text)) <= 256:
            raise ValueError("type a prompt of 1 to 256 tokens")
        return decoder.logits([ids])[0, -1].clone()

    def draw(prompt: str, temperature: float, top_k: int, top_p: float) -> Picture:
        logits = logits_after(prompt)
        ids, log_probs = distribution(
            logits, Options(temperature=temperature, top_k=top_k, top_p=top_p), kernels
        )
        after = np.zeros(len(logits))
        before = logits.double().softmax(0).cpu().numpy()
        after[ids] = np.exp(log_probs)
        # A token that no filter cut may still be too rare for a float.
        kept = np.zeros(len(logits), dtype=bool)
        kept[ids] = True
        best = logits.topk(min(_BARS, len(logits))).indices.tolist()
        rows = [(spell(tokenizer, token), before[token], after[token], kept[token]) for token in best]
        others = np.delete(np.arange(len(logits)), best)
        rows.append(
            (f"{len(others):,} others", before[others].sum(), after[others].sum(), kept[others].any())
        )
        canvas = Canvas(70 + 23 * len(rows))
        scale = 545 / max(max(row[1:3]) for row in rows)
        canvas.title(
            f"After {_ending(prompt, 400)}, {len(ids):,} of {len(logits):,} tokens can be drawn",
            "grey: the model's probability; dark: after temperature, top-k and top-p; "
            + key_to([prompt[-40:], *(row[0] for row in rows)]),
        )
        for i, (words, old, new, drawable) in enumerate(rows):
            y = 62 + 23 * i
            canvas.text(140, y + 9, words, color=INK if drawable else MUTED, ha="right")
            canvas.box(150, y, old * scale, 8, LINE, "none")
            canvas.box(150, y + 9, new * scale, 9, INK, "none")
            change = f"{_percent(old)} → {_percent(new) if drawable else 'cut'}"
            canvas.text(156 + max(old, new) * scale, y + 9, change, 8, MUTED, ha="left")
        return canvas.picture(f"next tokens at temperature {temperature:g}, top_k {top_k}, top_p {top_p:g}")

    return PointableExplorer(
        draw,
        prompt=_prompt(prompt),
        temperature=Number(
            "temperature", temperature, [n / 10 for n in range(1, 21)], REAL, least=1e-9, most=1e9, live=True
        ),
        top_k=Number("top_k (0: off)", top_k, range(51), least=0, live=True),
        top_p=Number("top_p", top_p, [n / 100 for n in range(101)], REAL, least=0, most=1, live=True),
    )


def beam_explorer(decoder: Decoder, prompt: str, *, num_beams: int = 3, max_new_tokens: int = 6) -> Explorer:
    """The beams that each step keeps, best at the top, and whose children they are."""
    tokenizer = words_of(decoder)
    if not (1 <= num_beams <= 6 and 1 <= max_new_tokens <= 8):
        raise ValueError("the picture has room for 1 to 6 beams and 1 to 8 new tokens")

    def draw(prompt: str, num_beams: int, diversity_rate: float) -> Picture:
        options: Any = {"num_beams": num_beams, "diversity_rate": diversity_rate, "eos_token_id": []}
        out = decoder.generate([prompt], max_new_tokens, history=True, **options)
        assert out.history and out.texts
        winner = tuple(out.tokens[0][0])
        pitch = (WIDTH - 36) / max_new_tokens
        canvas = Canvas(72 + 50 * num_beams)
        wide = pitch - 28
        labels = {tokens[-1]: spell(tokenizer, tokens[-1]) for beams in out.history[0] for tokens, _ in beams}
        canvas.title(
            f"{_ending(prompt, 380)} → {out.texts[0][0]!r}",
            "each column is a step, with its beams' summed log-probabilities; dark: the path that wins; "
            + key_to([prompt[-40:], *labels.values()]),
        )
        ends: dict[tuple[int, ...], tuple[float, float]] = {(): (8, 81)}
        for step, beams in enumerate(out.history[0]):
            for place, (tokens, total) in enumerate(sorted(beams, key=lambda beam: -beam[1])):
                x = 42 + step * pitch
                y = 62 + 50 * place
                wins = tokens == winner[: step + 1]
                canvas.arrow(
                    ends[tokens[:-1]], (x - 1, y + 19), INK if wins else LINE, width=1.5 if wins else 1
                )
                canvas.box(x, y, wide, 38, INK if wins else BLANK, INK if wins else LINE)
                ink = "white" if wins else INK
                canvas.text(x + wide / 2, y + 12, labels[tokens[-1]], color=ink, room=wide - 2)
                canvas.text(x + wide / 2, y + 28, f"{total:.2f}", 8, LINE if wins else MUTED)
                ends[tokens] = x + wide, y + 19
        return canvas.picture(f"{num_beams} beams over {max_new_tokens} steps after {prompt!r}")

    return PointableExplorer(
        draw,
        prompt=_prompt(prompt),
        num_beams=w.IntSlider(value=num_beams, min=1, max=6, description="num_beams"),
        diversity_rate=Number("diversity_rate", 0, [n / 4 for n in range(17)], REAL, least=0, most=1e9),
    )
