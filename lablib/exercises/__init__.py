"""The exercise checker. The exercises themselves, and their solutions, live in the labs."""

from ..runtime.cluster import cluster_of
from .checker import Budget, Exercise
from .task import Puzzle, Verdict

__all__ = ["Budget", "Exercise", "Puzzle", "Verdict", "cluster_of"]
