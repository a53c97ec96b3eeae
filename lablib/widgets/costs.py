"""Time against message size: the model with sliders, and the model fitted to measurements."""

from typing import Any

import ipywidgets as w
import numpy as np

from ..comm import Mesh
from ..sharding.calibration import CalibratedMesh
from ..sharding.cost import collective_time, ring_cost
from ..sharding.steps import COLLECTIVES
from .explorer import Explorer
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
        for power in np.arange(self.seconds[0], self.seconds[1] + 1):
            canvas.box(self.left, self.y(10**power), self.width, 0.7, "#E3E7EB", "none")
            if y_labels:
                canvas.text(self.left - 6, self.y(10**power), format_seconds(10**power), 8, ha="right")
        for power in np.arange(np.ceil(self.sizes[0]), self.sizes[1] + 1e-9):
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
    sizes = np.logspace(2, 10, 60)

    def time(op: str, whole: float) -> float:  # all_gather and all_to_all start from a block of the tensor
        return collective_time(op, whole if op == "all_reduce" else whole / ranks, axis)

    canvas = Canvas(380)
    messages, per_byte = ring_cost("all_reduce", 1, ranks)
    crossover = messages * alpha / (per_byte * beta)
    taken = format_seconds(time("all_reduce", nbytes))
    caption = f"{format_bytes(nbytes)} on {ranks} ranks: all_reduce takes {taken}, modelled"
    canvas.title(
        caption,
        f"below {format_bytes(crossover)}, most of an all_reduce's time is latency (α); above, most is bandwidth (β)",
    )
    curves = {op: [time(op, size) for size in sizes] for op in _DASHES}
    plot = _LogPlot(canvas, (70, 66, 500, 265), sizes, [1e-7, 1, *np.ravel(list(curves.values()))])
    shaded = np.clip(plot.x(crossover) - plot.left, 0, plot.width)
    canvas.box(plot.left, plot.top, shaded, plot.height, "#59636E14", "none")
    canvas.box(plot.x(nbytes), plot.top, 1, plot.height, MUTED, "none")
    for i, (op, dash) in enumerate(_DASHES.items()):
        plot.plot(sizes, curves[op], dash)
        plot.plot([nbytes], [time(op, nbytes)], "o")
        canvas.axes.plot([600, 630], [110 + 62 * i] * 2, dash, color=INK, lw=1.4)
        canvas.text(638, 110 + 62 * i, "all_gather,\nreduce_scatter" if op == "all_gather" else op, ha="left")
        canvas.text(804, 110 + 62 * i, format_seconds(time(op, nbytes)), ha="right", weight="bold")
    canvas.text(320, 364, "size of the whole tensor (shaded: latency rules)", color=MUTED)
    return canvas.picture(caption)


def cost_explorer(mesh: Mesh | None = None, *, nbytes: float = 1e6) -> Explorer:
    """The ring model, with sliders for the link, the size and the ranks. It starts from the mesh's first axis."""
    mesh = mesh or Mesh(8)

    def slider(name: str, value: float, low: int, high: int) -> Any:
        return w.FloatLogSlider(value, min=low, max=high, step=0.1, description=name, readout_format=".3g")

    def draw(alpha: float, beta: float, size: float, ranks: int) -> Picture:
        return draw_costs(alpha * 1e-6, beta * 1e-12, size * 1e6, ranks)

    counts = sorted({2**k for k in range(1, 13)} | {max(2, mesh.shape[0])})
    return Explorer(
        draw,
        alpha=slider("α, µs per message", mesh.alpha[0] * 1e6, -1, 4),
        beta=slider("β, ps per byte", mesh.beta[0] * 1e12, 0, 4),
        size=slider("size, MB", nbytes / 1e6, -4, 4),
        ranks=w.SelectionSlider(options=counts, value=max(2, mesh.shape[0]), description="ranks"),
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
                canvas, (left, top, 168, 170), sizes, [min(everything) / 2, max(everything)], column == 0
            )
            line = np.geomspace(min(sizes), max(sizes), 30)
            plot.plot(line, [collective_time(op, n, plain[axis]) for n in line], "--", "#8C959F")
            canvas.text(left + 84, top - 49, op + f", axis {axis}" * (mesh.ndim > 1), weight="bold")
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
                canvas.text(left + 84, top - 32 + 15 * shared, numbers, 8, MUTED)
        canvas.text(430, top + 204, "size of the tensor that each rank passes", color=MUTED)
    return canvas.picture(caption)
