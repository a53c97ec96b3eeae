"""Pictures of meshes and layouts: who holds what."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.spec import all_specs
from ..transport.world import name_ranks
from .blocks import TensorBox, blocks_of, check_drawable, paint_rank
from .explorer import Explorer
from .lettering import Font
from .pointing import PointableExplorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture, format_bytes, rank_color

_DIMS = [[], ["elements"], ["rows", "columns"], ["depth", "rows", "columns"]]


def _axis_name(mesh: Mesh, axis: int) -> str:
    return f"axis {axis} ({mesh.names[axis]})" if mesh.names else f"axis {axis}"


def in_words(layout: Layout) -> str:
    mesh = layout.mesh
    spec = layout.spec
    phrases = [
        f"{name} split over {', then '.join(_axis_name(mesh, a) for a in axes)}" if axes else f"{name} whole"
        for name, axes in zip(_DIMS[spec.ndim], spec.dims)
    ]
    phrases += [f"a sum owed over {_axis_name(mesh, a)} (hatched)" for a in spec.partial]
    copied = [a for a in range(mesh.ndim) if a not in spec.axes and mesh.shape[a] > 1]
    return "; ".join(phrases + [f"copies along {_axis_name(mesh, a)}" for a in copied])


def times(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _about(layout: Layout, ranks: Sequence[int], ranges: Sequence[Sequence[range]]) -> str:
    """Who holds these indices, which are written as Python slices them, and their size on each holder."""
    shape = [sum(map(len, parts)) for parts in ranges]
    nbytes = math.prod(shape) * layout.dtype.itemsize
    if not nbytes:
        return f"{name_ranks(ranks)}\nnothing: {times(shape)}"
    lines = [name_ranks(ranks)]
    for name, parts in zip(_DIMS[len(shape)], ranges):
        lines.append(f"{name} " + ", ".join(f"{part.start}:{part.stop}" for part in parts))
    size = (
        f"{nbytes:,} bytes" + f" ({format_bytes(nbytes)})" * (nbytes >= 1000) + " on each" * (len(ranks) > 1)
    )
    lines.append(f"{times(shape)} of {str(layout.dtype).removeprefix('torch.')}: {size}")
    if layout.spec.partial:
        lines.append("one term of a sum that is still owed")
    return "\n".join(lines)


def _size_label(layout: Layout, rank: int, room: float) -> str:
    """A block's shape, on as many lines as it needs, and its bytes where they fit."""
    shape = times(layout.local_shape(rank))
    both = f"{shape} · {format_bytes(layout.nbytes(rank))}"
    if room > 110:
        return both if Font(8).width(both) <= room else both.replace(" · ", "\n")
    return shape if Font(7).width(shape) <= room else shape.replace("×", "\n×")


def draw_layout(layout: Layout) -> Picture:
    mesh = layout.mesh
    spec = layout.spec
    check_drawable(mesh, layout.shape)
    across = math.prod(mesh.shape[1:])  # a row of panels for each position along axis 0, if that fits
    columns = across if 1 < across <= 8 and mesh.shape[0] <= 8 else min(mesh.size, 8)
    rows = math.ceil(mesh.size / columns)
    width = min(510 / columns, 170)
    labels = [_size_label(layout, rank, width - 6) for rank in range(mesh.size)]
    extra = 13 * max(label.count("\n") for label in labels)
    height = extra + (230 if rows == 1 else max(280 / rows, 92))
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
        box = TensorBox(layout.shape, x + 8, y + 20, width - 16, height - 46 - extra)
        paint_rank(canvas, box, layout, rank)
        canvas.text(
            x + width / 2, box.y - box.slant - 10, f"rank {rank}", weight="bold", size=9 if width > 80 else 8
        )
        canvas.text(x + width / 2, box.y + box.height + 4, labels[rank], 8, MUTED, va="top", room=width - 6)
        top = box.y - box.slant - 18
        about = _about(layout, [rank], layout.ranges(rank))
        canvas.spot_box(x + 2, top, width - 4, box.y + box.height + 20 + extra - top, about)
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
        canvas.spot(box.outline(block), _about(layout, ranks, [[part] for part in block]))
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
    size = 26 if mesh.size <= 16 else 19
    per_line = int((WIDTH - 174) // size)
    boxes = []
    headings = []
    y = 64.0
    for axis in range(mesh.ndim):
        headings.append(y + size / 2 + 4)
        lines = math.ceil(mesh.shape[axis] / per_line)
        columns = math.ceil(mesh.shape[axis] / lines)
        x = 150.0
        for group in sorted({mesh[axis].ranks_of(rank) for rank in range(mesh.size)}):
            if x + size * columns + 8 > WIDTH - 8:
                x = 150
                y += size * lines + 14
            boxes.append((x, y, columns, lines, group))
            x += size * columns + 18
        y += size * lines + 24
    canvas = Canvas(y)
    caption = f"a mesh of {times(mesh.shape)} ranks"
    canvas.title(caption, "a collective along an axis runs in each of these groups, all at once")
    for axis, y in enumerate(headings):
        canvas.text(16, y, _axis_name(mesh, axis), ha="left", room=128)
    for x, y, columns, lines, group in boxes:
        canvas.box(x, y, size * columns + 8, size * lines + 8, BLANK, LINE)
        for i, rank in enumerate(group):
            canvas.chip(x + 4 + size * (i % columns + 0.5), y + 4 + size * (i // columns + 0.5), rank, size)
    return canvas.picture(caption)


def read_sizes(text: str, what: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[ (\[]*\d{1,9}(?:[ ,x×*]+\d{1,9}){0,2}[ ,)\]]*", text):
        raise ValueError(f"write the {what} as one to three whole numbers, such as 2x4; got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def layout_explorer(mesh: Mesh | None = None, spec: str = "S0S1", shape: Sequence[int] = (8, 6)) -> Explorer:
    """Choose a mesh, a shape and a spec, and see the tensor coloured by rank. Point at a block to read about it."""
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
            "x".join(map(str, sizes)), description=name, continuous_update=False, layout={"width": "200px"}
        )

    options = all_specs(first.spec.ndim, first.mesh.ndim)
    specs = w.Dropdown(options=options, value=str(first.spec), description="spec", layout={"width": "170px"})
    return PointableExplorer(
        draw, mesh=field("mesh", first.mesh.shape), shape=field("shape", first.shape), spec=specs
    )
