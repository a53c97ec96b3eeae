"""A replay and a plan as text, and the units in which they and the pictures give bytes and seconds."""

from typing import Any

from ..hardware import HARDWARE, Hardware


def format_bytes(n: float) -> str:
    for unit, size in ("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if n >= size * 0.9995:
            return f"{n / size:.3g} {unit}" if n < 999.5 * size else f"{n / size:,.0f} {unit}"
    return f"{n:.0f} B"


def format_seconds(t: float) -> str:
    if 999.5 <= t < 1e5:
        return f"{t:,.0f} s"
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9):
        if t >= size * 0.9995:
            return f"{t / size:.3g} {unit}"
    return f"{t * 1e12:.3g} ps" if t else "0 s"


def name_of(hardware: Hardware) -> str:
    return next((name for name, preset in HARDWARE.items() if preset == hardware), "your device")


def replay_table(run: Any) -> str:
    verdict = "fits in" if run.fits else "does not fit in"
    limit = format_bytes(run.hardware.memory)
    lines = [f"Modelled on {run.devices:,} × {name_of(run.hardware)}"]
    lines.append(f"{'step':<14}{format_seconds(run.seconds):>9}  MFU {run.mfu:.1%}")
    lines += [_row(cause, format_seconds(part), part, run.seconds) for cause, part in run.times.items()]
    lines.append(
        f"{'peak':<14}{format_bytes(run.peak):>9}  on rank {run.fullest.trace.rank}; {verdict} {limit}"
    )
    lines += [_row(kind, format_bytes(part), part, run.peak) for kind, part in run.held().items()]
    return "\n".join(lines)


def plan_line(plan: Any) -> str:
    shape = " ".join(
        f"{name}={n:<3}" for name, n in zip(plan.mesh.names or ("dp", "pp", "tp"), plan.mesh.shape)
    )
    memory = f"{plan.peak / 1e9:.3g} GB a rank" + ("" if plan.fits else " (too much)")
    return (
        f"<{shape} {memory}, {plan.latency * 1e3:,.1f} ms a step, {plan.throughput:,.0f} tokens/s, modelled>"
    )


def ranking_table(plans: Any) -> str:
    """The plans, and then the meshes that were dropped. Those with one reason share a line."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for shape, reason in plans.dropped.items():
        shapes.setdefault(reason, []).append(shape)
    lines = [repr(plan) for plan in plans]
    for reason, (first, *others) in shapes.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"dropped {first}{more}: {reason}")
    return "\n".join(lines)


def _row(name: str, amount: str, part: float, whole: float) -> str:
    return f"  {name:<12}{amount:>9}  {part / whole if whole else 0:4.0%}"
