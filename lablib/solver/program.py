"""The integer program: pick one option for each decision, for the least cost that fits in memory."""

import math
import time

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]  # its last index is 0 for seconds and 1 for bytes
SECONDS, BYTES = 0, 1
GAP = 1e-4  # a plan that is proven this close to the best counts as the best
_SCALE = 1e4  # HiGHS's tolerances are absolute and would swallow microseconds, so totals are scaled to this


class Program:
    """s[u, i] is 1 if decision u picks option i, and each s[u] adds up to 1.

    The cost of a pair of decisions is a product of two such variables, which is not linear. So e[u, v, i, j]
    stands for the product: its rows must add up to s[u], and its columns to s[v].
    """

    def __init__(self, options: list[Table], pairs: dict[tuple[int, int], Table]) -> None:
        from scipy import sparse

        self.options, self.pairs = options, pairs  # [option, 2], and [option of u, option of v, 2]
        starts = np.cumsum([0, *map(len, options)])
        self._s = s = [np.arange(a, b) for a, b in zip(starts, starts[1:])]
        tables, count = list(options), starts[-1]
        rows = [(own, own[:0]) for own in s]  # the variables to add, and those to subtract
        for (u, v), table in pairs.items():
            # Options that look alike from the other side share a row, which makes the program much smaller.
            table, row_of = np.unique(table, axis=0, return_inverse=True)
            table, column_of = np.unique(table, axis=1, return_inverse=True)
            e = count + np.arange(table[..., 0].size).reshape(table.shape[:2])
            rows += [(line, s[u][row_of.ravel() == i]) for i, line in enumerate(e)]
            rows += [(line, s[v][column_of.ravel() == j]) for j, line in enumerate(e.T)]
            tables.append(table.reshape(-1, 2))
            count += e.size
        signs = np.concatenate([np.repeat([1.0, -1.0], [len(plus), len(minus)]) for plus, minus in rows])
        ends = np.cumsum([0, *(len(plus) + len(minus) for plus, minus in rows)])
        columns = np.concatenate([np.concatenate(row) for row in rows])
        self._matrix = sparse.csr_array((signs, columns, ends), (len(rows), count)).tocsc()
        self._sums = (np.arange(len(rows)) < len(s)) * 1.0
        self._costs = np.concatenate(tables)

    def total(self, picks: list[int]) -> Table:
        own = sum(table[pick] for table, pick in zip(self.options, picks))
        return np.asarray(own + sum(table[picks[u], picks[v]] for (u, v), table in self.pairs.items()))

    def minimise(self, what: int, budget: float | None, time_limit: float) -> tuple[list[int], float] | None:
        """The picks, and the fraction by which they may exceed the optimum; or None if none were found."""
        from scipy import optimize

        deadline = time.monotonic() + time_limit
        usable = np.flatnonzero(np.isfinite(self._costs[:, SECONDS]))
        floor = sum(table[:, what].min() for table in self.options)
        cost = self._costs[usable, what] * _SCALE / (floor or self._costs[usable, what].max() or 1)
        memory = self._costs[None, usable, BYTES] * (_SCALE / (int(budget) + 0.5) if budget else 0)
        matrix = self._matrix[:, usable]

        # First allow fractions. That gives a bound, and for each variable the least that using it would add.
        relaxed = optimize.linprog(cost, memory, [_SCALE], matrix, self._sums)
        if relaxed.x is None:
            return None
        bound, extra = relaxed.fun, relaxed.lower.marginals

        # Then search among the promising variables only, and let more in until none of the rest could help.
        best, picks, proven, margin = math.inf, None, bound, bound * GAP / 10 + 1e-6
        gap = GAP if what == SECONDS else 0
        while True:
            kept, rest = np.flatnonzero(extra <= margin), np.sort(extra[extra > margin])
            found = optimize.milp(
                cost[kept],
                integrality=usable[kept] <= self._s[-1][-1],
                bounds=optimize.Bounds(0, 1),
                constraints=[(matrix[:, kept], self._sums, self._sums), (memory[:, kept], 0, _SCALE)],
                options={"time_limit": max(deadline - time.monotonic(), 0.1), "mip_rel_gap": gap},
            )
            if found.x is not None:
                proven = max(proven, min([found.mip_dual_bound, *(bound + rest[:1])]))
                if found.fun < best:
                    chosen = np.zeros(len(self._costs))
                    chosen[usable[kept]] = found.x
                    best, picks = found.fun, [int(chosen[own].argmax()) for own in self._s]
            if proven >= best * (1 - gap) - 1e-6 or not len(rest) or time.monotonic() > deadline:
                return None if picks is None else (picks, max(0.0, 1 - proven / best) if best else 0.0)
            margin = min(rest[min(len(kept) // 2, len(rest) - 1)], best - bound) + 1e-6
