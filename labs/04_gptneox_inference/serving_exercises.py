"""What the exercises on serving check. The answers are in serving_solutions.py."""

import itertools
import math
from functools import partial
from pathlib import Path

from lablib.exercises import Puzzle

puzzle = partial(Puzzle, solutions=Path(__file__).with_name("serving_solutions.py"))


def _judge_counts(counts, unread, budget):
    if len(counts) != len(unread):
        return f"there are {len(unread)} requests, and each needs a count, even if that is 0."
    for i, (count, tokens) in enumerate(zip(counts, unread)):
        if count < 0:
            return f"request {i} has a count below 0. Take from the budget only what you feed."
        if count > tokens:
            return (
                f"request {i} can take from 0 to {tokens} tokens. Give the counts in the order of `unread`."
            )
    if sum(counts) > budget:
        return f"that is {sum(counts)} tokens in one step, which is over the budget."
    if sum(counts) < min(budget, sum(unread)):
        return f"that leaves {budget - sum(counts)} of the budget unused. A prompt may be fed in part."
    for i, j in itertools.permutations(range(len(unread)), 2):
        if (unread[i], i) < (unread[j], j) and counts[i] < unread[i] and counts[j] > 0:
            why = "it is shorter" if unread[i] < unread[j] else "in a tie the older goes first"
            return f"request {i} should be served before request {j}: {why}."
    return None


shortest_first = puzzle(
    "shortest_first",
    cases=lambda random: (
        [random.choice([1, 1, 8, random.randint(2, 60)]) for _ in range(random.randint(1, 5))],
        random.randint(1, 64),
    ),
    judge=_judge_counts,
    returns=list[int],
    edge_cases=[([300, 1, 20], 32), ([8, 8], 10), ([1, 1, 1], 2), ([3, 2], 64), ([], 8)],
    hints=[
        "Sort the requests' indices, not their lengths, so that you know whose count is whose.",
        "Each in turn takes all that it has, or all that is left of the budget. Python's sort keeps ties in order.",
    ],
)


def _broken_promise(arrives, times, first, between):
    if times[0] > arrives + first:
        return f"waited {times[0] - arrives} ms for its first token"
    for earlier, later in itertools.pairwise(times):
        if later > earlier + between:
            return f"waited {later - earlier} ms between two tokens"
    return None


def _judge_promises(count, lives, first, between):
    broken = [_broken_promise(*life, first, between) for life in lives]
    kept = broken.count(None)
    if count == kept:
        return None
    if count < kept or kept == len(lives):
        return (
            f"{kept} got what was promised. The first wait runs from the request's arrival, "
            "and only `first` limits it. A token that is just on time is not late."
        )
    late = "; ".join(f"request {i} {how}" for i, how in enumerate(broken) if how)
    return f"only {kept} got what was promised: {late}."


def _life(random):
    arrives = random.randrange(0, 1000, 10)
    waits = [random.randrange(10, 300, 10)] + random.choices([10, 10, 20, 40, 90], k=random.randint(0, 4))
    return arrives, [arrives + wait for wait in itertools.accumulate(waits)]


promises_kept = puzzle(
    "promises_kept",
    cases=lambda random: (
        [_life(random) for _ in range(random.randint(1, 4))],
        random.choice([100, 200]),
        random.choice([20, 40]),
    ),
    judge=_judge_promises,
    returns=int,
    edge_cases=[
        ([(500, [600, 640])], 100, 40),
        ([(500, [601, 610])], 100, 40),
        ([(0, [50, 60, 70, 111, 120])], 100, 40),
        ([(0, [90])], 100, 40),
        ([], 100, 40),
    ],
    hints=[
        "The time to the first token counts from the request's arrival. An answer of one token has no gaps.",
        "One long stall breaks the promise, however short the other gaps are. itertools.pairwise gives neighbours.",
    ],
)


def _judge_blocks(count, rows, size):
    tree = {}  # a full block's tokens -> the tree of the blocks that follow it
    full = 0
    for row in rows:
        branch = tree
        for i in range(len(row) // size):
            block = tuple(row[i * size : (i + 1) * size])
            full += block not in branch
            branch = branch.setdefault(block, {})
    unfinished = sum(len(row) % size > 0 for row in rows)
    if count == full + unfinished:
        return None
    if count == sum(math.ceil(len(row) / size) for row in rows):
        return (
            "that is what it takes if nothing is shared. Rows that begin alike can share their full blocks."
        )
    if count > full + unfinished:
        why = "Any two rows that agree up to the end of a full block share it, whatever the others hold."
    elif unfinished:
        why = "A block that is not full counts too, and is never shared."
    else:
        why = (
            "A key depends on every token before it, so rows share a block only if they agree up to its end."
        )
    return f"it takes {full + unfinished}: {full} full, and {unfinished} not full. {why}"


def _rows(random):
    opening = random.choices([1, 2], k=8)
    return [
        opening[: random.randint(0, 8)] + random.choices([1, 2], k=random.randint(1, 4))
        for _ in range(random.randint(1, 4))
    ]


blocks_needed = puzzle(
    "blocks_needed",
    cases=lambda random: (_rows(random), random.randint(1, 4)),
    judge=_judge_blocks,
    returns=int,
    edge_cases=[
        ([[1, 2, 3, 4], [1, 2, 5]], 2),
        ([[1, 2, 7, 8], [3, 4, 7, 8]], 2),
        ([[1, 2, 3], [1, 2, 3]], 2),
        ([[1, 2, 3]], 16),
        ([], 4),
    ],
    hints=[
        "Count the full blocks and the others apart. A row has at most one that is not full.",
        "Name a full block by the tuple of all its row's tokens up to the block's end, and put the names in a set.",
    ],
)
