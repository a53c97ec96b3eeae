"""A solved graph, coloured by what each mesh axis splits."""

import functools
import textwrap
from typing import Any

import ipywidgets as w
import numpy as np
from torch import nn

from ..comm import Mesh
from ..solver.graph import Node
from ..solver.search import Problem
from ..solver.solution import Solution
from .explorer import Explorer
from .style import BLANK, INK, LINE, MUTED, Canvas, Picture, format_bytes, format_seconds

# Paler and darker than any rank's colour, and each box also says its role in words.
_ROLES = {"whole": BLANK, "data": "#CFE3F7", "column": "#FBE3B5", "row": "#B79A5B", "features": "#FDF1DA"}
_MAX_ROWS = 60
_ROW = 27


def _roles(solution: Solution) -> dict[Node, list[str]]:
    """For each node and mesh axis: "data" splits tokens, "column" and "row" a weight, "features" what a column left."""
    roles: dict[Node, list[str]] = {}
    for name, vector in solution.vectors.items():
        node = vector.node
        strategy = solution.strategies[name]
        inputs = list(zip(node.inputs, strategy.input_shardings or ()))
        roles[node] = []
        for axis in range(solution.mesh.ndim):
            split = [made for made, spec in inputs if axis in spec.axes]
            if axis in strategy.sum_axes:
                role = "row"
            elif axis not in strategy.output_sharding_spec.axes:
                role = "whole"
            elif node.op == "parameter" or any(made.op == "parameter" for made in split):
                role = "column"
            else:
                dims = strategy.output_sharding_spec.dims
                inherited = any(roles[made][axis] in ("column", "features") for made in split)
                role = "features" if axis in dims[-1] or (inherited and axis not in dims[0]) else "data"
            roles[node].append(role)
    return roles


def draw_solution(solution: Solution) -> Picture:
    mesh = solution.mesh
    roles = _roles(solution)
    rows: list[Node] = []
    stands_for: dict[Node, set[int]] = {}  # the rows that a node's value comes from
    for name, vector in solution.vectors.items():
        node = vector.node
        hidden = node.op in ("parameter", "getitem") or (vector.check_merge() and not solution.reshards(name))
        sources = set().union(*(stands_for[made] for made in node.inputs))
        unused = not node.inputs and not vector.following_nodes
        stands_for[node] = sources if hidden or unused else {len(rows)}
        rows += [node] * (len(rows) in stands_for[node])
    shown = rows[:_MAX_ROWS]
    canvas = Canvas(110 + _ROW * len(shown))
    caption = f"{format_seconds(solution.cost)} a step and {format_bytes(solution.memory)} a rank, modelled"
    more = f"; the first {len(shown)} of {len(rows)} nodes" * (len(rows) > len(shown))
    canvas.title(
        caption,
        f"data: each rank has its own tokens; column, row: a weight is split; whole: every rank does it all{more}",
    )
    width = min(150 / mesh.ndim, 90)
    for x, words in (90, "node"), (385, "output = inputs"), (620, "going forward"):
        canvas.text(x, 72, words, 8, MUTED, ha="left")
    for axis in range(mesh.ndim):
        canvas.text(222 + width * (axis + 0.5), 72, f"axis {axis}", 8, MUTED)

    for i, node in enumerate(shown):
        y = 96 + _ROW * i
        strategy = solution.strategies[node.name]
        canvas.text(90, y, node.label[-19:], ha="left")
        for j in set().union(*(stands_for[made] for made in node.inputs)):
            bulge = 0 if j == i - 1 else min(12 + 7 * (i - j), 62)
            t = np.linspace(0, np.pi, 14)
            canvas.axes.plot(
                76 - bulge * np.sin(t), y - _ROW * (i - j) * (1 + np.cos(t)) / 2, color=LINE, lw=1.2
            )
        for axis, role in enumerate(roles[node]):
            canvas.box(222 + width * axis, y - 11, width - 3, 22, _ROLES[role], LINE)
            canvas.text(222 + width * (axis + 0.5) - 1.5, y, role, 8)
        if node.inputs and node.op != "output":
            canvas.text(385, y, textwrap.shorten(strategy.name, 32, placeholder=" …"), 8.5, ha="left")
        plans = solution.reshards(node.name).values()
        steps = dict.fromkeys(step.pattern.forward for plan in plans for step in plan.steps)
        notes = [f"{', '.join(steps)} first"] if steps else []
        notes += ["all_reduce after"] if strategy.sum_axes else []
        notes += ["no rule: runs whole"] if node.name in solution.replicated else []
        canvas.text(620, y, "; ".join(notes), 8.5, ha="left")
    canvas.axes.plot([76] * len(shown), 96 + _ROW * np.arange(len(shown)), "o", color=INK, ms=4)
    return canvas.picture(caption)


def solution_explorer(
    module: nn.Module,
    example_inputs: tuple[Any, ...],
    mesh: Mesh,
    *,
    memory_budget: float | None = None,
    **options: Any,
) -> Explorer:
    """The solved graph, with a slider from the least memory that will do to the most that helps.

    The options are those of `solve`.
    """
    time_limit = options.pop("time_limit", 4)
    problem = Problem(module, example_inputs, mesh, **options)
    budgets = {int(b) + 1 for b in np.geomspace(problem.least_memory(), problem.solve().memory, 9)}
    budgets |= {int(memory_budget)} if memory_budget else set()
    choices = [(format_bytes(budget), budget) for budget in sorted(budgets)]
    slider = w.SelectionSlider(
        options=choices,
        value=int(memory_budget or max(budgets)),
        description="memory budget",
        continuous_update=False,
    )
    slider.layout.width = "480px"
    return Explorer(
        functools.cache(lambda budget: draw_solution(problem.solve(budget, time_limit))), budget=slider
    )
