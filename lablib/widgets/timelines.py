"""A trace as a timeline: one lane per rank, one bar per message."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import ipywidgets as w
from matplotlib.ticker import MaxNLocator

from ..comm import Trace
from ..transport.world import name_ranks
from .explorer import Explorer
from .layouts import MAX_RANKS
from .style import INK, LINE, MUTED, WIDTH, Canvas, Picture, format_bytes, format_seconds, rank_color, tint

_MARKS = {
    "all_reduce": "o", "all_gather": "s", "reduce_scatter": "D", "all_to_all": "X", "send": "^", "recv": "v",
    "broadcast": "*", "barrier": "P", "reduce": "h", "gather": "<", "scatter": ">",
}  # fmt: skip
_LEFT = 72
_RIGHT = WIDTH - 24
_TOP = 84


def _checked(traces: Trace | Sequence[Trace]) -> list[Trace]:
    traces = [traces] if isinstance(traces, Trace) else list(traces)
    if not 0 < len(traces) <= MAX_RANKS or not all(isinstance(t, Trace) for t in traces):
        raise ValueError(
            f"a timeline takes the traces of 1 to {MAX_RANKS} ranks, such as timeline(cluster['t'])"
        )
    return traces


def draw_timeline(traces: Trace | Sequence[Trace], calls: tuple[int, int] | None = None) -> Picture:
    """`calls` zooms in on the first to the last of these calls, counted from 1 on each rank."""
    traces = _checked(traces)
    origin = min(t.start for t in traces)
    most = max(len(t.events) for t in traces)
    start = origin
    end = max(t.end for t in traces)
    first, last = calls or (1, most)
    chosen = [event for t in traces for event in t.events[first - 1 : last]]
    if chosen and (first, last) != (1, most):
        start = min(e.start for e in chosen)
        end = max(e.end for e in chosen)
        start, end = start - (end - start) * 0.03, end + (end - start) * 0.03
    end = max(end, start + 1e-5)

    def x(time: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (min(max(time, start), end) - start) / (end - start)

    lane = 40 if len(traces) <= 8 else 24
    bottom = _TOP + lane * len(traces)
    canvas = Canvas(bottom + 48)
    marks: dict[str, list[tuple[float, float]]] = {}
    for i, trace in enumerate(traces):
        y = _TOP + lane * i + 11
        color = rank_color(trace.rank)
        canvas.text(_LEFT - 8, y + (lane - 16) / 2, f"rank {trace.rank}", ha="right")
        canvas.box(x(trace.start), y, x(trace.end) - x(trace.start), lane - 16, tint(color, 0.85), "none")
        visible = [e for e in trace.events if e.end >= start and e.start <= end]
        # One bar per pixel and kind is all that can be seen, however long the trace.
        bars = dict.fromkeys((e.op, round(x(e.start) * 2), round(x(e.end) * 2)) for e in visible)
        for op, left, right in bars:
            width = max((right - left) / 2, 0.7)
            canvas.box(left / 2, y, width, lane - 16, color, "white" if width > 4 else "none")
            marks.setdefault(op, []).append((left / 2 + width / 2, y - 5))
    for i, (op, points) in enumerate(sorted(marks.items())):
        style: Any = {
            "marker": _MARKS[op],
            "color": INK,
            "mfc": INK if op == "all_reduce" else "white",
            "mew": 0.7,
        }
        canvas.axes.plot(*zip(*points), ls="", ms=4 if len(points) < 100 * len(traces) else 2.5, **style)
        step = min(115, 740 / len(marks))
        canvas.axes.plot(_LEFT + 4 + step * i, 68, ms=5, **style)
        canvas.text(_LEFT + 14 + step * i, 68, op, 9 if step > 100 else 7, ha="left")

    canvas.box(_LEFT, bottom + 2, _RIGHT - _LEFT, 1, LINE, "none")
    for tick in MaxNLocator(8).tick_values((start - origin) * 1e3, (end - origin) * 1e3):
        if start <= origin + tick / 1e3 <= end:
            canvas.box(x(origin + tick / 1e3), bottom + 2, 1, 5, LINE, "none")
            canvas.text(x(origin + tick / 1e3), bottom + 16, f"{tick:g}", 8)
    canvas.text(
        (_LEFT + _RIGHT) / 2, bottom + 35, "milliseconds since the trace began (measured)", color=MUTED
    )

    lead = max(traces, key=lambda t: len(t.events))
    events = lead.events[first - 1 : last]
    counts = ", ".join(f"{n} {op}" for op, n in Counter(e.op for e in events).items()) or "no calls"
    headline = f"rank {lead.rank}: {counts}, {format_bytes(sum(e.nbytes for e in events))} in all"
    detail = "solid: inside a call, waiting for peers included; pale: computing"
    if len(events) == 1:
        e = events[0]
        origin_of_call = e.label or e.site
        detail = f"{e.payload} over {name_ranks(e.group)} took {format_seconds(e.seconds)}; {origin_of_call}"
        detail = detail[:115]
    canvas.title(headline, detail)
    return canvas.picture(f"timeline of {name_ranks(t.rank for t in traces)}; {headline}")


def timeline(traces: Trace | Sequence[Trace], *, calls: tuple[int, int] | None = None) -> Explorer:
    """Every rank's messages against time, with a slider that zooms in as far as a single call."""
    traces = _checked(traces)
    most = max(1, *(len(t.events) for t in traces))
    slider = w.IntRangeSlider(
        value=calls or (1, most),
        min=1,
        max=most,
        description="calls",
        continuous_update=False,
        layout={"width": "640px"},
    )
    return Explorer(lambda calls: draw_timeline(traces, calls), calls=slider)
