"""Run the checks against the clock, and print what they find."""

import time

import torch

from . import surroundings
from .examiner import CHECKS, Examiner
from .privacy import anonymous

TIMEOUT = 120.0
_LONGEST_SHARE = 0.5  # of the whole time, for one check: if it hangs, the others still get their turn
_RESERVED_SHARE = 0.08  # for each check that is still to come
_MOST_LINES = 24  # of one error


def report(timeout: float) -> int:
    """Returns the exit status: 0 if every check passed."""
    started = time.monotonic()
    for name, describe in [
        ("versions", surroundings.versions),
        ("torch", surroundings.torch_build),
        ("system", surroundings.system),
        ("driver", surroundings.driver),
        ("settings", surroundings.settings),
    ]:
        try:
            _print(" ", name, [describe()])
        except Exception as error:  # a report is wanted most where something is broken
            _print(" ", name, _shortened(f"unknown: {error!r}"))
    if not torch.cuda.device_count():
        print(f"No GPU, so nothing was checked: {surroundings.why_no_gpu()}.")
        return 1

    failed = []
    on_stand_in = False
    examiner = None
    try:
        for i, name in enumerate(CHECKS):
            left = started + timeout - time.monotonic()
            reserved = (len(CHECKS) - 1 - i) * _RESERVED_SHARE * timeout
            examiner = examiner or Examiner()
            lines, problem = examiner.run(name, max(0, min(_LONGEST_SHARE * timeout, left - reserved)))
            if problem is None:
                _print("ok", name, lines)
                on_stand_in |= name == "devices" and any("stand-in" in line for line in lines)
                continue
            _print("FAILED", name, [*lines, *_shortened(problem)])
            if name == "devices":
                print("No GPU could be started, so nothing else was checked.")
                return 1
            failed.append(name)
            examiner.close()  # the next check must not inherit its ranks
            examiner = None
    finally:
        if examiner:
            examiner.close()

    verdict = f"All {len(CHECKS)} checks passed"
    if failed:
        verdict = f"{len(failed)} of {len(CHECKS)} checks failed ({', '.join(failed)})"
    caveat = " They ran on a stand-in, and prove nothing about a GPU." if on_stand_in else ""
    print(f"{verdict}, in {time.monotonic() - started:.0f} s.{caveat}")
    return int(bool(failed))


def _shortened(problem: str) -> list[str]:
    """Folders go first, since a name that was cut in two would not be recognised."""
    lines = [line[:300] for line in anonymous(problem).splitlines() if line.strip()]
    if len(lines) > _MOST_LINES:
        return [*lines[:4], "...", *lines[5 - _MOST_LINES :]]
    return lines


def _print(mark: str, name: str, lines: list[str]) -> None:
    heading = f"{mark:<7}{name:<13}"
    for line in lines:
        print(heading + line, flush=True)
        heading = " " * len(heading)
