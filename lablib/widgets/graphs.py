"""A solved graph, coloured by what each mesh axis splits."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from ..comm import Mesh
from ..solver.graph import Node
from ..solver.search import Problem
from ..solver.solution import Solution
from .explorer import Explorer
from .number_control import BYTES, Number
from .pointing import PointableExplorer
from .roles import roles_of
from .style import BLANK, INK, LINE, MUTED, Canvas, Picture, format_bytes, format_seconds

# Paler and darker than any rank's colour, and each box also says its role in words.
_ROLES = {
    "whole": BLANK,
    "data": "#CFE3F7",
    "column": "#FBE3B5",
    "row": "#B79A5B",
    "features": "#FDF1DA",
    "heads": "#FDF1DA",
}
_MAX_ROWS = 60
_ROW = 27
_MAX_BUDGETS = 24


def draw_solution(solution: Solution) -> Picture:
    mesh = solution.mesh
    roles = roles_of(solution)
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
        "column, row: the axis splits a weight; data, features, heads: it splits tokens, features or heads; "
        f"whole: nothing{more}",
    )
    width = min(150 / mesh.ndim, 90)
    for x, words in (90, "node"), (385, "output = inputs"), (620, "going forward"):
        canvas.text(x, 72, words, 8, MUTED, ha="left")
    for axis in range(mesh.ndim):
        canvas.text(222 + width * (axis + 0.5), 72, f"axis {axis}", 8, MUTED, room=width - 2)

    for i, node in enumerate(shown):
        y = 96 + _ROW * i
        strategy = solution.strategies[node.name]
        canvas.text(90, y, node.label, ha="left", room=128, keep_end=True)
        for j in set().union(*(stands_for[made] for made in node.inputs)):
            bulge = 0 if j == i - 1 else min(12 + 7 * (i - j), 62)
            t = np.linspace(0, np.pi, 14)
            canvas.axes.plot(
                76 - bulge * np.sin(t), y - _ROW * (i - j) * (1 + np.cos(t)) / 2, color=LINE, lw=1.2
            )
        for axis, role in enumerate(roles[node]):
            canvas.box(222 + width * axis, y - 11, width - 3, 22, _ROLES[role], LINE)
            canvas.text(222 + width * (axis + 0.5) - 1.5, y, role, 8, room=width - 4)
        if node.inputs and node.op != "output":
            canvas.text(385, y, strategy.name, 8.5, ha="left", room=230)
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
    """The solved graph, with a slider whose stops are different plans, from the smallest to the fastest.

    The options are those of `solve`.
    """
    time_limit = options.pop("time_limit", 4)
    problem = Problem(module, example_inputs, mesh, **options)
    solved = functools.cache(lambda budget: problem.solve(budget, time_limit))
    fastest = problem.solve()
    budgets = _budgets(solved, problem.least_memory(), fastest.memory, time_limit)
    start = fastest.memory if not memory_budget or math.isinf(memory_budget) else memory_budget
    budget = Number("memory budget", start, budgets, BYTES, most=10**18)
    return PointableExplorer(functools.cache(lambda budget: draw_solution(solved(budget))), budget=budget)


def _budgets(solved: Callable[[int], Solution], least: int, most: int, seconds: float) -> list[int]:
    """What each plan needs: ask again and again for a little less than the last one did.

    If that takes more than `seconds`, the rest of the way is cut evenly.
    """
    deadline = time.monotonic() + seconds
    step = max(1, (most - least) // _MAX_BUDGETS)
    budgets = [most]
    while budgets[-1] - step > least:
        budget = budgets[-1] - step
        if time.monotonic() < deadline:
            budget = min(budget, solved(budget).memory)
        budgets.append(budget)
    return [*budgets, least]
