"""A schedule's actions in time, simulated or measured: how long it takes, how much idles, and how much is held."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .actions import Action


class Span(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class Simulation:
    """Each rank's actions in time. `Simulation(cluster["spans"])` reads a real run in the same way."""

    spans: Sequence[Sequence[Span]]

    @property
    def duration(self) -> float:
        start = min(row[0].start for row in self.spans)
        end = max(row[-1].end for row in self.spans)
        return end - start

    @property
    def bubble(self) -> float:
        """The share of all ranks' time that is spent waiting."""
        busy = sum(span.end - span.start for row in self.spans for span in row)
        available = len(self.spans) * self.duration
        return max(0.0, 1 - busy / available)

    @property
    def peak(self) -> tuple[int, ...]:
        """For each rank, the most forward passes whose activations it holds at once."""
        kinds = {span.action.kind for row in self.spans for span in row}
        last_use = "W" if "W" in kinds else "B"
        return tuple(_most_held(row, last_use) for row in self.spans)

    def __repr__(self) -> str:
        return f"<duration {self.duration:.4g}, bubble {self.bubble:.1%}, peak {self.peak}>"


def _most_held(row: Sequence[Span], last_use: str) -> int:
    held = 0
    most = 0
    for span in row:
        if span.action.kind == "F":
            held += 1
        elif span.action.kind == last_use:
            held -= 1
        most = max(most, held)
    return most
