"""The course's visual language: one colour per rank, on a white card that reads in light and dark themes."""

import functools
import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness, with grey for black.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#666666")
INK = "#1F2328"
MUTED = "#59636E"
LINE = "#B6BEC8"
BLANK = "#F3F5F7"
WIDTH = 820  # CSS pixels: a notebook's column on a laptop
_MAX_SHAPES = 300_000
_MAX_TEXT = 1_000  # characters, which is far more than fit across a picture
_MAX_HEIGHT = 10_000
_SHARPNESS = 1.5  # image pixels per CSS pixel
_DPI = 100 * _SHARPNESS
_ALIGN = {"left": 0, "top": 0, "center": 0.5, "right": 1, "bottom": 1}
Point = tuple[float, float]
Stamp = tuple[str, tuple[int, int], Image.Image]  # a colour, where it goes, and a mask


def rank_color(rank: int) -> str:
    """The colour of `rank` in every picture. Past 8 ranks the hues return, paler, so pictures label ranks too."""
    return tint(PALETTE[rank % 8], 0.3 * (rank // 8 % 3))


def tint(color: str, amount: float) -> str:
    """`color` mixed with white, or for a negative amount with black."""
    target = 1.0 if amount > 0 else 0.0
    red, green, blue = (c + (target - c) * abs(amount) for c in to_rgb(color))
    return to_hex((red, green, blue))


def ink_on(color: str) -> str:
    red, green, blue = to_rgb(color)
    return "white" if 0.2126 * red**2.2 + 0.7152 * green**2.2 + 0.0722 * blue**2.2 < 0.24 else INK


def format_bytes(n: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if n >= size * 0.9995:
            return f"{n / size:.3g} {unit}" if n < 999.5 * size else f"{n / size:,.0f} {unit}"
    return f"{n:.0f} B"


def format_seconds(t: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if t >= size * 0.9995:
            return f"{t / size:.3g} {unit}"
    return f"{t * 1e9:.3g} ns" if t else "0 s"


@dataclass(frozen=True, repr=False)
class Picture:
    """A PNG and a sentence that says what it shows. nbval ignores the image and compares the sentence."""

    png: bytes
    caption: str
    width: int

    @classmethod
    def of(cls, figure: Figure, caption: str, texts: Sequence[Stamp] = ()) -> "Picture":
        canvas = FigureCanvasAgg(figure)
        buffer = io.BytesIO()
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        for text in texts:
            image.paste(*text)
        image.save(buffer, "png", compress_level=3)
        return cls(buffer.getvalue(), caption, round(figure.get_figwidth() * 100))

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.png, {"width": self.width}

    def __repr__(self) -> str:
        return f"<{self.caption}>"


@functools.cache
def _font(size: float, weight: str, family: str) -> ImageFont.FreeTypeFont:
    path = findfont(FontProperties(family=[family], weight=weight))  # matplotlib ships the DejaVu fonts
    return ImageFont.truetype(path, size * _DPI / 72, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(4096)
def _stencil(
    words: str,
    size: float,
    ha: str,
    weight: str = "normal",
    family: str = "DejaVu Sans",
    rotation: float = 0,
    linespacing: float = 1.2,
) -> Image.Image:
    """Words as a mask. Text is most of a picture's cost in matplotlib, and most of it recurs in the next picture."""
    font = _font(size, weight, family)
    lines = words.split("\n")
    widths = [font.getlength(line) for line in lines]
    pitch = font.size * linespacing
    mask = Image.new("L", (math.ceil(max(widths)) + 2, math.ceil(pitch * (len(lines) - 1) + 1.3 * font.size)))
    for i, (line, width) in enumerate(zip(lines, widths)):
        start = round(1 + (max(widths) - width) * _ALIGN[ha]), round(pitch * i + font.size)
        ImageDraw.Draw(mask).text(start, line, 255, font, "ls")
    return mask.rotate(rotation, Image.Resampling.BICUBIC, expand=True) if rotation else mask


class Canvas:
    """A drawing in CSS pixels, with y downwards. Shapes are painted in the order in which they are added, then text."""

    def __init__(self, height: float, width: float = WIDTH) -> None:
        if height > _MAX_HEIGHT:
            raise ValueError(f"this picture would be {height:,.0f} pixels high: draw fewer ranks or rows")
        self.figure = Figure((width / 100, height / 100), dpi=_DPI, facecolor="white")
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        self.axes.set_axis_off()
        self._shapes: list[tuple[Sequence[Point], str, str, bool]] = []
        self._arrows: list[tuple[Sequence[Point], str, str, bool]] = []
        self._texts: list[Stamp] = []

    def polygon(self, points: Sequence[Point], fill: str, edge: str = "white", hatch: bool = False) -> None:
        if len(self._shapes) == _MAX_SHAPES:
            raise ValueError(
                f"a picture holds up to {_MAX_SHAPES:,} shapes, and this needs more: draw a smaller case"
            )
        self._shapes.append((points, fill, edge, hatch))

    def box(
        self, x: float, y: float, w: float, h: float, fill: str, edge: str = "white", hatch: bool = False
    ) -> None:
        self.polygon([(x, y), (x + w, y), (x + w, y + h), (x, y + h)], fill, edge, hatch)

    def text(self, x: float, y: float, words: str, size: float = 9, color: str = INK, **more: Any) -> None:
        """`more` is ha, va, weight, family, rotation or linespacing, as in matplotlib."""
        ha = more.pop("ha", "center")
        va = more.pop("va", "center")
        mask = _stencil(words[:_MAX_TEXT], size, ha, **more)
        corner = x * _SHARPNESS - mask.width * _ALIGN[ha], y * _SHARPNESS - mask.height * _ALIGN[va]
        self._texts.append((to_hex(color), (round(corner[0]), round(corner[1])), mask))

    def title(self, words: str, detail: str = "") -> None:
        self.text(16, 20, words, 11, ha="left", weight="bold")
        self.text(16, 41, detail, 9, MUTED, ha="left")

    def chip(self, x: float, y: float, rank: int, size: float = 18) -> None:
        """A rank's number on its colour, centred on (x, y)."""
        self.box(x - size / 2, y - size / 2, size, size, rank_color(rank))
        self.text(x, y + 0.5, str(rank), size * 0.45, ink_on(rank_color(rank)), weight="bold")

    def arrow(self, start: Point, end: Point, color: str = MUTED, width: float = 1.3) -> None:
        """A polygon, because matplotlib's own arrows take milliseconds each. It lies over all other shapes."""
        tail = complex(*start)
        tip = complex(*end)
        shaft = 0.7 * width
        head = 2.2 + width
        along = (tip - tail) / (abs(tip - tail) or 1)
        neck = tip - 2 * head * along
        half = [(tail, shaft), (neck, shaft), (neck, head)]
        left, right = ([point + side * aside * along for point, aside in half] for side in (1j, -1j))
        self._arrows.append(([(z.real, z.imag) for z in (*left, tip, *right[::-1])], color, "none", False))

    def picture(self, caption: str) -> Picture:
        # One artist for each run of shapes is fast.
        for hatch, run in itertools.groupby(self._shapes + self._arrows, lambda shape: shape[3]):
            points, fills, edges, _ = zip(*run)
            shapes = PolyCollection(points, facecolors=fills, edgecolors=edges, linewidths=0.7)
            shapes.set_hatch("///" if hatch else "")
            self.axes.add_collection(shapes, autolim=False)
        return Picture.of(self.figure, caption, self._texts)
