"""The integer program: pick one option for each decision, for the least cost that fits in memory."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .machinery import highs
from .machinery.highs import Equation, Variables

Table = NDArray[np.float64]  # of costs. Its last index is one of these two:
SECONDS = 0
BYTES = 1


class Picks(NamedTuple):
    options: list[int]  # for each decision, the option that it picks
    gap: float  # the fraction by which their cost may exceed the optimum


class Program:
    """The variable s[u][i] is 1 if decision u picks option i, and each s[u] adds up to 1.

    The cost of a pair of decisions is a product of two such variables, which is not linear. So a variable
    e[i, j] stands for s[u][i] * s[v][j]: the rows of e must add up to s[u], and its columns to s[v].
    """

    def __init__(self, option_costs: list[Table], pair_costs: dict[tuple[int, int], Table]) -> None:
        self._option_costs = option_costs  # each is [option, 2]
        self._pair_costs = pair_costs  # each is [option of u, option of v, 2]
        self._variable_costs: list[Table] = []
        self._variable_count = 0

        self._s = [self._new_variables(costs) for costs in option_costs]
        equations = [Equation(add=s, total=1) for s in self._s]
        for (u, v), costs in pair_costs.items():
            # Options that look alike from the other side share a row, which makes the program much smaller.
            costs, row_of = np.unique(costs, axis=0, return_inverse=True)
            costs, column_of = np.unique(costs, axis=1, return_inverse=True)
            e = self._new_variables(costs)
            for i, row in enumerate(e):
                equations.append(Equation(add=row, subtract=self._s[u][row_of.ravel() == i], total=0))
            for j, column in enumerate(e.T):
                equations.append(Equation(add=column, subtract=self._s[v][column_of.ravel() == j], total=0))
        self._equations = highs.as_matrix(equations, self._variable_count)

    def minimise(self, what: int, budget: float | None = None, time_limit: float = math.inf) -> Picks | None:
        """The picks with the least SECONDS or BYTES, within a budget of bytes. None if none were found in time."""
        costs = np.concatenate(self._variable_costs)
        found = highs.minimise(
            costs[:, what],
            self._equations,
            floor=sum(table[:, what].min() for table in self._option_costs),
            allowed=np.isfinite(costs[:, SECONDS]),
            integers=sum(len(s) for s in self._s),  # they come first. Once they are 0 or 1, so is every e
            memory=costs[:, BYTES],
            budget=budget,
            gap=highs.GAP if what == SECONDS else 0,
            time_limit=time_limit,
        )
        if found is None:
            return None
        return Picks([int(found.values[s].argmax()) for s in self._s], found.gap)

    def total(self, picks: Picks) -> Table:
        """The seconds and the bytes that these picks cost."""
        options = picks.options
        alone = sum(costs[option] for costs, option in zip(self._option_costs, options))
        in_pairs = sum(costs[options[u], options[v]] for (u, v), costs in self._pair_costs.items())
        return np.asarray(alone + in_pairs)

    def _new_variables(self, costs: Table) -> Variables:
        """One variable for each entry of a table. Returns their numbers, in the shape of the table."""
        shape = costs.shape[:-1]
        numbers = self._variable_count + np.arange(math.prod(shape))
        self._variable_count += len(numbers)
        self._variable_costs.append(costs.reshape(-1, 2))
        return numbers.reshape(shape)
