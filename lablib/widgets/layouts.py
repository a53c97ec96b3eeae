"""Pictures of meshes and layouts: who holds what."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.spec import all_specs
from .explorer import Explorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture, Point, format_bytes, rank_color, tint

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


def _axis_name(mesh: Mesh, axis: int) -> str:
    return f"axis {axis} ({mesh.names[axis]})" if mesh.names else f"axis {axis}"


def in_words(layout: Layout) -> str:
    mesh = layout.mesh
    spec = layout.spec
    names = [[], ["elements"], ["rows", "columns"], ["depth", "rows", "columns"]][spec.ndim]
    phrases = [
        f"{name} split over {', then '.join(_axis_name(mesh, a) for a in axes)}" if axes else f"{name} whole"
        for name, axes in zip(names, spec.dims)
    ]
    phrases += [f"a sum owed over {_axis_name(mesh, a)} (hatched)" for a in spec.partial]
    copied = [a for a in range(mesh.ndim) if a not in spec.axes and mesh.shape[a] > 1]
    return "; ".join(phrases + [f"copies along {_axis_name(mesh, a)}" for a in copied])


def times(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def draw_layout(layout: Layout) -> Picture:
    mesh = layout.mesh
    spec = layout.spec
    check_drawable(mesh, layout.shape)
    across = math.prod(mesh.shape[1:])  # a row of panels for each position along axis 0, if that fits
    columns = across if 1 < across <= 8 and mesh.shape[0] <= 8 else min(mesh.size, 8)
    rows = math.ceil(mesh.size / columns)
    width = min(510 / columns, 170)
    height = 230 if rows == 1 else max(280 / rows, 92)
    canvas = Canvas(92 + rows * height)
    caption = f"{spec or 'R'}: shape {times(layout.shape)} on a mesh of {times(mesh.shape)} ranks"
    canvas.title(caption, in_words(layout))

    canvas.text(145, 72, "the whole tensor, by who holds it", color=MUTED)
    _paint_whole(canvas, TensorBox(layout.shape, 25, 90, 240, min(rows * height - 14, 260)), layout)
    left = 295 + (510 - columns * width) / 2
    canvas.text(550, 72, "what each rank holds", color=MUTED)
    for rank in range(mesh.size):
        x = left + rank % columns * width
        y = 86 + rank // columns * height
        box = TensorBox(layout.shape, x + 8, y + 20, width - 16, height - 46)
        paint_rank(canvas, box, layout, rank)
        size = f" · {format_bytes(layout.nbytes(rank))}" if width > 120 else ""
        canvas.text(
            x + width / 2, box.y - box.slant - 10, f"rank {rank}", weight="bold", size=9 if width > 80 else 8
        )
        canvas.text(x + width / 2, box.y + box.height + 11, times(layout.local_shape(rank)) + size, 8, MUTED)
    shapes = dict.fromkeys(times(layout.local_shape(rank)) for rank in range(mesh.size))
    return canvas.picture(f"{caption}; blocks of {', '.join(shapes)}")


def _paint_whole(canvas: Canvas, box: TensorBox, layout: Layout) -> None:
    holders = defaultdict(list)
    for rank in range(layout.mesh.size):
        for block in blocks_of(layout, rank):
            holders[block].append(rank)
    box.paint(canvas, None, BLANK, LINE)
    for block in box.back_to_front(holders):
        # A shared block is grey, with a chip for each holder: stripes would look like cuts.
        ranks = holders[block]
        fill, edge = (rank_color(ranks[0]), "white") if len(ranks) == 1 else ("#D5DAE0", INK)
        box.paint(canvas, block, fill, edge)
    box.rule(canvas)
    for block in (block for block, ranks in holders.items() if len(ranks) > 1 and not box.slant):
        canvas.box(*box.front(block), "none", INK)
    for block, ranks in holders.items():
        x, y, width, height = box.front(block)
        if len(block) == 3 and block[0].start:  # hidden behind others, but for its lid or its side
            if block[1].start:
                continue
            rise = box.slant * len(block[0]) / box.shape[0]
            x = x + rise / 2
            y = y - rise
            height = rise
        size = min(
            20, height - 2, max((width - 4) / len(ranks), math.sqrt(width * height / len(ranks)) / 1.5), width
        )
        per_line = min(len(ranks), max(1, int(width // max(size, 1))))
        for i, rank in enumerate(ranks if size >= 9 else []):
            across = i % per_line - (per_line - 1) / 2
            down = i // per_line - (len(ranks) - 1) // per_line / 2
            canvas.chip(x + width / 2 + across * size, y + height / 2 + down * size, rank, size)


def draw_mesh(mesh: Mesh) -> Picture:
    """One panel per axis, showing the groups of ranks that talk along it."""
    check_drawable(mesh)
    groups = [sorted({mesh[a].ranks_of(r) for r in range(mesh.size)}) for a in range(mesh.ndim)]
    size = min(26, (WIDTH - 190) / (1.7 * mesh.size))
    canvas = Canvas(66 + 44 * mesh.ndim)
    caption = f"a mesh of {times(mesh.shape)} ranks"
    canvas.title(caption, "a collective along an axis runs in each of these groups, all at once")
    for axis in range(mesh.ndim):
        x = 150.0
        y = 80 + 44 * axis
        canvas.text(16, y, _axis_name(mesh, axis), ha="left")
        for group in groups[axis]:
            canvas.box(x, y - size / 2 - 4, size * len(group) + 8, size + 8, BLANK, LINE)
            for i, rank in enumerate(group):
                canvas.chip(x + 4 + size * (i + 0.5), y, rank, size)
            x += size * (len(group) + 0.4) + 8
    return canvas.picture(caption)


def read_sizes(text: str, what: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[ (\[]*\d{1,9}(?:[ ,x×*]+\d{1,9}){0,2}[ ,)\]]*", text):
        raise ValueError(f"write the {what} as one to three whole numbers, such as 2x4; got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def layout_explorer(mesh: Mesh | None = None, spec: str = "S0S1", shape: Sequence[int] = (8, 6)) -> Explorer:
    """Choose a mesh, a shape and a spec, and see the tensor coloured by rank."""
    first = Layout(mesh or Mesh((2, 2)), spec, shape)
    check_drawable(first.mesh, first.shape)
    if first.mesh.ndim > 3 or not first.shape:
        raise ValueError(
            "the explorer takes meshes and tensors of 1 to 3 dimensions; draw(layout) takes more"
        )

    def draw(mesh: str, shape: str, spec: str) -> Picture:
        sizes = read_sizes(mesh, "mesh")
        lengths = read_sizes(shape, "shape")
        if spec not in (legal := all_specs(len(lengths), len(sizes))):
            spec = "S0" + "R" * (len(lengths) - 1)
        if list(specs.options) != legal:
            specs.options = legal  # this resets the choice
            specs.value = spec
        return draw_layout(Layout(first.mesh if sizes == first.mesh.shape else Mesh(sizes), spec, lengths))

    def field(name: str, sizes: Sequence[int]) -> Any:
        return w.Text(
            "x".join(map(str, sizes)), description=name, continuous_update=False, layout={"width": "150px"}
        )

    options = all_specs(first.spec.ndim, first.mesh.ndim)
    specs = w.Dropdown(options=options, value=str(first.spec), description="spec", layout={"width": "170px"})
    return Explorer(draw, mesh=field("mesh", first.mesh.shape), shape=field("shape", first.shape), spec=specs)
