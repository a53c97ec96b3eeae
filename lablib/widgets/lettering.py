"""Words as pixels, in the fonts that matplotlib ships, so that a picture reads the same on every machine."""

import functools
import itertools
import math
import re
import unicodedata
from typing import NamedTuple

from matplotlib.font_manager import FontProperties, findfont, get_font
from PIL import Image, ImageDraw, ImageFont

SHARPNESS = 1.5  # image pixels per CSS pixel
ALIGN = {"left": 0, "top": 0, "center": 0.5, "right": 1, "bottom": 1}
MAX_TEXT = 1_000  # characters, which is far more than fit across a picture
_SMALLEST = 6.5  # points


class Font(NamedTuple):
    size: float = 9  # points
    weight: str = "normal"
    family: str = "DejaVu Sans"

    def width(self, words: str) -> float:
        """Of the longest line, in CSS pixels."""
        return max(_face(self).getlength(line) for line in self.spell(words).split("\n")) / SHARPNESS

    def spell(self, words: str) -> str:
        """Characters that we cannot draw go by their names: ‹rocket›, ‹ne ko›, ‹U+732B›."""
        if words.isascii() and words.isprintable():
            return words
        known = _drawable(self.weight, self.family)
        runs = itertools.groupby(words, known.__contains__)
        return "".join("".join(run) if drawn else f"‹{' '.join(map(_name, run))}›" for drawn, run in runs)

    def shrunk(self, words: str, room: float) -> "Font":
        """This font, or a smaller one in which `words` fit in `room`, as long as that stays legible."""
        size = self.size
        while size - 0.5 >= max(_SMALLEST, self.size - 2) and self._replace(size=size).width(words) > room:
            size -= 0.5
        return self._replace(size=size)

    def shorten(self, words: str, room: float, keep_end: bool = False) -> str:
        """What fits of `words`, with "…" for the rest. Only a word that is too long by itself is cut."""
        if self.width(words) <= room:
            return words
        step = -1 if keep_end else 1
        words = words[::step]
        kept = self._longest_start(words, room - self.width("…"))
        whole_words = re.match(r"(.*\w)[^\w+]", words[: len(kept) + 1], re.DOTALL)
        if whole_words and len(whole_words[1]) > len(kept) / 2:
            kept = whole_words[1]
        return (kept + "…")[::step]

    def wrap(self, words: str, room: float, most: int = 3) -> list[str]:
        """Up to `most` lines, broken at spaces."""
        lines: list[str] = []
        rest = words[:MAX_TEXT]
        while self.width(rest) > room and len(lines) < most - 1:
            start = self._longest_start(rest, room)
            line = rest[: len(start) + 1].rpartition(" ")[0] or start
            lines.append(line)
            rest = rest[len(line) :].lstrip(" ")
        return [*lines, self.shorten(rest, room)]

    def _longest_start(self, words: str, room: float) -> str:
        low = 0
        high = len(words)
        while low < high:
            middle = (low + high + 1) // 2
            if self.width(words[:middle]) <= room:
                low = middle
            else:
                high = middle - 1
        return words[:low]


def _path(weight: str, family: str) -> str:
    return findfont(FontProperties(family=[family], weight=weight))


@functools.cache
def _face(font: Font) -> ImageFont.FreeTypeFont:
    pixels = font.size * SHARPNESS * 100 / 72
    return ImageFont.truetype(_path(font.weight, font.family), pixels, layout_engine=ImageFont.Layout.BASIC)


@functools.cache
def _drawable(weight: str, family: str) -> frozenset[str]:
    """What the font has, but for scripts that run from right to left, which would come out backwards."""
    characters = map(chr, get_font(_path(weight, family)).get_charmap())
    return frozenset(c for c in characters if unicodedata.bidirectional(c) not in ("R", "AL")) | {"\n"}


def _name(character: str) -> str:
    plain = unicodedata.normalize("NFKC", character)
    if plain.isascii() and plain.isprintable():  # a letter or a mark of full width
        return plain
    name = unicodedata.name(character, "")
    if not name or name.startswith("CJK"):  # Unicode only numbers these
        return f"U+{ord(character):04X}"
    if "PROLONGED SOUND" in name:
        return "-"
    short = re.sub(r"^(.* (LETTER|SYLLABLE|CHARACTER)|IDEOGRAPHIC) ", "", name)
    return short if name.startswith("KATAKANA") else short.lower()


@functools.lru_cache(4096)
def stencil(words: str, font: Font, ha: str, rotation: float, linespacing: float) -> Image.Image:
    """Words as a mask. Text is most of a picture's cost in matplotlib, and most of it recurs in the next picture."""
    face = _face(font)
    lines = font.spell(words).split("\n")
    widths = [face.getlength(line) for line in lines]
    pitch = face.size * linespacing
    mask = Image.new("L", (math.ceil(max(widths)) + 2, math.ceil(pitch * (len(lines) - 1) + 1.3 * face.size)))
    for i, (line, width) in enumerate(zip(lines, widths)):
        start = round(1 + (max(widths) - width) * ALIGN[ha]), round(pitch * i + face.size)
        ImageDraw.Draw(mask).text(start, line, 255, face, "ls")
    return mask.rotate(rotation, Image.Resampling.BICUBIC, expand=True) if rotation else mask
