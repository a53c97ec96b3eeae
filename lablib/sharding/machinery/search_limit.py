"""The number of specs is exponential in the mesh's axes. Stop a search for a reshard that would not end soon."""

from ..layout import Layout

_MAX_SEARCH = 9_000_000  # shared among the steps that a search tries, which are slower with more axes


class SearchLimit:
    def __init__(self, source: Layout) -> None:
        self._dims = len(source.shape)
        self._axes = source.mesh.ndim
        self._steps_left = _MAX_SEARCH // (self._axes**2 + self._dims)

    def count(self, steps: int) -> None:
        """Note that the search is about to try this many more steps."""
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError(
                f"there are too many ways to reshard {self._dims} dimensions over {self._axes} "
                "mesh axes. Merge some axes, or give the steps yourself: ReshardPlan(layout, steps)."
            )
