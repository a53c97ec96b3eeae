"""Find the alpha and beta that best explain the measured times of a collective."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...comm import Mesh
from ..cost import ring_cost
from .link_timing import Sample


class Fit(NamedTuple):
    op: str
    axis: int
    alpha: float
    beta: float


def fit_links(samples: Sequence[Sample], mesh: Mesh) -> tuple[Fit, ...]:
    """One fit for each collective on each mesh axis."""
    groups: dict[tuple[str, int], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.op, sample.axis), []).append(sample)
    fits = []
    for (op, axis), group in groups.items():
        alpha, beta = _least_squares(group, mesh.shape[axis])
        fits.append(Fit(op, axis, alpha, beta))
    return tuple(fits)


def _least_squares(samples: Sequence[Sample], ranks: int) -> tuple[float, float]:
    """Make (messages * alpha + bytes * beta) / seconds close to 1, with neither of the two negative.

    That is the relative error. With the absolute error, the largest message would decide everything.
    """
    from scipy.optimize import nnls

    counts = np.array([ring_cost(sample.op, sample.nbytes, ranks) for sample in samples])
    seconds = np.array([sample.seconds for sample in samples])
    terms = counts / seconds[:, None]
    scale = terms.max(axis=0)  # the two columns differ by many orders of magnitude
    scaled_solution, _ = nnls(terms / scale, np.ones(len(samples)))
    alpha, beta = scaled_solution / scale
    return float(alpha), float(beta)
