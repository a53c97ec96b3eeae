"""A pipeline schedule against time, simulated and measured."""

from collections.abc import Sequence

import ipywidgets as w

from ..pipeline.schedule import Schedule
from ..pipeline.simulation import Simulation, Span
from .blocks import MAX_RANKS
from .explorer import Explorer
from .number_control import Number
from .style import BLANK, INK, MUTED, WIDTH, Canvas, Picture, format_seconds, ink_on, rank_color, tint

_LEFT = 64
_WIDTH = WIDTH - 64 - 76
_LANE = 30
_MAX_ACTIONS = 50_000
_MAKERS = {"GPipe": Schedule.gpipe, "1F1B": Schedule.one_f_one_b, "interleaved 1F1B": Schedule.interleaved}


def _lanes(canvas: Canvas, top: float, run: Simulation, heading: str, full: float) -> None:
    """`full` is the time that the chart's whole width stands for."""
    origin = min(row[0].start for row in run.spans)
    canvas.text(_LEFT, top, heading, ha="left")
    canvas.text(WIDTH - 8, top, "most microbatches held", 8, MUTED, ha="right")
    for rank, (row, peak) in enumerate(zip(run.spans, run.peak)):
        y = top + 14 + rank * _LANE
        stages = sorted({span.action.stage for span in row})
        canvas.text(_LEFT - 8, y + 13, f"rank {rank}", ha="right")
        # A pass through one of a rank's v stages keeps 1/v of what a microbatch leaves on that rank.
        canvas.text(WIDTH - 40, y + 13, f"{round(peak / len(stages), 2):g}")
        canvas.box(_LEFT, y, _WIDTH * run.duration / full, _LANE - 4, BLANK, "none")
        for (kind, microbatch, stage), start, end in row:
            x = _LEFT + _WIDTH * (start - origin) / full
            width = _WIDTH * (end - start) / full
            color = tint(rank_color(rank), {"F": 0.6, "B": 0, "W": -0.45}[kind])
            canvas.box(x, y, width, _LANE - 4, color, "white" if width > 3 else "none")
            room = width - 7 * len(str(microbatch))
            if room > 1:
                canvas.text(x + width / 2, y + 12, f"{kind * (room > 12)}{microbatch}", 7.5, ink_on(color))
            if stages.index(stage) % 2:
                canvas.box(x + width / 10, y + _LANE - 9, width * 0.8, 3, INK, "none")


def draw_schedule(schedule: Schedule, measured: Sequence[Sequence[Span]] | None = None) -> Picture:
    ranks = len(schedule.rows)
    stages = len(schedule.placement)
    if ranks > MAX_RANKS:
        raise ValueError(f"a picture holds up to {MAX_RANKS} ranks, not {ranks}")
    if sum(map(len, schedule.rows)) > _MAX_ACTIONS:
        raise ValueError(f"a picture holds up to {_MAX_ACTIONS:,} actions: draw fewer microbatches")
    ideal = schedule.simulate()
    height = 44 + ranks * _LANE
    canvas = Canvas(62 + height * (2 if measured else 1))
    count = f"{schedule.microbatches} microbatch" + "es" * (schedule.microbatches > 1)
    caption = f"{stages} stage{'s' * (stages > 1)}, {count}: bubble {ideal.bubble:.0%}, modelled"
    extras = "; darkest: weights' gradients" * any(a.kind == "W" for a in schedule.rows[0])
    if stages > ranks:
        extras += "; underlined: a rank's second stage" + ", its fourth and so on" * (stages > 3 * ranks)
    canvas.title(caption, f"pale: forward; solid: backward; grey: idle{extras}")
    if not measured:
        _lanes(canvas, 70, ideal, "time, if backward takes twice as long as forward →", ideal.duration)
        return canvas.picture(caption)
    expected = [[action for action in row if action.kind != "W"] for row in schedule.rows]
    if [[span.action for span in row] for row in measured] != expected:
        raise ValueError(
            f"`measured` is each pipeline rank's `pipeline.spans`, from a training step of {schedule}"
        )
    run = Simulation(measured)
    times = {(kind, stage): 0.0 for kind in "FB" for stage in range(stages)}
    for (kind, _, stage), start, end in (span for row in measured for span in row):
        times[kind, stage] += (end - start) / schedule.microbatches
    forward, backward = ([times[kind, stage] for stage in range(stages)] for kind in "FB")
    fitted = schedule.simulate(forward=forward, backward=backward)
    for top, each, how in (
        (70, fitted, "simulated from each stage's mean times"),
        (70 + height, run, "measured"),
    ):
        heading = f"{how}: {format_seconds(each.duration)}, bubble {each.bubble:.0%}"
        _lanes(canvas, top, each, heading, max(run.duration, fitted.duration))
    return canvas.picture(caption)


def schedule_explorer(kind: str = "1F1B", *, stages: int = 4, microbatches: int = 8) -> Explorer:
    """The three classic schedules, with sliders for the ranks of the pipeline and the microbatches."""
    if kind not in _MAKERS:
        raise ValueError(f"choose one of {list(_MAKERS)}")
    return Explorer(
        lambda kind, stages, microbatches: draw_schedule(_MAKERS[kind](stages, microbatches)),
        kind=w.Dropdown(options=list(_MAKERS), value=kind, description="schedule", layout={"width": "220px"}),
        stages=Number("pipeline ranks", stages, range(1, 9), most=MAX_RANKS, live=True),
        microbatches=Number("microbatches", microbatches, range(1, 33), most=_MAX_ACTIONS // 2, live=True),
    )
