"""Run the checks, and tell rounding from a bug.

Real models magnify rounding a thousandfold, and it can flip a ReLU. Only a second try in float64 shows that.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....transport.torch_internals import tree_map_only
from .closeness import TOLERANCES
from .findings import Findings
from .passes import Passes, Trial
from .restoring import in_float64, left_as_found, widened

Check = Callable[[Passes], Findings]
_SLACK = 30  # times the usual tolerance, for a model that cannot run in float64


def first_failure(checks: Sequence[Check], trial: Trial) -> Findings:
    """What the first check to fail has found, or else a pass. Both models are left as they were."""
    with left_as_found(trial.split, trial.whole):
        passes = Passes(trial)
        found = _run(checks, passes)
        already_in_float64 = passes.comparison.tolerance == TOLERANCES[torch.float64]
        if found.passed or already_in_float64:
            return found
        beyond_rounding = passes.comparison.beyond_rounding()
        del passes  # it holds every activation of both models

    try:
        with left_as_found(trial.split, trial.whole), in_float64(trial.split, trial.whole):
            args, kwargs = tree_map_only(Tensor, widened, (trial.args, trial.kwargs))
            found_in_float64 = _run(checks, Passes(trial._replace(args=args, kwargs=kwargs)))
    except RuntimeError:  # the model cannot run in float64
        with left_as_found(trial.split, trial.whole):
            return _run(checks, Passes(trial, slack=_SLACK))
    if found_in_float64.passed and beyond_rounding:  # an overflow is a real fault of the coarser dtype
        return found
    return found_in_float64


def _run(checks: Sequence[Check], passes: Passes) -> Findings:
    for check in checks:
        found = check(passes)
        if not found.passed:
            return found
    return Findings()
