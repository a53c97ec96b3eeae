"""Reading the words of a picture as they are drawn."""

from typing import NamedTuple

import numpy as np

from lablib.widgets import style


class Drawn(NamedTuple):
    """What went into one picture."""

    words: list[str]
    arrows: list[tuple]
    faults: list[str]  # words that print over others, or leave the picture


def watch(monkeypatch):
    """A list that gains a `Drawn` for each new picture."""
    pictures, words, arrows = [], [], []
    spelled = {}
    stencil, arrow, picture = style.stencil, style.Canvas.arrow, style.Canvas.picture

    def noting_stencil(text, font, *more):
        mask = stencil(text, font, *more)
        spelled[id(mask)] = font.spell(text), mask
        return mask

    def noting_arrow(canvas, start, end, *more, **options):
        arrows.append((start, end))
        arrow(canvas, start, end, *more, **options)

    def noting_picture(canvas, caption):
        words[:] = [spelled[id(mask)][0] for _, _, mask in canvas._texts]
        pictures.append(Drawn(list(words), list(arrows), list(faults(canvas, words))))
        arrows.clear()
        return picture(canvas, caption)

    monkeypatch.setattr(style, "stencil", noting_stencil)
    monkeypatch.setattr(style.Canvas, "arrow", noting_arrow)
    monkeypatch.setattr(style.Canvas, "picture", noting_picture)
    return pictures


def faults(canvas, words):
    width, height = (round(n * style.SHARPNESS) for n in (canvas.width, canvas.height))
    owner = np.full((height, width), -1, np.int32)
    for i, (_, (x, y), mask) in enumerate(canvas._texts):
        if not mask.getbbox():
            continue
        left, top, right, bottom = mask.getbbox()
        if x + left < 0 or y + top < 0 or x + right > width or y + bottom > height:
            yield f"{words[i]!r} leaves the picture"
            continue
        under = owner[y + top : y + bottom, x + left : x + right]
        if under.max() >= 0:
            yield f"{words[i]!r} prints over {words[under.max()]!r}"
        under[:] = i
