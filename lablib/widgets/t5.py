"""T5's pipeline stages, and its three masks."""

import math
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from ..models.t5_masks import T5Masks, future
from ..models.t5_pipeline import place_t5_layers
from .blocks import MAX_RANKS
from .explorer import Explorer
from .number_control import Number
from .pointing import PointableExplorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture, ink_on, rank_color, tint

_HIDDEN, _MEMORY = INK, "#8C959F"  # the colours of the two tensors that travel
_PER_LINE = 7  # stages
_LINE = 156  # pixels


def t5_stage_explorer(config: Any, *, stages: int = 4) -> Explorer:
    """Which stage holds which part of a T5, and what flows between them."""
    if getattr(config, "model_type", None) != "t5":
        raise TypeError(f"this takes a T5's config, such as model.config, not a {type(config).__name__}")
    blocks = config.num_layers, config.num_decoder_layers
    tied = config.scale_decoder_outputs  # checkpoints that do so are the ones whose head is the embedding
    most = min(sum(blocks), MAX_RANKS)
    slider = Number("stages", min(stages, sum(blocks)), range(2, 17), least=2, most=most, live=True)
    return Explorer(lambda stages: _draw_stages(*blocks, stages, tied), stages=slider)


def _draw_stages(encoder: int, decoder: int, stages: int, tied: bool) -> Picture:
    sides = dict(zip(("encoder", "decoder"), place_t5_layers(encoder, decoder, stages)))
    lines = math.ceil(stages / _PER_LINE)
    columns = math.ceil(stages / lines)
    canvas = Canvas(106 + _LINE * lines)
    step = (WIDTH - (4 if lines == 1 else 20)) / columns
    caption = f"blocks in each stage: encoder {sides['encoder']}, decoder {sides['decoder']}"
    canvas.title(caption, "Gradients flow back along each arrow.")
    listed = [(side, i, counts) for side, counts in sides.items() for i in range(len(counts))]
    for rank, (side, i, counts) in enumerate(listed):
        x = 16 + rank % columns * step
        top = 66 + rank // columns * _LINE
        width = step - 28
        color = rank_color(rank)
        last = i == len(counts) - 1
        canvas.box(x, top, width, 140, tint(color, 0.85), color)
        canvas.box(x, top, width, 24, color, color)
        canvas.text(
            x + width / 2, top + 12, f"{rank}: {side}", 8.5, ink_on(color), weight="bold", room=width - 4
        )
        start = sum(counts[:i])
        stop = sum(counts[: i + 1]) - 1
        parts = ["embedding*"] * (i == 0) + [f"blocks {start}-{stop}" if stop > start else f"block {start}"]
        parts += ["bias table" + "*" * (len(counts) > 1)] + ["final norm"] * last
        parts += ["head*" if tied else "head"] * (rank == stages - 1)
        canvas.text(x + width / 2, top + 80, "\n".join(parts), 8.5, linespacing=1.6, room=width - 4)
        flows = [(top + 54, _HIDDEN)] * (not last) + [(top + 104, _MEMORY)] * (side == "decoder" or last)
        for y, ink in flows if rank < stages - 1 else ():
            canvas.arrow((x + width + 2, y), (x + step - 2, y), ink, width=2)
    y = 80 + _LINE * lines
    for x, ink, words in (16, _HIDDEN, "hidden states"), (180, _MEMORY, "the encoder's output"):
        canvas.arrow((x, y), (x + 34, y), ink, width=2)
        canvas.text(x + 42, y, words, ha="left")
    canvas.text(
        390, y, "* has copies in other stages, and their gradients are summed", color=MUTED, ha="left"
    )
    return canvas.picture(caption)


def mask_explorer(
    masks: T5Masks, source: Sequence[Sequence[str]], target: Sequence[Sequence[str]]
) -> Explorer:
    """The three masks of each row of a batch. `source` and `target` are the rows' tokens as text, with padding."""
    encoder, decoder, cross = masks
    cross = cross[0].mT | cross[1] if isinstance(cross, tuple) else cross
    rows, _, *lengths = cross.shape
    decoder = future(lengths[0], cross.device).expand(rows, 1, -1, -1) if decoder is None else decoder
    given = [[len(row) for row in side] for side in (target, source)]
    if max(lengths) > 24 or given != [[n] * rows for n in lengths]:
        raise ValueError(
            f"these masks need {rows} rows of {lengths[1]} source and {lengths[0]} target tokens, "
            "and up to 24 tokens can be drawn"
        )
    panels = {
        "encoder": (encoder, source, source),
        "decoder": (decoder, target, target),
        "cross": (cross, target, source),
    }

    def draw(row: int) -> Picture:
        canvas = Canvas(356)
        size = 190 / max(lengths)
        points = min(7.5, 0.68 * size)
        counts = []
        for left, (name, (mask, queries, keys)) in zip((76, 346, 616), panels.items()):
            hidden = mask[row, 0].expand(len(queries[row]), -1).tolist()
            canvas.text(left, 74, name, ha="left", weight="bold")
            for q, line in enumerate(hidden):
                canvas.text(left - 4, 88 + (q + 0.5) * size, queries[row][q], points, ha="right", room=70)
                for k, dark in enumerate(line):
                    canvas.box(left + k * size, 88 + q * size, size, size, MUTED if dark else BLANK, LINE)
            for k, token in enumerate(keys[row]):
                x = left + (k + 0.5) * size
                y = 94 + len(hidden) * size
                canvas.text(x, y, token, points, va="top", rotation=90, room=68)
            counts.append(f"{name} hides {sum(map(sum, hidden))}")
        caption = f"masks of row {row}: {', '.join(counts)}"
        canvas.title(
            caption, "Dark is True, which means hidden. Each line is a query, and each column a key."
        )
        return canvas.picture(caption)

    most_padded = int(cross.flatten(1).sum(1).argmax())
    return PointableExplorer(draw, row=w.IntSlider(most_padded, 0, rows - 1, description="row of the batch"))
