"""A model's tree of modules, before and after a policy."""

import itertools
import re
from collections.abc import Mapping

import ipywidgets as w
from torch import nn

from ..comm import Mesh
from ..policies.policy import Policy, policy_for
from ..policies.rules import Rule
from ..sharding.layout import Layout
from .blocks import TensorBox, check_drawable, paint_rank
from .explorer import Explorer
from .layouts import times
from .pointing import PointableExplorer
from .style import INK, MUTED, Canvas, Picture, format_bytes

_MOST, _LINE = 60, 15  # weights in a picture, and pixels for each


def policy_explorer(model: nn.Module, mesh: Mesh, *, policy: Mapping[str, Rule] | None = None) -> Explorer:
    """A model's weights before and after a policy. Click one to see its layout. The first block stands for all."""
    policy = policy_for(model) if policy is None else Policy(policy)
    check_drawable(mesh, most=8)
    preview = policy.preview(model, mesh)
    matched = policy.match(model)
    first_name = {parameter: name for name, parameter in model.named_parameters()}
    owners = {  # for each weight shown, the name that it goes by: its own, unless it is tied
        name: first_name[parameter]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not name.endswith(".bias") and not _in_a_later_block(model, name)
    }
    names = list(owners)[:_MOST]
    if not names:
        raise ValueError(f"this {type(model).__name__} has no weights to draw")
    lines = []  # a heading for each parent module, and under it a line for each weight
    for parent, children in itertools.groupby(names, lambda name: name.rpartition(".")[0].rpartition(".")[0]):
        lines += [(parent, "")] * bool(parent) + [(parent, name) for name in children]

    def draw(weight: str) -> Picture:
        canvas = Canvas(max(340, 88 + _LINE * len(lines)))
        layout = preview.layouts[owners[weight]]
        canvas.title(f"{type(model).__name__} on {mesh}", f"rank 0 holds {format_bytes(preview.nbytes(0))}")
        for x, words in (16, "module"), (255, "before"), (365, "after"):
            canvas.text(x, 66, words, 8, ha="left", weight="bold")
        for y, (parent, name) in zip(itertools.count(84, _LINE), lines):
            if not name:
                canvas.text(16, y, parent, 8, MUTED, ha="left", room=490, keep_end=True)
                continue
            if name == weight:
                canvas.box(10, y - _LINE / 2, 500, _LINE, "#E3E7EB", "none")
            path = name.rpartition(".")[0]
            label = name.removeprefix(f"{parent}.").removesuffix(".weight")
            spec = preview.layouts[owners[name]].spec
            after = f"{type(matched[path]).__name__}, {spec}" if spec.axes else "whole"
            canvas.text(32 if parent else 16, y, label, 8, ha="left", room=218, keep_end=True)
            canvas.text(255, y, type(model.get_submodule(path)).__name__, 8, MUTED, ha="left", room=105)
            tied = ", tied" * (owners[name] != name)
            canvas.text(365, y, after + tied, 8, INK if spec.axes else MUTED, ha="left", room=155)
        _paint_blocks(canvas, layout)
        return canvas.picture(
            f"{weight}: {layout.spec}, {times(layout.local_shape(0))} of {times(layout.shape)} on rank 0"
        )

    first = next(
        (n for n in names if owners[n] == n and n.count(".") > 2 and preview.layouts[n].spec.axes), None
    )
    return PointableExplorer(
        draw, weight=w.Select(options=names, value=first or names[0], rows=6, layout={"width": "560px"})
    )


def _in_a_later_block(model: nn.Module, name: str) -> bool:
    """Is it in the second or a later member of the outermost list of like modules?"""
    found = re.match(r"((?:\w+\.)*?)([1-9]\d*|0)\.", name)
    if not found or found[2] == "0":
        return False
    members = list(model.get_submodule(found[1].rstrip(".")).children())
    return len({type(member) for member in members}) == 1 and any(members[0].children())


def _paint_blocks(canvas: Canvas, layout: Layout) -> None:
    height = 125 if layout.mesh.size <= 4 else 64
    for rank in range(layout.mesh.size if len(layout.shape) <= 3 else 0):
        x = 525 + rank % 2 * 145
        y = 72 + rank // 2 * height
        paint_rank(canvas, TensorBox(layout.shape, x, y + 14, 130, height - 22), layout, rank)
        canvas.text(x + 65, y + 5, f"rank {rank}: {times(layout.local_shape(rank))}", 8, room=140)
