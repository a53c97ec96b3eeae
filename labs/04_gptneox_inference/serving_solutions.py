"""One answer to each exercise on serving, and at the end the mistakes that the checker must catch."""

import math
from itertools import pairwise


def shortest_first(unread, budget):
    counts = {}
    for i in sorted(range(len(unread)), key=lambda i: unread[i]):  # a tie keeps its order
        counts[i] = min(unread[i], budget)
        budget -= counts[i]
    return [counts[i] for i in range(len(unread))]


def promises_kept(lives, first, between):
    kept = 0
    for arrives, times in lives:
        is_prompt = times[0] - arrives <= first
        is_steady = all(later - earlier <= between for earlier, later in pairwise(times))
        if is_prompt and is_steady:
            kept += 1
    return kept


def blocks_needed(rows, size):
    # A key depends on every token before it, so a full block is known by the whole row up to its end.
    full = {tuple(row[:end]) for row in rows for end in range(size, len(row) + 1, size)}
    unfinished = [row for row in rows if len(row) % size > 0]
    return len(full) + len(unfinished)


def _oldest_first(unread, budget):
    return [min(tokens, max(0, budget - sum(unread[:i]))) for i, tokens in enumerate(unread)]


def _whole_prompts_only(unread, budget):
    return [count if count == tokens else 0 for count, tokens in zip(shortest_first(unread, budget), unread)]


def _by_the_mean_gap(lives, first, between):
    return sum(t[0] - arrives <= first and t[-1] - t[0] <= between * (len(t) - 1) for arrives, t in lives)


def _by_a_block_s_own_tokens(rows, size):
    full = {tuple(row[end - size : end]) for row in rows for end in range(size, len(row) + 1, size)}
    return len(full) + sum(len(row) % size > 0 for row in rows)


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "shortest_first": [
        (_oldest_first, "should be served before"),
        (lambda unread, budget: [budget - sum(unread) for _ in unread], "below 0"),
        (_whole_prompts_only, "of the budget unused"),
        (lambda unread, budget: [min(tokens, budget) for tokens in unread], "over the budget"),
        (lambda unread, budget: shortest_first(sorted(unread), budget), "in the order of"),
        (lambda unread, budget: shortest_first(unread[::-1], budget)[::-1], "should be served before"),
    ],
    "promises_kept": [
        (_by_the_mean_gap, "between two tokens"),
        (lambda lives, first, between: promises_kept(lives, math.inf, between), "for its first token"),
        (lambda lives, *limits: promises_kept([(0, times) for _, times in lives], *limits), "arrival"),
        (lambda lives, first, between: promises_kept(lives, first - 1, between), "just on time"),
    ],
    "blocks_needed": [
        (lambda rows, size: sum(math.ceil(len(row) / size) for row in rows), "nothing is shared"),
        (_by_a_block_s_own_tokens, "every token before it"),
        (lambda rows, size: blocks_needed(set(map(tuple, rows)), size), "not full"),
    ],
}
