"""Choosing tokens: a real next-token distribution under its filters, and the tree of a beam search."""

import functools
from typing import Any

import ipywidgets as w
import numpy as np

from ..decoder.decoder import Decoder
from ..decoder.machinery.text import Tokenizer
from ..decoder.request import Options
from ..decoder.sampling import distribution
from .explorer import Explorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture

_BARS = 14
_MAX_PROMPT = 200_000  # characters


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


def label(text: str, most: int) -> str:
    """Text on one line, with its white space showing."""
    text = "".join(c if c.isprintable() else "↵" if c == "\n" else repr(c)[1:-1] for c in text)
    text = "·" + text[1:] if text.startswith(" ") else text or "∅"
    return text if len(text) <= most else text[: most - 1] + "…"


def spell(tokenizer: Tokenizer, token: int, most: int) -> str:
    return label(tokenizer.decode([token]) or f"<{token}>", most)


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
        after[ids], best = np.exp(log_probs), logits.topk(min(_BARS, len(logits))).indices.tolist()
        rows = [(spell(tokenizer, token, 18), before[token], after[token]) for token in best]
        rows.append(
            (f"{len(logits) - len(best):,} others", 1 - before[best].sum(), max(0, 1 - after[best].sum()))
        )
        canvas = Canvas(70 + 23 * len(rows))
        scale = 545 / max(max(row[1:]) for row in rows)
        canvas.title(
            f"After {prompt[-50:]!r}, {len(ids):,} of {len(logits):,} tokens can be drawn",
            "grey: the model's probability; dark: after temperature, top-k and top-p; · is a space",
        )
        for i, (words, old, new) in enumerate(rows):
            canvas.text(140, (y := 62 + 23 * i) + 9, words, color=INK if new > 1e-9 else MUTED, ha="right")
            canvas.box(150, y, old * scale, 8, LINE, "none")
            canvas.box(150, y + 9, new * scale, 9, INK, "none")
            change = f"{old:.1%} → {f'{new:.1%}' if new > 1e-9 else 'cut'}"
            canvas.text(156 + max(old, new) * scale, y + 9, change, 8, MUTED, ha="left")
        return canvas.picture(f"next tokens at temperature {temperature:g}, top_k {top_k}, top_p {top_p:g}")

    narrow: Any = {"layout": {"width": "250px"}}
    return Explorer(
        draw,
        prompt=_prompt(prompt),
        temperature=w.FloatSlider(
            value=temperature, min=0.1, max=max(2, temperature), description="temperature", **narrow
        ),
        top_k=w.IntSlider(value=top_k, max=max(50, top_k), description="top_k (0: off)", **narrow),
        top_p=w.FloatSlider(value=top_p, min=0, max=1, step=0.01, description="top_p", **narrow),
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
        wide = pitch - 34
        canvas.title(
            f"{prompt[-40:]!r} → {out.texts[0][0][:40]!r}",
            "each column is a step, with its beams' summed log-probabilities; dark: the path that wins; · is a space",
        )
        ends: dict[tuple[int, ...], tuple[float, float]] = {(): (8, 81)}
        for step, beams in enumerate(out.history[0]):
            for place, (tokens, total) in enumerate(sorted(beams, key=lambda beam: -beam[1])):
                x = 46 + step * pitch
                y = 62 + 50 * place
                wins = tokens == winner[: step + 1]
                canvas.arrow(
                    ends[tokens[:-1]], (x - 1, y + 19), INK if wins else LINE, width=1.5 if wins else 1
                )
                canvas.box(x, y, wide, 38, INK if wins else BLANK, INK if wins else LINE)
                words = spell(tokenizer, tokens[-1], int(wide / 7.5))
                canvas.text(x + wide / 2, y + 12, words, color="white" if wins else INK)
                canvas.text(x + wide / 2, y + 28, f"{total:.2f}", 8, LINE if wins else MUTED)
                ends[tokens] = x + wide, y + 19
        return canvas.picture(f"{num_beams} beams over {max_new_tokens} steps after {prompt!r}")

    return Explorer(
        draw,
        prompt=_prompt(prompt),
        num_beams=w.IntSlider(value=num_beams, min=1, max=6, description="num_beams"),
        diversity_rate=w.FloatSlider(value=0, max=4, step=0.25, description="diversity_rate"),
    )
