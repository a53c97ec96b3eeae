"""The exercise checker. The exercises themselves, and their solutions, live in the labs."""

from ..runtime.cluster import cluster_of
from .budget import Budget
from .checker import Exercise
from .puzzle import Puzzle
from .task import Verdict

__all__ = ["Budget", "Exercise", "Puzzle", "Verdict", "cluster_of"]
