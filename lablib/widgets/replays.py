"""A replay: each rank's host, device and links against modelled time, and memory beneath."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as w
import numpy as np
from matplotlib.ticker import MaxNLocator

from ..comm import Event, Trace
from ..comm.ops import Message, Operation, Synchronize
from ..planner.hardware import HARDWARE, Hardware, find_hardware
from ..planner.machinery.matching import check_traces, describe_call
from ..planner.machinery.tables import name_of
from ..planner.replay import replay
from ..planner.replayed import Lane, Replay
from .blocks import MAX_RANKS
from .coverage import Busy, Coverage
from .explorer import Explorer
from .lanes import LEFT, RIGHT, Window
from .lettering import Font
from .number_control import REAL, Number, powers_of_two
from .pointing import PointableExplorer
from .style import (
    BLANK,
    INK,
    LINE,
    MUTED,
    Canvas,
    Picture,
    format_bytes,
    format_seconds,
    ink_on,
    rank_color,
    tint,
)

# Colour tells causes apart here, so ranks have only their chips. A device at work is blue, and an idle one pale.
_LAUNCHING = "#D9A32E"
_LINKS = {"inside": "#C4574D", "between": "#6E2424"}
_CAUSES = {
    "arithmetic": "#2F5D8A",
    "memory": "#8DB4D8",
    "launches": tint(_LAUNCHING, 0.55),
    "messages": tint(_LINKS["inside"], 0.6),
    "waiting": "#DADFE4",
}
_PHASES = {"forward": "#7CC7A8", "backward": "#1B6B52", "update": "#A276C9"}
_KINDS = {
    kind: tint(MUTED, shade)
    for kind, shade in [("weights", -0.35), ("optimizer", 0), ("gradients", 0.35), ("activations", 0.6)]
} | {"temporary": tint(MUTED, 0.82)}
_LANES_TOP = 128
_MEMORY = 110  # pixels of height
_MAX_ZOOM = 10**6


def draw_replay(run: Replay) -> Picture:
    _check_size(len(run.timelines))
    return _draw(run, _coverages(run), zoom=1, at=0)


def _check_size(traces: int) -> None:
    if traces > MAX_RANKS:
        raise ValueError(f"a picture holds up to {MAX_RANKS} traces, not {traces}: print the replay instead")


def _coverages(run: Replay) -> list[Coverage]:
    return [Coverage(timeline, run.hardware) for timeline in run.timelines]


def _draw(run: Replay, coverages: list[Coverage], zoom: int, at: float) -> Picture:
    """It shows one part in `zoom` of the step, around `at` percent of it."""
    whole = run.seconds or 1e-6
    shown = whole / zoom
    start = min(max(whole * at / 100 - shown / 2, 0), whole - shown)
    roomy = len(coverages) <= 8
    pitch = 60 if roomy else 29
    memory_top = _LANES_TOP + pitch * len(coverages) + 28
    sheet = _Sheet(Canvas(memory_top + _MEMORY + 46), Window(start, start + shown))

    verdict = "fits" if run.fits else "does not fit"
    caption = f"{run.devices:,} × {name_of(run.hardware)}, modelled: {format_seconds(run.seconds)} a step, "
    caption += f"MFU {run.mfu:.1%}, {format_bytes(run.peak)} {verdict}"
    sheet.canvas.title(
        caption, "each rank has a host, a device and links; where a column is mixed, heights are shares"
    )
    sheet.summary(run)
    for row, coverage in enumerate(coverages):
        sheet.rank(coverage, _LANES_TOP + pitch * row, roomy)
    sheet.memory(run, coverages, memory_top)
    sheet.axis(memory_top + _MEMORY)
    if zoom > 1:
        caption += f"; {format_seconds(shown)} of it, from {format_seconds(start)}"
    return sheet.canvas.picture(caption)


class _Sheet:
    """A canvas with a time axis."""

    def __init__(self, canvas: Canvas, window: Window) -> None:
        self.canvas = canvas
        self.window = window
        self.edges = np.linspace(window.start, window.end, RIGHT - LEFT + 1)
        self._xs = np.repeat(np.arange(LEFT, RIGHT + 1), 2)[1:-1]

    def band(self, upper: np.ndarray, lower: np.ndarray, color: str) -> None:
        """Between two heights, which are given for each column."""
        if np.max(lower - upper) > 0.01:
            outline: Any = np.column_stack(
                [np.r_[self._xs, self._xs[::-1]], np.r_[np.repeat(upper, 2), np.repeat(lower, 2)[::-1]]]
            )
            self.canvas.polygon(outline, color, "none")

    def stack(self, top: float, height: float, parts: Iterable[tuple[np.ndarray, str]]) -> None:
        """From the bottom up, each with its share of each column."""
        lower = np.full(RIGHT - LEFT, top + height, float)
        for shares, color in parts:
            upper = lower - height * shares
            self.band(upper, lower, color)
            lower = upper

    def legend(self, y: float, heading: str, colors: dict[str, str], x: float = LEFT) -> float:
        self.canvas.text(x - 6, y, heading, 7.5, INK, ha="right")
        for words, color in colors.items():
            self.canvas.box(x, y - 5, 10, 10, color, "none")
            self.canvas.text(x + 13, y, words, 7.5, MUTED, ha="left")
            x += Font(7.5).width(words) + 24
        return x

    def summary(self, run: Replay) -> None:
        """Where the whole step's seconds go, and what the colours mean."""
        self.canvas.text(LEFT - 6, 66, "whole step", 7.5, ha="right")
        x = float(LEFT)
        named = {}
        for cause, seconds in run.times.items():
            share = seconds / (run.seconds or 1)
            self.canvas.box(x, 59, share * (RIGHT - LEFT), 14, _CAUSES[cause], "none")
            x += share * (RIGHT - LEFT)
            words = {
                "arithmetic": "bound by arithmetic",
                "memory": "by memory",
                "launches": "idle for launches",
            }
            words |= {"messages": "for messages", "waiting": "for other ranks"}
            named[f"{words[cause]} {share:.0%}"] = _CAUSES[cause]
        self.legend(87, "device", named)
        x = self.legend(106, "host", {"launches": _LAUNCHING, "waits": LINE})
        x = self.legend(106, "links", {"in a server": _LINKS["inside"], "between": _LINKS["between"]}, x + 50)
        self.legend(106, "pass", _PHASES, x + 50)

    def rank(self, coverage: Coverage, top: float, roomy: bool) -> None:
        timeline = coverage.timeline
        thin, strip, thick = (11, 3, 22) if roomy else (4, 2, 12)
        device_top = top + thin + 1 + strip
        links_top = device_top + thick + 1
        middle = device_top + thick / 2
        self._name(timeline.ranks, middle, roomy)
        if roomy:
            for words, y in ("host", top + thin / 2), ("device", middle), ("links", links_top + thin / 2):
                self.canvas.text(LEFT - 6, y, words, 7, MUTED, ha="right")

        for y in top, links_top:
            self.canvas.box(LEFT, y, RIGHT - LEFT, thin, tint(BLANK, 0.4), "none")
        edges = self.edges
        host = (coverage.host.shares(edges), _LAUNCHING), (coverage.synchronizations.shares(edges), LINE)
        self.stack(top, thin, host)
        phases = ((busy.shares(edges), _PHASES[phase]) for phase, busy in coverage.phases.items())
        self.stack(device_top - strip, strip, phases)
        self.stack(
            device_top, thick, ((part, _CAUSES[cause]) for cause, part in coverage.causes(edges).items())
        )
        self._details(coverage.host, timeline.host, top, thin, _about_launch)
        self._details(coverage.synchronizations, timeline.synchronizations, top, thin, _about_read)
        self._details(coverage.device, timeline.device, device_top, thick, _about_kernel, coverage)
        self._details(coverage.stalls, timeline.stalls, device_top, thick, _about_stall)

        used = [level for level, lane in timeline.links.items() if lane.items]
        for row, level in enumerate(used):
            height = thin / len(used)
            y = links_top + row * height
            self.stack(y, height, [(coverage.links[level].shares(edges), _LINKS[level])])
            self._details(coverage.links[level], timeline.links[level], y, height, _about_call)

    def _name(self, ranks: Sequence[int], y: float, roomy: bool) -> None:
        color = rank_color(ranks[0])
        self.canvas.box(10, y - 9, 36, 18, color)
        self.canvas.text(28, y + 0.5, str(ranks[0]), 8, ink_on(color), weight="bold", room=33)
        if len(ranks) > 1:
            x, y = (28, y + 17) if roomy else (69, y)
            self.canvas.text(x, y, f"× {len(ranks):,}", 7, MUTED, room=42)

    def _details(
        self,
        busy: Busy,
        lane: Lane[Any],
        top: float,
        height: float,
        about: Callable[[Any], str],
        named: Coverage | None = None,
    ) -> None:
        """Whatever is wide enough gets an edge and answers to pointing. With `named`, a kernel shows its name."""
        window = self.window
        pixel = (window.end - window.start) / (RIGHT - LEFT)
        for number in busy.wider_than(5 * pixel, window.start, window.end):
            start, end, item = lane.starts[number], lane.ends[number], lane.items[number]
            left, right = window.x(start), window.x(end)
            self.canvas.box(left, top, 0.5, height, "white", "none")
            self.canvas.spot_box(
                left, top, right - left, height, f"{format_seconds(end - start)}: {about(item)}"
            )
            if named and right - left > 24 and right - left > Font(7).width(item.name[:100]) + 6:
                is_dark = named.arithmetic.shares(np.array([start, end]))[0] > 0.5
                self.canvas.text(
                    (left + right) / 2, top + height / 2, item.name, 7, "white" if is_dark else INK
                )

    def memory(self, run: Replay, coverages: list[Coverage], top: float) -> None:
        """The fullest rank's by kind, and the others' as lines."""
        limit = run.hardware.memory
        in_sight = limit <= 4 * run.peak
        scale = 1.04 * (max(run.peak, limit) if in_sight else run.peak) or 1
        fullest = coverages[run.timelines.index(run.fullest)]
        kinds = fullest.memory_by_kind
        colors = {kind: color for kind, color in _KINDS.items() if kind in kinds}
        colors |= {kind: LINE for kind in kinds if kind not in _KINDS}
        self.legend(
            top - 14, "memory", {kind.replace("optimizer", "optimiser"): colors[kind] for kind in colors}
        )
        whose = f"of rank {run.fullest.trace.rank}" + "; lines: the other ranks" * (len(coverages) > 1)
        self.canvas.text(RIGHT, top - 14, whose, 7.5, MUTED, ha="right")

        moments = fullest.fullest_moments(self.edges)
        self.stack(top, _MEMORY, ((kinds[kind][moments] / scale, colors[kind]) for kind in colors))
        for other in coverages:
            if other is not fullest:
                ys = top + _MEMORY * (1 - other.memory[other.fullest_moments(self.edges)] / scale)
                color = rank_color(other.timeline.trace.rank)
                self.canvas.axes.plot(self._xs, np.repeat(ys, 2), color=color, linewidth=0.6)

        peak_y = top + _MEMORY * (1 - run.peak / scale)
        marks = {f"peak {format_bytes(run.peak)}": peak_y}
        if in_sight:
            limit_y = top + _MEMORY * (1 - limit / scale)
            self.canvas.axes.plot([LEFT, RIGHT], [limit_y] * 2, color="#D32F2F", linewidth=1, dashes=(4, 2))
            apart = math.copysign(max(abs(limit_y - peak_y), 12), 1 if limit < run.peak else -1)
            marks[f"limit {format_bytes(limit)}"] = peak_y + apart
            marks = {words: y + max(0, top - min(marks.values())) for words, y in marks.items()}
        elif math.isfinite(limit):
            marks[f"of {format_bytes(limit)}"] = peak_y + 12
        for words, y in marks.items():
            color = "#D32F2F" if words.startswith("limit") else INK
            self.canvas.text(LEFT - 6, y, words, 7.5, color, ha="right", room=LEFT - 10)

    def axis(self, y: float) -> None:
        window = self.window
        self.canvas.box(LEFT, y, RIGHT - LEFT, 1, LINE, "none")
        units = ("seconds", 1.0), ("milliseconds", 1e-3), ("microseconds", 1e-6)
        unit, size = next((each for each in units if window.end >= each[1]), units[-1])
        ticks = MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(window.start / size, window.end / size)
        digits = max(0, 1 - math.floor(math.log10(ticks[1] - ticks[0])))
        for tick in ticks:
            if window.meets(tick * size, tick * size):
                words = f"{tick:,.{digits}f}"
                x = window.x(tick * size)
                self.canvas.box(x, y, 1, 5, LINE, "none")
                self.canvas.text(x, y + 14, words.rstrip("0").rstrip(".") if digits else words, 8)
        self.canvas.text((LEFT + RIGHT) / 2, y + 33, f"{unit} since the step began (modelled)", color=MUTED)


def _about_kernel(op: Operation) -> str:
    moved = format_bytes(op.read + op.written)
    return f"{op.name}, {op.phase}; {op.flops:,} flops, {moved} moved\n{op.module}\n{op.site}".strip()


def _about_call(event: Event) -> str:
    return f"{format_bytes(event.nbytes)} in {describe_call(event)}\n{event.label}".strip()


def _about_stall(event: Event) -> str:
    return f"the device waits for {_about_call(event)}"


def _about_launch(op: Operation | Message) -> str:
    if isinstance(op, Message):
        return "the host launches a call"
    return f"the host launches {op.name}\n{op.site}".strip()


def _about_read(op: Synchronize) -> str:
    return f"the host waits for a value\n{op.site}".strip()


def replay_explorer(
    traces: Trace | Sequence[Trace], hardware: str | Hardware = "H100", *, zoom: int = 1, at: float = 50
) -> Explorer:
    """`replay(traces, hardware)` as a picture, with a choice of hardware.

    It shows one part in `zoom` of the step, around `at` percent of it.
    """
    traces = check_traces(traces)
    _check_size(len(traces))
    machine = find_hardware(hardware)
    machines = HARDWARE | ({} if isinstance(hardware, str) else {"yours": machine})

    @functools.lru_cache(3)
    def replayed(name: str) -> tuple[Replay, list[Coverage]]:
        run = replay(traces, machines[name])
        return run, _coverages(run)

    def draw(hardware: str, zoom: int, at: float) -> Picture:
        return _draw(*replayed(hardware), zoom, at)

    return PointableExplorer(
        draw,
        hardware=w.Dropdown(
            options=list(machines),
            value=hardware if isinstance(hardware, str) else "yours",
            description="hardware",
            layout={"width": "220px"},
        ),
        zoom=Number("zoom", zoom, powers_of_two(1, 4096), most=_MAX_ZOOM),
        at=Number("at %", at, range(101), REAL, least=0, most=100),
    )
