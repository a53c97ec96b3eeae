"""Time against message size: the model with sliders, and the model fitted to measurements."""

import math
from typing import Any

import numpy as np

from ..comm import Mesh
from ..sharding.calibration import CalibratedMesh
from ..sharding.cost import collective_time, ring_cost
from ..sharding.steps import COLLECTIVES
from .explorer import Explorer
from .number_control import (
    MEGABYTES,
    MICROSECONDS,
    PICOSECONDS_PER_BYTE,
    Number,
    powers_of_two,
    round_numbers,
)
from .style import INK, LINE, MUTED, Canvas, Picture, format_bytes, format_seconds

_DASHES = {"all_reduce": "-", "all_gather": "--", "all_to_all": ":"}  # colours are for ranks


class _LogPlot:
    """Bytes against seconds, both logarithmic, drawn on a canvas: far quicker than matplotlib's own log axes."""

    def __init__(
        self, canvas: Canvas, box: tuple[float, ...], sizes: Any, seconds: Any, y_labels: bool = True
    ) -> None:
        self.canvas = canvas
        (self.left, self.top, self.width, self.height) = box
        self.sizes = np.log10([min(sizes), max(sizes)])
        self.seconds = np.floor(np.log10(min(seconds))), np.ceil(np.log10(max(seconds)) + 1e-9)
        bottom = self.top + self.height
        step = math.ceil(np.ptp(self.seconds) * 14 / self.height)  # powers of ten, so that labels keep apart
        for power in np.arange(self.seconds[0], self.seconds[1] + 1, step):
            canvas.box(self.left, self.y(10**power), self.width, 0.7, "#E3E7EB", "none")
            if y_labels:
                canvas.text(self.left - 6, self.y(10**power), format_seconds(10**power), 8, ha="right")
        step = max(1, math.ceil(np.ptp(self.sizes) * 42 / self.width))
        for power in np.arange(np.ceil(self.sizes[0]), self.sizes[1] + 1e-9, step):
            canvas.box(self.x(10**power), bottom, 1, 4, LINE, "none")
            canvas.text(self.x(10**power), bottom + 13, format_bytes(10**power), 8)

    def x(self, size: Any) -> Any:
        return self.left + self.width * (np.log10(size) - self.sizes[0]) / (self.sizes[1] - self.sizes[0])

    def y(self, seconds: Any) -> Any:
        low, high = self.seconds
        return self.top + self.height * (high - np.log10(seconds)) / (high - low)

    def plot(self, sizes: Any, seconds: Any, style: str, color: str = INK, **more: Any) -> None:
        self.canvas.axes.plot(
            self.x(np.array(sizes)), self.y(np.array(seconds)), style, color=color, lw=1.4, ms=4.5, **more
        )


def draw_costs(alpha: float, beta: float, nbytes: float, ranks: int) -> Picture:
    axis = Mesh(ranks, alpha=alpha, beta=beta)[0]
    sizes = np.geomspace(min(nbytes, 1e2), max(nbytes, 1e10), 60)

    def time(op: str, whole: float) -> float:  # all_gather and all_to_all start from a block of the tensor
        return collective_time(op, whole if op == "all_reduce" else whole / ranks, axis)

    canvas = Canvas(380)
    messages, per_byte = ring_cost("all_reduce", 1, ranks)
    crossover = messages * alpha / (per_byte * beta) if beta else math.inf
    taken = format_seconds(time("all_reduce", nbytes))
    caption = f"{format_bytes(nbytes)} on {ranks:,} ranks: all_reduce takes {taken}, modelled"
    detail = "with α or β at 0, the other is all of the time"
    if alpha and beta:
        detail = f"below {format_bytes(crossover)}, "
        detail += "most of an all_reduce's time is latency (α); above, most is bandwidth (β)"
    canvas.title(caption, detail)
    curves = {op: [time(op, size) for size in sizes] for op in _DASHES}
    seconds = [1e-7, 1, *(t for curve in curves.values() for t in curve if t > 0)]
    plot = _LogPlot(canvas, (70, 66, 500, 265), sizes, seconds)
    shaded = plot.x(np.clip(crossover, sizes[0], sizes[-1])) - plot.left
    canvas.box(plot.left, plot.top, shaded, plot.height, "#59636E14", "none")
    canvas.box(plot.x(nbytes), plot.top, 1, plot.height, MUTED, "none")
    for i, (op, dash) in enumerate(_DASHES.items()):
        if alpha or beta:  # a logarithmic axis has no 0
            plot.plot(sizes, curves[op], dash)
            plot.plot([nbytes], [time(op, nbytes)], "o")
        canvas.axes.plot([600, 630], [110 + 62 * i] * 2, dash, color=INK, lw=1.4)
        canvas.text(
            638, 110 + 62 * i, "all_gather,\nreduce_scatter" if op == "all_gather" else op, ha="left", room=96
        )
        canvas.text(804, 110 + 62 * i, format_seconds(time(op, nbytes)), ha="right", weight="bold", room=68)
    canvas.text(320, 364, "size of the whole tensor (shaded: latency rules)", color=MUTED)
    return canvas.picture(caption)


def cost_explorer(mesh: Mesh | None = None, *, nbytes: float = 1e6) -> Explorer:
    """The ring model, with controls for the link, the size and the ranks. It starts from the mesh's first axis."""
    mesh = mesh or Mesh(8)

    def draw(alpha: float, beta: float, size: float, ranks: int) -> Picture:
        return draw_costs(alpha * 1e-6, beta * 1e-12, size * 1e6, ranks)

    alpha = mesh.alpha[0] * 1e6
    beta = mesh.beta[0] * 1e12
    return Explorer(
        draw,
        alpha=Number("α, latency", alpha, round_numbers(-1, 4), MICROSECONDS, least=0, most=1e9, live=True),
        beta=Number(
            "β, per byte", beta, round_numbers(0, 4), PICOSECONDS_PER_BYTE, least=0, most=1e12, live=True
        ),
        size=Number("size", nbytes / 1e6, round_numbers(-4, 4), MEGABYTES, least=1e-6, most=1e9, live=True),
        ranks=Number("ranks", max(2, mesh.shape[0]), powers_of_two(2, 4096), least=2, most=10**9, live=True),
    )


def draw_calibration(mesh: CalibratedMesh) -> Picture:
    axes = sorted({sample.axis for sample in mesh.samples})
    if not axes:
        raise ValueError("a mesh of one rank has no links, so nothing was measured")
    canvas = Canvas(62 + 285 * len(axes))
    caption = f"measurements of {len(mesh.fits)} collectives, and their fits"
    canvas.title(
        caption,
        "dots: measured; solid: this collective's own fit; dashed: the ring model with all_reduce's α and β"
        + "; hollow: shared memory" * bool(mesh.shared_fits),
    )
    plain = Mesh(mesh.shape, alpha=mesh.alpha, beta=mesh.beta)
    for row, axis in enumerate(axes):
        everything = [s.seconds for s in mesh.samples if s.axis == axis]
        for column, op in enumerate(COLLECTIVES):
            samples = [s for s in mesh.samples if (s.op, s.axis) == (op, axis)]
            left = 62 + 190 * column
            top = 125 + 285 * row
            sizes = [s.nbytes for s in samples]
            plot = _LogPlot(
                canvas, (left, top, 156, 170), sizes, [min(everything) / 2, max(everything)], column == 0
            )
            line = np.geomspace(min(sizes), max(sizes), 30)
            plot.plot(line, [collective_time(op, n, plain[axis]) for n in line], "--", "#8C959F")
            canvas.text(left + 78, top - 49, op + f", axis {axis}" * (mesh.ndim > 1), weight="bold")
            for shared in sorted({s.shared_memory for s in samples}):
                path = [s for s in samples if s.shared_memory == shared]
                sizes = [s.nbytes for s in path]
                seconds = [s.seconds for s in path]
                alpha, beta = mesh.link(axis, op, 0 if shared else np.inf)
                line = np.geomspace(min(sizes), max(sizes), 30)
                own = Mesh(mesh.shape, alpha=alpha, beta=beta)
                plot.plot(line, [collective_time(op, n, own[axis]) for n in line], "-")
                plot.plot(sizes, seconds, "o", mfc="white" if shared else INK)
                numbers = f"{'○' if shared else '●'} α {format_seconds(alpha)}, β {beta * 1e12:,.0f} ps/B"
                canvas.text(left + 78, top - 32 + 15 * shared, numbers, 8, MUTED, room=184)
        canvas.text(430, top + 204, "size of the tensor that each rank passes", color=MUTED)
    return canvas.picture(caption)
