"""A tensor as a box on a canvas, with the blocks that a rank holds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..comm import Mesh
from ..sharding.layout import Layout
from .style import BLANK, LINE, Canvas, Point, rank_color, tint

MAX_RANKS = 64
_MAX_BLOCKS = 256
Block = tuple[range, ...]  # one range of indices per dimension


def blocks_of(layout: Layout, rank: int) -> list[Block]:
    ranges = [[part for part in parts if part] for parts in layout.ranges(rank)]
    if math.prod(map(len, ranges)) > _MAX_BLOCKS:
        raise ValueError(f"a picture holds up to {_MAX_BLOCKS} blocks of each rank: draw fewer fused parts")
    return list(itertools.product(*ranges))


class TensorBox:
    """Where a tensor of up to three dimensions lies on a canvas. The first of three runs into the page."""

    def __init__(self, shape: Sequence[int], x: float, y: float, width: float, height: float) -> None:
        self.shape = (*[1] * (3 - len(shape)), *(max(n, 1) for n in shape))
        self.slant = 0.28 * min(width, height) if len(shape) == 3 else 0.0
        aspect = min(max(self.shape[2] / self.shape[1], 0.45), 2.2) if len(shape) > 1 else 4 if shape else 1
        self.height = min(height - self.slant, (width - self.slant) / aspect)
        self.width = self.height * aspect
        self.x = x + (width - self.width - self.slant) / 2
        self.y = y + (height - self.height + self.slant) / 2

    def point(self, depth: float, row: float, column: float) -> Point:
        back = self.slant * depth / self.shape[0]
        _, rows, columns = self.shape
        return self.x + self.width * column / columns + back, self.y + self.height * row / rows - back

    def _bounds(self, block: Block | None) -> list[tuple[int, int]]:
        if block is None:
            return [(0, n) for n in self.shape]
        return [(0, 1)] * (3 - len(block)) + [(r.start, r.stop) for r in block]

    def front(self, block: Block | None = None) -> tuple[float, float, float, float]:
        (near, _), (top, bottom), (left, right) = self._bounds(block)
        (x, y) = self.point(near, top, left)
        (x2, y2) = self.point(near, bottom, right)
        return x, y, x2 - x, y2 - y

    def paint(
        self, canvas: Canvas, block: Block | None, fill: str, edge: str = "white", hatch: bool = False
    ) -> None:
        (near, far), (top, bottom), (left, right) = self._bounds(block)
        if self.slant:
            lid = [(near, top, left), (far, top, left), (far, top, right), (near, top, right)]
            side = [(near, top, right), (far, top, right), (far, bottom, right), (near, bottom, right)]
            canvas.polygon([self.point(*corner) for corner in lid], tint(fill, 0.25), edge, hatch)
            canvas.polygon([self.point(*corner) for corner in side], tint(fill, -0.12), edge, hatch)
        canvas.box(*self.front(block), fill, edge, hatch)

    def outline(self, block: Block) -> list[Point]:
        """Around all that `paint` paints."""
        (near, far), (top, bottom), (left, right) = self._bounds(block)
        front = [(near, bottom, right), (near, bottom, left), (near, top, left)]
        back = [(far, top, left), (far, top, right), (far, bottom, right)]
        return [self.point(*corner) for corner in front + back]

    def rule(self, canvas: Canvas) -> None:
        """Lines between the elements, if they are few enough to count."""
        _, rows, columns = self.shape
        if not self.slant and min(self.height / rows, self.width / columns) >= 5:
            for row in range(1, rows):
                canvas.box(self.x, self.point(0, row, 0)[1] - 0.5, self.width, 1, "#FFFFFFA0", "none")
            for column in range(1, columns):
                canvas.box(self.point(0, 0, column)[0] - 0.5, self.y, 1, self.height, "#FFFFFFA0", "none")

    def back_to_front(self, blocks: Any) -> list[Block]:
        return sorted(blocks, key=lambda block: [s * b[0] for s, b in zip((-1, -1, 1), self._bounds(block))])


def paint_rank(canvas: Canvas, box: TensorBox, layout: Layout, rank: int) -> None:
    """The tensor's outline, with the part that `rank` holds in its colour."""
    box.paint(canvas, None, BLANK, LINE)
    for block in box.back_to_front(blocks_of(layout, rank)):
        box.paint(canvas, block, rank_color(rank), hatch=bool(layout.spec.partial))
    if not layout.spec.partial:
        box.rule(canvas)


def check_drawable(mesh: Mesh, shape: Sequence[int] = (), most: int = MAX_RANKS) -> None:
    if mesh.size > most or len(shape) > 3:
        raise ValueError(
            f"a picture holds up to {most} ranks and 3 dimensions, not {mesh.size} and {len(shape)}"
        )
