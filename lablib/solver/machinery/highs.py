"""Hand a program over variables of 0 or 1 to HiGHS, SciPy's solver, in the form that it solves quickly."""

import math
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy.sparse import csc_array

Variables = NDArray[np.intp]  # by number
Floats = NDArray[np.float64]

GAP = 1e-4  # a plan that is proven this close to the best counts as the best
_SCALE = 1e4  # HiGHS's tolerances are absolute and would swallow microseconds, so totals are scaled to this
_TOLERANCE = 1e-6
_NO_VARIABLES = np.zeros(0, dtype=np.intp)


class Equation(NamedTuple):
    """The sum of some variables, less the sum of some others, is `total`."""

    add: Variables
    total: float
    subtract: Variables = _NO_VARIABLES


class Equations(NamedTuple):
    """matrix @ variables == totals"""

    matrix: "csc_array"
    totals: Floats


class Found(NamedTuple):
    values: Floats  # of the variables
    gap: float  # the fraction by which their cost may exceed the optimum


def as_matrix(equations: list[Equation], variables: int) -> Equations:
    from scipy import sparse

    columns = []
    signs = []
    row_ends = [0]
    for equation in equations:
        columns += [equation.add, equation.subtract]
        signs += [np.ones(len(equation.add)), np.full(len(equation.subtract), -1.0)]
        row_ends.append(row_ends[-1] + len(equation.add) + len(equation.subtract))
    entries = (np.concatenate(signs), np.concatenate(columns), np.array(row_ends))
    matrix = sparse.csr_array(entries, shape=(len(equations), variables))
    totals = np.array([equation.total for equation in equations], dtype=np.float64)
    return Equations(matrix.tocsc(), totals)


def minimise(
    cost: Floats,
    equations: Equations,
    *,
    floor: float,
    allowed: NDArray[np.bool_],
    integers: int,
    memory: Floats,
    budget: float | None,
    gap: float,
    time_limit: float,
) -> Found | None:
    """The values that cost least and keep `memory` within `budget`, or None if none were found in time.

    No answer costs less than `floor`. Only the `allowed` variables may be other than 0, and the first
    `integers` of all the variables must be whole. The search stops within `gap` of the optimum.
    """
    from scipy import optimize

    deadline = time.monotonic() + time_limit
    usable = np.flatnonzero(allowed)
    matrix = equations.matrix[:, usable]
    totals = equations.totals
    typical_cost = floor or cost[usable].max() or 1
    cost = cost[usable] * _SCALE / typical_cost
    memory_scale = _SCALE / (int(budget) + 0.5) if budget else 0
    memory = memory[None, usable] * memory_scale

    # First allow fractions. That gives a bound, and for each variable the least that using it would add.
    relaxed = optimize.linprog(cost, A_ub=memory, b_ub=[_SCALE], A_eq=matrix, b_eq=totals)
    if relaxed.x is None:
        return None
    relaxed_cost = relaxed.fun
    reduced_costs = relaxed.lower.marginals

    # Then search among the promising variables only, and let more in until none of the rest could help.
    best_cost = math.inf
    best_values = None
    lower_bound = relaxed_cost
    margin = relaxed_cost * GAP / 10 + _TOLERANCE
    while True:
        kept = np.flatnonzero(reduced_costs <= margin)
        left_out = np.sort(reduced_costs[reduced_costs > margin])
        result = optimize.milp(
            cost[kept],
            integrality=usable[kept] < integers,
            bounds=optimize.Bounds(0, 1),
            constraints=[(matrix[:, kept], totals, totals), (memory[:, kept], 0, _SCALE)],
            options={"time_limit": max(deadline - time.monotonic(), 0.1), "mip_rel_gap": gap},
        )
        if result.x is not None:
            bound_with_others = relaxed_cost + left_out[0] if len(left_out) else math.inf
            lower_bound = max(lower_bound, min(result.mip_dual_bound, bound_with_others))
            if result.fun < best_cost:
                best_cost = result.fun
                best_values = np.zeros(len(allowed))
                best_values[usable[kept]] = result.x
        is_close_enough = lower_bound >= best_cost * (1 - gap) - _TOLERANCE
        if is_close_enough or len(left_out) == 0 or time.monotonic() > deadline:
            break
        half_as_many_again = min(len(kept) // 2, len(left_out) - 1)
        margin = min(left_out[half_as_many_again], best_cost - relaxed_cost) + _TOLERANCE

    if best_values is None:
        return None
    proven_gap = max(0.0, 1 - lower_bound / best_cost) if best_cost else 0.0
    return Found(best_values, proven_gap)
