"""A schedule's rows: read from text, checked, and written back."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ..actions import Action, input_of

MAX_RANKS = 1024
MAX_ACTIONS = 300_000
Rows = tuple[tuple[Action, ...], ...]


def read_rows(rows: Iterable[str | Iterable[tuple[str, int, int]]]) -> Rows:
    """Lazily, so that an endless row is refused as quickly as any other that is too long."""
    if isinstance(rows, str):
        rows = (line[0] for line in re.finditer(r"\S[^\n\r]*", rows))
    kept = []
    count = 0
    for rank, row in enumerate(rows):
        actions = _parse(row, rank) if isinstance(row, str) else row
        own = tuple(Action(*action) for action in itertools.islice(actions, MAX_ACTIONS + 1 - count))
        kept.append(own)
        count += len(own)
        _check_size(len(kept), count)
    _check_complete(tuple(kept))
    return tuple(kept)


def write_rows(rows: Rows, stages: int) -> str:
    lines = []
    for rank, row in enumerate(rows):
        implied = f"@{rank}" if stages == len(rows) else ""
        words = " ".join(str(action).removesuffix(implied) for action in row)
        lines.append(f"    {words!r},\n")
    return f"[\n{''.join(lines)}]"


def check_counts(ranks: int, microbatches: int, chunks: int = 1) -> None:
    for count in ranks, chunks, microbatches:
        if type(count) is not int or count < 1:
            raise ValueError(f"ranks, microbatches and chunks are whole numbers from 1 up, not {count!r}")
    _check_size(ranks, 2 * ranks * chunks * microbatches)


def pass_times(
    rows: Rows, stages: int, forward: float | Sequence[float], backward: float | Sequence[float]
) -> dict[str, list[float]]:
    """For each kind of action, its time at each stage."""
    times = {"F": _per_stage(forward, stages), "B": _per_stage(backward, stages)}
    if any(action.kind == "W" for action in rows[0]):
        halves = [time / 2 for time in times["B"]]
        times.update(B=halves, W=halves)
    return times


def explain_deadlock(rows: Rows, placement: Sequence[int], reached: Sequence[int]) -> str:
    """reached: how many actions each rank could do."""
    lines = ["this schedule would deadlock:"]
    for rank, (row, position) in enumerate(zip(rows, reached)):
        needed = input_of(row[position], len(placement)) if position < len(row) else None
        if needed is None:
            continue
        peer = placement[needed.stage]
        blocker = rows[peer][reached[peer]]
        why = "and is stuck there too" if blocker == needed else f"only after {blocker}"
        lines.append(
            f"  rank {rank} is at {row[position]}, which needs {needed}; rank {peer} does that {why}"
        )
    return "\n".join([*lines, "Move each needed action ahead of the one that blocks it."])


def _parse(row: str, rank: int) -> Iterable[Action]:
    for word in (found[0] for found in re.finditer(r"[^\s,]+", row)):
        match = re.fullmatch(r"([FBW])(\d{1,6})(?:@(\d{1,4}))?", word.upper())
        if not match:
            raise ValueError(
                f"cannot read {word[:40]!r} in row {rank}: write F0, B0 or W0, with @stage if it is not {rank}"
            )
        yield Action(match[1], int(match[2]), int(match[3] or rank))


def _check_complete(rows: Rows) -> None:
    if not rows or not all(rows):
        raise ValueError("a schedule needs a row of actions for each rank, such as ['F0 B0', 'F0 B0']")
    counts = Counter(action for row in rows for action in row)
    homes = {(action.stage, rank) for rank, row in enumerate(rows) for action in row}
    shared = [stage for stage, ranks in Counter(stage for stage, _ in homes).items() if ranks > 1]
    if shared:
        raise ValueError(f"stage {min(shared)} is on more than one rank; each stage's weights live on one")
    for action in counts:
        if action.kind not in ("F", "B", "W") or min(action.microbatch, action.stage) < 0:
            raise ValueError(f"{action} is no action: the kinds are F, B and W, and numbers start at 0")
    kinds = "FBW" if any(action.kind == "W" for action in counts) else "FB"
    stages = min(max(homes)[0], len(homes)) + 1  # if there is a gap, it comes no later than this
    for microbatch in range(1 + max(action.microbatch for action in counts)):
        for stage, kind in itertools.product(range(stages), kinds):
            action = Action(kind, microbatch, stage)
            if counts[action] != 1:
                raise ValueError(
                    f"{action} appears {counts[action]} times; each microbatch needs one {kind} at each stage"
                )


def _check_size(ranks: int, actions: int) -> None:
    if ranks > MAX_RANKS or actions > MAX_ACTIONS:
        raise ValueError(
            f"a schedule holds up to {MAX_RANKS:,} ranks and {MAX_ACTIONS:,} actions, where a microbatch makes "
            "two at each stage: use fewer ranks, chunks or microbatches"
        )


def _per_stage(times: float | Sequence[float], stages: int) -> list[float]:
    listed = list(times) if isinstance(times, Sequence) else [times] * stages
    if len(listed) != stages or min(listed) <= 0:
        raise ValueError(f"give one positive time, or one for each of the {stages} stages; got {times}")
    return listed
