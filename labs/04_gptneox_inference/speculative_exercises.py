"""What the exercises of notebook 4.7 check. The answers are in speculative_solutions.py."""

from functools import partial
from pathlib import Path

import torch

from lablib.exercises import Puzzle

puzzle = partial(Puzzle, solutions=Path(__file__).with_name("speculative_solutions.py"))


def _matches(text):
    """For each earlier place, how many of the text's last tokens come just before it."""
    return {
        place: max(n for n in range(place + 1) if text[place - n : place] == text[len(text) - n :])
        for place in range(1, len(text))
    }


def _judge_look_up(token, text):
    matches = _matches(text)
    longest = max(matches.values(), default=0)
    if longest == 0:
        return None if token is None else "the last token has not come before, so the answer is None."
    places = [place for place, length in matches.items() if length == longest]
    if token == text[places[-1]]:
        return None
    if token in [text[place] for place in places]:
        return f"{text[-longest:]} has come more than once, and the latest place counts."
    return f"the longest ending that has come before is {text[-longest:]}. What followed it?"


look_up = puzzle(
    "look_up",
    cases=lambda random: ([random.randrange(3) for _ in range(random.randint(1, 14))],),
    judge=_judge_look_up,
    returns=int | None,
    edge_cases=[
        ([1, 2, 3],),
        ([1, 2, 3, 4, 2, 5, 1, 2],),
        ([1, 2, 1, 3, 1],),
        ([7, 7],),
        ([7],),
        ([1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 7, 1, 2, 3, 4, 5],),
    ],
    hints=[
        "Try the endings from the shortest to the longest, and for each the places in order. Keep the last match.",
        "The ending also matches itself, at the very end. Nothing follows it there, so stop one place short.",
    ],
)


def _distribution(random, size):
    weights = [random.randint(1, 9) for _ in range(size)]
    return [weight / sum(weights) for weight in weights]


def _a_rule(random):
    size = random.randint(2, 5)
    return (
        _distribution(random, size),
        [random.randint(0, 10) / 10 for _ in range(size)],
        _distribution(random, size),
    )


def _judge_output(output, q, keep, fallback):
    if len(output) != len(q):
        return f"it should have a probability for each of the {len(q)} tokens."
    if abs(sum(output) - 1) > 1e-5:
        return f"that adds up to {sum(output):.3g}, and some token always comes out."
    # ways[guess, token]: the chance of that guess, and then of that token.
    kept = torch.tensor(keep)
    ways = torch.tensor(q)[:, None] * (kept.diag() + (1 - kept)[:, None] * torch.tensor(fallback))
    for token, chance in enumerate(ways.sum(0).tolist()):
        if abs(output[token] - chance) > 1e-5:
            return (
                f"token {token} has a probability of {chance:.3g}: as a kept guess, or after any rejection."
            )
    return None


output_of = puzzle(
    "output_of",
    cases=_a_rule,
    judge=_judge_output,
    returns=list[float],
    edge_cases=[([0.5, 0.5], [1.0, 0.5], [1.0, 0.0]), ([0.25, 0.75], [1.0, 1.0], [0.5, 0.5])],
    hints=[
        "A token comes out in one of two ways: it was guessed and kept, or some guess was rejected and it was drawn.",
        "The chance of a rejection is one number for all tokens: 1 less the chance that a guess is kept.",
    ],
)


def _next_token(text):
    """The toy model, whose choice depends on the whole text."""
    return (len(text) + sum(place * token for place, token in enumerate(text, 1))) % 5


class _ToyBatch:
    """A running batch of the toy model, which counts its feeds."""

    def __init__(self, rows):
        self.rows = rows
        self.start = [list(row) for row in rows]
        self.feeds = 0

    @property
    def lengths(self):
        return [len(row) for row in self.rows]

    def feed(self, tokens, *, last_only=False):
        self.feeds += 1
        logits = {}
        for row, ids in tokens.items():
            best = []
            for token in ids:
                self.rows[row].append(int(token))
                best.append(_next_token(self.rows[row]))
            logits[row] = torch.eye(5)[best[-1:] if last_only else best]
        return logits

    def rewind(self, row, length):
        if not 0 <= length <= len(self.rows[row]):
            raise ValueError(f"row {row} has {len(self.rows[row])} tokens, and cannot be rewound to {length}")
        del self.rows[row][length:]

    def __repr__(self):
        return f"<batch with rows of {self.lengths} tokens>"


def _some_rows(random):
    texts = [[random.randrange(5) for _ in range(random.randint(1, 5))] for _ in range(random.randint(1, 3))]
    guesses = [[] for _ in texts]
    for text, guessed in zip(texts, guesses):
        for _ in range(random.randint(0, 4)):
            guessed.append(_next_token(text + guessed) if random.random() < 0.65 else random.randrange(5))
    return _ToyBatch([text[:-1] for text in texts]), [text[-1] for text in texts], guesses


def _judge_rows(added, batch, last, guesses):
    if len(added) != len(last):
        return f"it should have a list for each of the {len(last)} rows."
    if batch.feeds != 1:
        return f"it fed the batch {batch.feeds} times. Each feed reads all the weights, so make just one."
    for row, guessed in enumerate(guesses):
        text = [*batch.start[row], last[row]]
        wanted = [_next_token(text)]
        while wanted == guessed[: len(wanted)]:
            wanted.append(_next_token(text + wanted))
        if added[row] != wanted:
            return f"row {row} should add {wanted}: the guesses up to the first wrong one, and the model's own token."
        held = (text + wanted)[:-1]
        if batch.rows[row] != held:
            return f"row {row} is left holding {batch.rows[row]}, and should hold all but its newest token: {held}."
    return None


check_rows = puzzle(
    "check_rows",
    cases=_some_rows,
    judge=_judge_rows,
    returns=list[list[int]],
    hints=[
        "Feed each row its last token and then its guesses. Line i of its logits is the verdict on guess i.",
        "After the feed, a row holds all its guesses. Rewind it by as many as were not accepted.",
    ],
)
