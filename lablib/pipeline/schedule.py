"""A schedule is, for each rank, a list of what to do. It is checked and simulated with no ranks."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_RANKS = 1024
MAX_ACTIONS = 300_000


class Action(NamedTuple):
    """Kind "F" is a forward pass and "B" a backward pass, which may leave the weights' gradients to a "W"."""

    kind: str
    microbatch: int
    stage: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch}@{self.stage}"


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
        return max(row[-1].end for row in self.spans) - min(row[0].start for row in self.spans)

    @property
    def bubble(self) -> float:
        """The share of all ranks' time that is spent waiting."""
        busy = sum(span.end - span.start for row in self.spans for span in row)
        return max(0.0, 1 - busy / (len(self.spans) * self.duration))

    @property
    def peak(self) -> tuple[int, ...]:
        """For each rank, the most forward passes whose activations it holds at once."""
        frees = "W" if any(span.action.kind == "W" for row in self.spans for span in row) else "B"
        changes = (
            [(span.action.kind == "F") - (span.action.kind == frees) for span in row] for row in self.spans
        )
        return tuple(max(itertools.accumulate(row)) for row in changes)

    def __repr__(self) -> str:
        return f"<duration {self.duration:.4g}, bubble {self.bubble:.1%}, peak {self.peak}>"


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """`Schedule(["F0 F1 B0 B1", "F0 B0 F1 B1"])`: one row for each rank. One that would deadlock is refused.

    `F1` is microbatch 1 going forward through the stage with the rank's number, and `F1@3` through stage 3.
    """

    rows: tuple[tuple[Action, ...], ...]

    def __init__(self, rows: Iterable[str | Iterable[tuple[str, int, int]]]) -> None:
        if isinstance(rows, str):
            rows = (line[0] for line in re.finditer(r"\S[^\n\r]*", rows))
        read = (_parse(row, rank) if isinstance(row, str) else row for rank, row in enumerate(rows))
        kept: list[tuple[Action, ...]] = []
        actions = 0
        for row in read:
            kept.append(tuple(Action(*action) for action in itertools.islice(row, MAX_ACTIONS + 1 - actions)))
            actions += len(kept[-1])
            _check_size(len(kept), actions)
        vars(self)["rows"] = tuple(kept)
        self._check_complete()
        self.simulate()

    @staticmethod
    def gpipe(ranks: int, microbatches: int) -> "Schedule":
        """All forward passes, then all backward passes."""
        return _alternate(ranks, microbatches, 1, [microbatches] * _ranks(ranks))

    @staticmethod
    def one_f_one_b(ranks: int, microbatches: int) -> "Schedule":
        """Just enough forward passes to fill the pipeline, then one forward and one backward in turn."""
        return _alternate(ranks, microbatches, 1, [ranks - rank - 1 for rank in range(_ranks(ranks))])

    @staticmethod
    def interleaved(ranks: int, microbatches: int, *, chunks: int = 2) -> "Schedule":
        """1F1B where each rank holds `chunks` smaller stages, so that a microbatch goes round that many times."""
        if chunks == 1:
            return Schedule.one_f_one_b(ranks, microbatches)
        warmups = [2 * (ranks - rank - 1) + (chunks - 1) * ranks for rank in range(_ranks(ranks))]
        return _alternate(ranks, microbatches, chunks, warmups)

    @property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for row in self.rows for action in row)

    @property
    def placement(self) -> tuple[int, ...]:
        """For each stage, the rank that holds it."""
        homes = {action.stage: rank for rank, row in enumerate(self.rows) for action in row}
        return tuple(homes[stage] for stage in sorted(homes))

    def _check_complete(self) -> None:
        if not self.rows or not all(self.rows):
            raise ValueError("a schedule needs a row of actions for each rank, such as ['F0 B0', 'F0 B0']")
        counts = Counter(action for row in self.rows for action in row)
        homes = {(action.stage, rank) for rank, row in enumerate(self.rows) for action in row}
        if shared := [stage for stage, n in Counter(stage for stage, _ in homes).items() if n > 1]:
            raise ValueError(
                f"stage {min(shared)} is on more than one rank; each stage's weights live on one"
            )
        if odd := [a for a in counts if a.kind not in ("F", "B", "W") or min(a.microbatch, a.stage) < 0]:
            raise ValueError(f"{odd[0]} is no action: the kinds are F, B and W, and numbers start at 0")
        kinds = "FBW" if any(action.kind == "W" for action in counts) else "FB"
        stages = min(max(homes)[0], len(homes)) + 1  # if there is a gap, it comes no later than this
        for microbatch in range(self.microbatches):
            for stage, kind in itertools.product(range(stages), kinds):
                if (n := counts[action := Action(kind, microbatch, stage)]) != 1:
                    raise ValueError(
                        f"{action} appears {n} times; each microbatch needs one {kind} at each stage"
                    )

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
        took = {"F": _per_stage(forward, len(placement)), "B": _per_stage(backward, len(placement))}
        if any(action.kind == "W" for action in self.rows[0]):
            took["B"] = took["W"] = [time / 2 for time in took["B"]]
        done: dict[Action | None, float] = {None: 0.0}
        spans: list[list[Span]] = [[] for _ in self.rows]
        while any(len(own) < len(row) for own, row in zip(spans, self.rows)):
            before = len(done)
            for rank, (own, row) in enumerate(zip(spans, self.rows)):
                while len(own) < len(row) and (needed := input_of(row[len(own)], len(placement))) in done:
                    action = row[len(own)]
                    arrival = done[needed] + (latency if needed and placement[needed.stage] != rank else 0)
                    start = max(arrival, own[-1].end if own else 0)
                    done[action] = start + took[action.kind][action.stage]
                    own.append(Span(action, start, done[action]))
            if len(done) == before:
                raise ValueError(self._why_stuck([len(own) for own in spans]))
        return Simulation(spans)

    def _why_stuck(self, reached: list[int]) -> str:
        lines, placement = ["this schedule would deadlock:"], self.placement
        for rank, (row, position) in enumerate(zip(self.rows, reached)):
            if position < len(row) and (needed := input_of(row[position], len(placement))):
                peer = placement[needed.stage]
                blocker = self.rows[peer][reached[peer]]
                why = "and is stuck there too" if blocker == needed else f"only after {blocker}"
                lines.append(
                    f"  rank {rank} is at {row[position]}, which needs {needed}; rank {peer} does that {why}"
                )
        return "\n".join([*lines, "Move each needed action ahead of the one that blocks it."])

    def __repr__(self) -> str:
        one_stage_each = len(self.placement) == len(self.rows)

        def word(action: Action, rank: int) -> str:
            return str(action).removesuffix(f"@{rank}" if one_stage_each else "")

        rows = (" ".join(word(action, rank) for action in row) for rank, row in enumerate(self.rows))
        return "Schedule([\n" + "".join(f"    {row!r},\n" for row in rows) + "])"


def input_of(action: Action, stages: int) -> Action | None:
    """The action whose result this one needs."""
    kind, microbatch, stage = action
    if kind == "F":
        return Action("F", microbatch, stage - 1) if stage else None
    if kind == "B":
        return Action("B", microbatch, stage + 1) if stage + 1 < stages else Action("F", microbatch, stage)
    return Action("B", microbatch, stage)


def _alternate(ranks: int, microbatches: int, chunks: int, warmups: list[int]) -> Schedule:
    """Each rank does its warm-up of forward passes, then forward and backward in turn, then what is left."""
    _check_size(ranks, 2 * ranks * _count(chunks) * _count(microbatches))
    # Microbatches go through the chunks in groups of `ranks`. A short last group leaves some turns empty.
    turns = sorted(
        ((m // ranks * chunks + chunk) * ranks + m % ranks, m, chunk)
        for m in range(microbatches)
        for chunk in range(chunks)
    )
    rows = []
    for rank, warmup in enumerate(warmups):
        forwards = [(turn, "F", m, chunk) for turn, m, chunk in turns]
        # Each backward pass comes just after the forward pass that is `warmup` turns ahead of it.
        backwards = [(turn + warmup + 0.5, "B", m, chunks - 1 - chunk) for turn, m, chunk in turns]
        in_order = sorted([*forwards, *backwards])
        rows.append([(kind, m, chunk * ranks + rank) for _, kind, m, chunk in in_order])
    return Schedule(rows)


def _parse(row: str, rank: int) -> Iterable[Action]:
    for word in (found[0] for found in re.finditer(r"[^\s,]+", row)):
        if not (match := re.fullmatch(r"([FBW])(\d{1,6})(?:@(\d{1,4}))?", word.upper())):
            raise ValueError(
                f"cannot read {word[:40]!r} in row {rank}: write F0, B0 or W0, with @stage if it is not {rank}"
            )
        yield Action(match[1], int(match[2]), int(match[3] or rank))


def _check_size(ranks: int, actions: int) -> None:
    if ranks > MAX_RANKS or actions > MAX_ACTIONS:
        raise ValueError(
            f"a schedule holds up to {MAX_RANKS:,} ranks and {MAX_ACTIONS:,} actions, where a microbatch makes "
            "two at each stage: use fewer ranks, chunks or microbatches"
        )


def _ranks(n: int) -> int:
    _check_size(_count(n), 0)
    return n


def _count(n: int) -> int:
    if type(n) is not int or n < 1:
        raise ValueError(f"ranks, microbatches and chunks are whole numbers from 1 up, not {n!r}")
    return n


def _per_stage(times: float | Sequence[float], stages: int) -> list[float]:
    listed = list(times) if isinstance(times, Sequence) else [times] * stages
    if len(listed) != stages or min(listed) <= 0:
        raise ValueError(f"give one positive time, or one for each of the {stages} stages; got {times}")
    return listed
