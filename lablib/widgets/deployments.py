"""The planner's meshes, ranked: where each one's time goes, and what its fullest rank holds."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from ..planner.decoding import plan_decoding
from ..planner.deployment import Deployment, Ranking
from ..planner.hardware import HARDWARE, Hardware, find_hardware
from ..planner.training import plan_training
from .explorer import Explorer
from .lettering import Font
from .number_control import Number, powers_of_two
from .style import BLANK, INK, LINE, MUTED, Canvas, Picture, format_bytes, format_seconds, tint

_ORDERS: dict[str, Callable[[Deployment], float]] = {
    "throughput": lambda plan: -plan.throughput,
    "latency": lambda plan: plan.latency,
    "memory": lambda plan: plan.peak,
}
# No bar is one rank's, so these are not the ranks' colours.
_TIMES = {
    "compute": "#AFC4D6",
    "launches": "#F3DFB4",
    "tp": "#6B4C9A",
    "cp": "#C98BB9",
    "pp": "#C9A23F",
    "ep": "#4F8A6B",
    "dp": "#8C3B3B",
}
_SHADES = {"weights": -0.35, "gradients": 0, "optimiser": 0.35, "activations": 0.6, "temporary": 0.8}
_HELD = {name: tint(MUTED, shade) for name, shade in _SHADES.items()}
_ROWS = 10
_REASONS = 3
_TIME, _RATE, _MFU, _MEMORY = 140, 470, 512, 528  # where the columns are


def draw_deployments(plans: Ranking, limit: float, by: str) -> Picture:
    """`plans` has those that do not fit too."""
    fitting = sorted((plan for plan in plans if plan.peak <= limit), key=_ORDERS[by])
    shown = fitting[:_ROWS] or sorted(plans, key=_ORDERS["memory"])[:_ROWS]
    best = shown[0]
    axes = best.mesh.names or ()
    bottom = 116 + 26 * _ROWS
    canvas = Canvas(bottom + 16 * _REASONS + 20)
    caption = f"{len(fitting)} of {len(plans)} meshes of {best.mesh.size:,} devices fit; "
    caption += f"best by {by}: " if fitting else "leanest: "
    caption += ", ".join(f"{axis}={size}" for axis, size in zip(axes, best.mesh.shape))
    canvas.title(caption, "every figure is modelled. The time lost to pp includes its bubble")

    training = best.first_token is None
    times = {name: color for name, color in _TIMES.items() if name in _times_of(best)}
    held = _HELD if training else {"weights": _HELD["weights"], "KV cache": _HELD["activations"]}
    _legend(canvas, _TIME, times)
    _legend(canvas, _MEMORY - (80 if training else 0), held)
    columns = [128 - (34 if len(axes) == 3 else 26) * place for place in reversed(range(len(axes)))]
    for x, words in [*zip(columns, axes), (_RATE, "tokens/s"), (_MFU, "MFU")]:
        canvas.text(x, 70, words, weight="bold", ha="right")
    canvas.text(_TIME, 70, "time for a step" if training else "time for a token", weight="bold", ha="left")
    canvas.text(
        _MEMORY, 70, f"memory of the fullest rank, of {format_bytes(limit)}", weight="bold", ha="left"
    )

    per_second = 200 / max(plan.latency for plan in shown)
    per_byte = 220 / max(limit, *(plan.peak for plan in shown))
    for i, plan in enumerate(shown):
        y = 116 + 26 * i
        for x, left, size in zip(columns, [0, *columns], plan.mesh.shape):
            canvas.text(x, y, str(size), ha="right", room=x - left - 3)
        end = _bar(canvas, _TIME, y, (_times_of(plan)[name] * per_second for name in times), times.values())
        canvas.text(end + 5, y, format_seconds(plan.latency), 8, ha="left", room=56)
        rate = f"{plan.throughput:,.0f}" if 10 <= plan.throughput < 1e9 else f"{plan.throughput:.3g}"
        canvas.text(_RATE, y, rate, 8, ha="right", room=66)
        canvas.text(_MFU, y, f"{plan.mfu:.0%}", 8, ha="right")
        canvas.box(_MEMORY, y - 9, limit * per_byte, 18, BLANK, LINE)
        _bar(canvas, _MEMORY, y, (nbytes * per_byte for nbytes in _fullest(plan)), _HELD.values())
        canvas.text(808, y, format_bytes(plan.peak), 8, ha="right", room=56)
    canvas.box(_MEMORY + limit * per_byte, 103, 1.5, 26 * len(shown), INK, "none")

    reasons = Counter(plans.dropped.values())
    reasons["a rank would need more memory than it has"] = len(plans) - len(fitting)
    for i, (reason, count) in enumerate((+reasons).most_common(_REASONS + 1)):
        canvas.text(16, bottom + 16 * i, f"{count:,} dropped: {reason}", 8, MUTED, ha="left", room=790)
    return canvas.picture(f"{caption}, modelled")


def _times_of(plan: Deployment) -> dict[str, float]:
    if plan.first_token is not None:
        return plan.times
    return plan.times | {"compute": plan.times["compute"] - plan.launches, "launches": plan.launches}


def _fullest(plan: Deployment) -> tuple[int, ...]:
    temporary = plan.temporary or [0] * len(plan.memory)
    return max(((*stage, extra) for stage, extra in zip(plan.memory, temporary)), key=sum)


def _legend(canvas: Canvas, x: float, colors: dict[str, str]) -> None:
    for name, color in colors.items():
        canvas.box(x, 85, 10, 10, color, "none")
        canvas.text(x + 13, 90, name, 7.5, MUTED, ha="left")
        x += 20 + Font(7.5).width(name)


def _bar(canvas: Canvas, x: float, y: float, widths: Any, colors: Any) -> float:
    for width, color in zip(widths, colors):
        canvas.box(x, y - 9, width, 18, color, "none")
        x += width
    return x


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
    machines = HARDWARE | ({} if isinstance(hardware, str) else {"yours": hardware})
    find_hardware(hardware)

    @functools.lru_cache(64)
    def every_plan(hardware: str, devices: int, **settings: Any) -> Ranking:
        roomy = dataclasses.replace(machines[hardware], memory=math.inf)
        return planner(config, devices, roomy, **options | settings)

    def draw(hardware: str, by: str, **settings: Any) -> Picture:
        return draw_deployments(every_plan(hardware, **settings), machines[hardware].memory, by)

    def menu(name: str, choices: Any, value: Any, width: int) -> w.Dropdown:
        if value not in choices:
            raise ValueError(f"{name} is one of {list(choices)}, not {value!r}")
        return w.Dropdown(
            options=list(choices), value=value, description=name, layout={"width": f"{width}px"}
        )

    controls = {
        "hardware": menu("hardware", machines, hardware if isinstance(hardware, str) else "yours", 220),
        "by": menu("rank by", _ORDERS, "throughput", 190),
        "devices": Number("devices", devices, powers_of_two(8, 4096)),
        "batch": Number("batch", batch, powers_of_two(1, 4096)),
        "length": Number("length", length, powers_of_two(128, 16384)),
    }
    if task == "training":
        controls["microbatch"] = Number("microbatch", options.get("microbatch", 1), powers_of_two(1, 32))
        controls["chunks"] = Number("chunks", options.get("chunks", 1), range(1, 5))
        controls["zero"] = menu("ZeRO", range(4), options.get("zero", 0), 110)
        controls["balance"] = menu("balance", ["layers", "cost"], options.get("balance", "layers"), 160)
        for name in "recompute", "sequence_parallel":
            ticked = bool(options.get(name, False))
            words = name.replace("_", " ")
            controls[name] = w.Checkbox(ticked, description=words, indent=False, layout={"width": "auto"})
    return Explorer(draw, **controls)
