"""Fit the constants of the H100 and the A100 to the published runs, and test the fit on sizes that it has not seen.

    python tools/fit_hardware.py [--rows]

It prints the constants for planner/hardware.py, and the figures for docs/planner.md. With --rows, every run too.
"""

import dataclasses
import math
import statistics
import sys
from pathlib import Path

from scipy.optimize import least_squares
from scipy.stats import spearmanr

from lablib import HARDWARE, Hardware

sys.path.insert(0, str(Path(__file__).parents[1] / "labs" / "04_gptneox_inference"))
from published_runs import Outcome, Run, published_runs

# Each constant's first guess and its bounds.
CONSTANTS = {
    "efficiency": (0.6, 0.2, 1),
    "bandwidth_efficiency": (0.8, 0.2, 1),
    "link_efficiency": (0.7, 0.2, 1),
    "kernel_overhead": (10e-6, 0.5e-6, 100e-6),
    "launch": (20e-6, 1e-6, 100e-6),
    "fusion": (0.6, 0.01, 1),
}
# These describe the software, and no A100 run is bound by launches. So the A100 keeps the H100's.
OF_THE_SOFTWARE = ("launch", "fusion")
PULL = 0.02  # towards the first guess. It decides only what the runs leave open
ORDINARY_ERROR = 0.05  # larger ones count for less, so that one odd run cannot steer the fit


def fit(device: Hardware, names: list[str], runs: list[Run]) -> Hardware:
    """It makes the logarithms of modelled over published time small."""
    timed = [run for run in runs if run.published.fits]
    guess, lowest, highest = ([math.log(CONSTANTS[name][column]) for name in names] for column in range(3))

    def hardware_with(logs: list[float]) -> Hardware:
        return dataclasses.replace(device, **{name: math.exp(log) for name, log in zip(names, logs)})

    def errors(logs: list[float]) -> list[float]:
        hardware = hardware_with(logs)
        misses = [math.log(run.model(hardware).seconds / run.published.seconds) for run in timed]
        return misses + [PULL * (log - first) for log, first in zip(logs, guess)]

    # A host that is quick enough bounds no run, and then no slope leads to a slower one. So start from one too.
    starts = [guess]
    if "launch" in names:
        starts.append([log + (name == "launch") for name, log in zip(names, guess)])
    settings = {"loss": "soft_l1", "f_scale": ORDINARY_ERROR, "diff_step": 1e-3, "ftol": 1e-4}
    results = [least_squares(errors, start, bounds=(lowest, highest), **settings) for start in starts]
    best = min(results, key=lambda result: result.cost)
    fitted = hardware_with(best.x)
    return dataclasses.replace(fitted, **{name: float(f"{getattr(fitted, name):.3g}") for name in names})


def fit_both(runs: list[Run]) -> dict[str, Hardware]:
    h100 = fit(HARDWARE["H100"], list(CONSTANTS), [run for run in runs if run.hardware == "H100"])
    a100 = dataclasses.replace(
        HARDWARE["A100 80 GB"], **{name: getattr(h100, name) for name in OF_THE_SOFTWARE}
    )
    own = [name for name in CONSTANTS if name not in OF_THE_SOFTWARE]
    return {"H100": h100, "A100 80 GB": fit(a100, own, [run for run in runs if run.hardware != "H100"])}


def left_out(runs: list[Run]) -> list[tuple[Run, Outcome]]:
    """Each run as modelled by a fit that saw no run of its model, on either device."""
    results = []
    for model in dict.fromkeys((run.task, run.width) for run in runs):
        fitted = fit_both([run for run in runs if (run.task, run.width) != model])
        results += [(run, run.model(fitted[run.hardware])) for run in runs if (run.task, run.width) == model]
    return results


def figures(results: list[tuple[Run, Outcome]]) -> dict[str, float]:
    def errors(task: str, *devices: str) -> list[float]:
        timed = [(run, ours) for run, ours in results if run.task == task and run.published.fits]
        return [
            abs(ours.seconds / run.published.seconds - 1) for run, ours in timed if run.hardware in devices
        ]

    h100 = [(run, ours) for run, ours in results if (run.task, run.hardware) == ("training", "H100")]
    found = {"H100 training, median error": statistics.median(errors("training", "H100"))}
    for width in dict.fromkeys(run.width for run, _ in h100):
        pairs = [(run.published.seconds, ours.seconds) for run, ours in h100 if run.width == width]
        pairs = [pair for pair in pairs if pair[0]]
        found[f"H100 training at width {width}, rank correlation"] = spearmanr(*zip(*pairs)).statistic
        ordinary = [(theirs, ours) for theirs, ours in pairs if theirs < 2 * ours]
        if ordinary != pairs:
            words = f"  without the {len(pairs) - len(ordinary)} that took over twice as long as modelled"
            found[words] = spearmanr(*zip(*ordinary)).statistic
    found["H100 training, share of fits right"] = statistics.mean(
        ours.fits == run.published.fits for run, ours in h100
    )
    found["A100 training, largest error"] = max(errors("training", "A100 80 GB"))
    found["decoding, median error"] = statistics.median(errors("decoding", "H100", "A100 80 GB"))
    return found


def report(title: str, results: list[tuple[Run, Outcome]]) -> None:
    print(f"\n{title}")
    for run, ours in results if "--rows" in sys.argv else []:
        ratio = f"{ours.seconds / run.published.seconds:.2f}" if run.published.fits else "    "
        verdict = "" if ours.fits == run.published.fits else f"fits={ours.fits} is wrong"
        print(f"  {run.task} {run.hardware:<10} {run.width:>5} {run.setting:<48} {ratio} {verdict}")
    for name, value in figures(results).items():
        print(f"  {name:<60} {value:.3f}")


if __name__ == "__main__":
    everything = published_runs()
    presets = fit_both(everything)
    for device, hardware in presets.items():
        print(f"{device}:", ", ".join(f"{name}={getattr(hardware, name):g}" for name in CONSTANTS))
    report("Fitted on all runs", [(run, run.model(presets[run.hardware])) for run in everything])
    report("Each model left out of the fit", left_out(everything))
