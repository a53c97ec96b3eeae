"""The planner's meshes, ranked: where each one's time goes, and what its fullest rank holds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from ..planner.deployment import Deployment, plan_decoding, plan_training
from ..planner.hardware import HARDWARE, Hardware
from .explorer import Explorer
from .number_control import Number, powers_of_two
from .style import BLANK, INK, LINE, MUTED, Canvas, Picture, format_bytes, format_seconds, tint

_ORDERS: dict[str, Callable[[Deployment], float]] = {
    "throughput": lambda plan: -plan.throughput,
    "latency": lambda plan: plan.latency,
    "memory": lambda plan: plan.peak,
}
# No bar is one rank's, so these are not the ranks' colours.
_TIMES = {"compute": "#AFC4D6", "tp": "#6B4C9A", "pp": "#E5C77F", "dp": "#8C3B3B"}
_HELD = {
    name: tint(MUTED, shade)
    for name, shade in [("weights", -0.35), ("gradients", 0), ("optimiser", 0.4), ("activations", 0.7)]
}
_ROWS = 10


def _bar(canvas: Canvas, x: float, y: float, widths: Any, colors: Any) -> float:
    for width, color in zip(widths, colors):
        canvas.box(x, y - 9, width, 18, color, "none")
        x += width
    return x


def draw_deployments(plans: list[Deployment], limit: float, by: str) -> Picture:
    fitting = sorted((plan for plan in plans if plan.peak <= limit), key=_ORDERS[by])
    shown = fitting[:_ROWS] or sorted(plans, key=_ORDERS["memory"])[:_ROWS]
    best = shown[0]
    canvas = Canvas(122 + 26 * _ROWS)
    caption = f"{len(fitting)} of {len(plans)} meshes of {best.mesh.size:,} devices fit; "
    caption += f"best by {by}" if fitting else "leanest"
    caption += ": dp={}, pp={}, tp={}".format(*best.mesh.shape)
    canvas.title(caption, "every figure is modelled. The time lost to pp includes its bubble")
    training = best.memory[0].gradients > 0
    held = _HELD if training else {"weights": _HELD["weights"], "KV cache": _HELD["activations"]}
    for x, legend, gap in (140, _TIMES, 36), (520, held, 22):
        for name, color in legend.items():
            canvas.box(x, 85, 10, 10, color, "none")
            canvas.text(x + 13, 90, name, 7.5, MUTED, ha="left")
            x += gap + round(5.5 * len(name))
    for x, words in (60, "dp"), (94, "pp"), (128, "tp"), (500, "tokens/s"):
        canvas.text(x, 70, words, weight="bold", ha="right")
    canvas.text(140, 70, "time for a step" if training else "time for a token", weight="bold", ha="left")
    canvas.text(520, 70, f"memory of the fullest rank, of {format_bytes(limit)}", weight="bold", ha="left")

    per_second = 225 / max(p.latency for p in shown)
    per_byte = 225 / max(limit, *(p.peak for p in shown))
    for i, plan in enumerate(shown):
        y = 116 + 26 * i
        for x, n, room in zip((60, 94, 128), plan.mesh.shape, (56, 31, 31)):
            canvas.text(x, y, str(n), ha="right", room=room)
        end = _bar(canvas, 140, y, (plan.times[name] * per_second for name in _TIMES), _TIMES.values())
        canvas.text(end + 5, y, format_seconds(plan.latency), 8, ha="left", room=60)
        rate = f"{plan.throughput:,.0f}" if 10 <= plan.throughput < 1e9 else f"{plan.throughput:.3g}"
        canvas.text(500, y, rate, 8, ha="right", room=68)
        canvas.box(520, y - 9, limit * per_byte, 18, BLANK, LINE)
        _bar(canvas, 520, y, (nbytes * per_byte for nbytes in max(plan.memory, key=sum)), _HELD.values())
        canvas.text(804, y, format_bytes(plan.peak), 8, ha="right", room=56)
    canvas.box(520 + limit * per_byte, 103, 1.5, 26 * len(shown), INK, "none")
    return canvas.picture(f"{caption}, modelled")


def planner_explorer(
    config: Any,
    devices: int = 64,
    hardware: str | Hardware = "H100",
    *,
    task: str = "training",
    batch: int,
    length: int,
    **options: Any,
) -> Explorer:
    """The ten best meshes for "training" or "decoding". The options are those of `plan_training` or `plan_decoding`."""
    if task not in ("training", "decoding"):
        raise ValueError(f"the task is 'training' or 'decoding', not {task!r}")
    planner: Any = plan_training if task == "training" else plan_decoding
    machines = HARDWARE | ({"yours": hardware} if isinstance(hardware, Hardware) else {})
    if not isinstance(hardware, Hardware) and hardware not in list(HARDWARE):
        raise ValueError(f"hardware is a Hardware(...) or one of {list(HARDWARE)}, not {hardware!r}")

    @functools.lru_cache(64)
    def every_plan(hardware: str, devices: int, **sizes: int) -> list[Deployment]:
        return planner(
            config, devices, dataclasses.replace(machines[hardware], memory=math.inf), **options | sizes
        )

    def draw(hardware: str, by: str, **sizes: int) -> Picture:
        return draw_deployments(every_plan(hardware, **sizes), machines[hardware].memory, by)

    controls = {
        "hardware": w.Dropdown(
            options=list(machines),
            value=hardware if isinstance(hardware, str) else "yours",
            description="hardware",
            layout={"width": "220px"},
        ),
        "by": w.Dropdown(options=list(_ORDERS), description="rank by", layout={"width": "190px"}),
        "devices": Number("devices", devices, powers_of_two(8, 4096)),
        "batch": Number("batch", batch, powers_of_two(1, 4096)),
        "length": Number("length", length, powers_of_two(128, 16384)),
    }
    if task == "training":
        controls["microbatch"] = Number("microbatch", options.get("microbatch", 1), powers_of_two(1, 32))
        controls["zero"] = w.Dropdown(
            options=[0, 1], value=options.get("zero", 0), description="ZeRO", layout={"width": "110px"}
        )
    return Explorer(draw, **controls)
