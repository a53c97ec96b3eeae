"""A schedule is, for each rank, a list of what to do. It is checked and simulated with no ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .actions import Action, input_of
from .machinery.rows import check_counts, explain_deadlock, pass_times, read_rows, write_rows
from .simulation import Simulation, Span


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """`Schedule(["F0 F1 B0 B1", "F0 B0 F1 B1"])`: one row for each rank. One that would deadlock is refused.

    `F1` is microbatch 1 going forward through the stage with the rank's number, and `F1@3` through stage 3.
    """

    rows: tuple[tuple[Action, ...], ...]

    def __init__(self, rows: Iterable[str | Iterable[tuple[str, int, int]]]) -> None:
        vars(self).update(rows=read_rows(rows))  # the class is frozen
        self.simulate()  # which finds any deadlock

    @staticmethod
    def gpipe(ranks: int, microbatches: int) -> "Schedule":
        """All forward passes, then all backward passes."""
        check_counts(ranks, microbatches)
        rows = []
        for stage in range(ranks):
            forwards = [Action("F", i, stage) for i in range(microbatches)]
            backwards = [Action("B", i, stage) for i in range(microbatches)]
            rows.append(forwards + backwards)
        return Schedule(rows)

    @staticmethod
    def one_f_one_b(ranks: int, microbatches: int) -> "Schedule":
        """Just enough forward passes to fill the pipeline, then one forward and one backward, by turns."""
        check_counts(ranks, microbatches)
        rows = []
        for stage in range(ranks):
            warmup = min(ranks - stage - 1, microbatches)  # a microbatch for each later stage to work on
            steady = microbatches - warmup
            row = []
            for i in range(warmup):  # warm-up: fill the pipeline
                row.append(Action("F", i, stage))
            for i in range(steady):  # steady state: a new microbatch comes in, and the oldest goes out
                row.append(Action("F", warmup + i, stage))
                row.append(Action("B", i, stage))
            for i in range(steady, microbatches):  # cool-down: drain the pipeline
                row.append(Action("B", i, stage))
            rows.append(row)
        return Schedule(rows)

    @staticmethod
    def interleaved(ranks: int, microbatches: int, *, chunks: int = 2) -> "Schedule":
        """1F1B where each rank holds `chunks` smaller stages, so that a microbatch goes round that many times."""
        if chunks == 1:
            return Schedule.one_f_one_b(ranks, microbatches)
        check_counts(ranks, microbatches, chunks)
        return Schedule(_interleaved_row(rank, ranks, microbatches, chunks) for rank in range(ranks))

    @property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for row in self.rows for action in row)

    @property
    def placement(self) -> tuple[int, ...]:
        """For each stage, the rank that holds it."""
        rank_of = {action.stage: rank for rank, row in enumerate(self.rows) for action in row}
        return tuple(rank_of[stage] for stage in sorted(rank_of))

    def simulate(
        self,
        *,
        forward: float | Sequence[float] = 1.0,
        backward: float | Sequence[float] = 2.0,
        latency: float = 0.0,
    ) -> Simulation:
        """Start each action as soon as its rank is free and its input has arrived.

        forward, backward: the time of one pass, or one for each stage. With W actions, B and W take half each.
        latency: the time of a message between ranks.
        """
        placement = self.placement
        duration = pass_times(self.rows, len(placement), forward, backward)
        actions = sum(len(row) for row in self.rows)
        ended: dict[Action, float] = {}
        spans: list[list[Span]] = [[] for _ in self.rows]

        def advance(rank: int) -> None:
            """Do this rank's next actions, up to one whose input has not been computed yet."""
            row = self.rows[rank]
            done = spans[rank]
            while len(done) < len(row):
                action = row[len(done)]
                start = done[-1].end if done else 0.0
                needed = input_of(action, len(placement))
                if needed is not None:
                    if needed not in ended:
                        return
                    travel = 0 if placement[needed.stage] == rank else latency
                    start = max(start, ended[needed] + travel)
                ended[action] = start + duration[action.kind][action.stage]
                done.append(Span(action, start, ended[action]))

        while len(ended) < actions:
            before = len(ended)
            for rank in range(len(self.rows)):
                advance(rank)
            if len(ended) == before:  # no rank could move
                raise ValueError(explain_deadlock(self.rows, placement, [len(done) for done in spans]))
        return Simulation(spans)

    def __repr__(self) -> str:
        return f"Schedule({write_rows(self.rows, len(self.placement))})"


def _interleaved_row(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """Microbatches go in groups of `ranks`. A group passes through one chunk after another, then the next starts."""
    stages = range(rank, chunks * ranks, ranks)  # this rank's, one for each chunk
    warmup = 2 * (ranks - rank - 1) + (chunks - 1) * ranks
    time_of: dict[Action, float] = {}
    for microbatch in range(microbatches):
        group, place = divmod(microbatch, ranks)
        for chunk in range(chunks):
            step = (group * chunks + chunk) * ranks + place
            forward = Action("F", microbatch, stages[chunk])
            backward = Action("B", microbatch, stages[chunks - 1 - chunk])
            time_of[forward] = step
            time_of[backward] = (
                step + warmup + 0.5
            )  # just after the forward pass that is `warmup` steps later
    return sorted(time_of, key=lambda action: time_of[action])
