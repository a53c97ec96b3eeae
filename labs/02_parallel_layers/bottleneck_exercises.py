"""What the exercises of notebook 2.10 check. The answers are in bottleneck_solutions.py."""

import math
from pathlib import Path

from lablib.exercises import Puzzle

SOLUTIONS = Path(__file__).with_name("bottleneck_solutions.py")


def _seconds(random, count):
    return [random.choice([0.5, 1, 2, 4, 8]) for _ in range(count)]


# The host and the device


def _end_of(kernels, launch, reads):
    """Some kernel is the last to find the device idle, and the rest follow it with no gap. A read starts afresh."""
    total = 0
    first = 0
    for last in sorted({*reads, len(kernels) - 1}):
        run = kernels[first : last + 1]
        total += max((number + 1) * launch + sum(run[number:]) for number in range(len(run)))
        first = last + 1
    return total


def _judge_step(seconds, kernels, launch, reads):
    right = _end_of(kernels, launch, reads)
    if math.isclose(seconds, right):
        return None
    if math.isclose(seconds, _end_of(kernels, launch, [])):
        return f"it takes {right:g}: after a read, the host has lost its lead."
    if math.isclose(seconds, len(kernels) * launch + sum(kernels)):
        return f"it takes {right:g}: the host launches while the device computes."
    return f"it takes {right:g}: a kernel starts when its launch is over and the kernel before it is done."


def _step(random):
    count = random.randint(1, 6)
    reads = [number for number in range(count) if random.random() < 0.25]
    return _seconds(random, count), random.choice([1, 2, 3]), reads


step_seconds = Puzzle(
    "step_seconds",
    solutions=SOLUTIONS,
    cases=_step,
    judge=_judge_step,
    returns=float,
    edge_cases=[([4, 0.5, 0.5, 0.5], 1, []), ([4, 0.5, 0.5, 0.5], 1, [0]), ([1, 1], 3, []), ([2, 2], 0, [1])],
    hints=[
        "Keep two times: when the host can launch again, and when the device has done all that it was given.",
        "A kernel starts at the later of the two. A read sets the host's time to the device's.",
    ],
)


# Arithmetic and bytes


def _is_enough(tokens, width, ratio):
    flops = 2 * tokens * width**2
    nbytes = 2 * (width**2 + 2 * tokens * width)
    return flops >= ratio * nbytes


def _judge_tokens(tokens, width, ratio):
    is_possible = _is_enough(width**2 * ratio, width, ratio)
    if tokens is None:
        return "some number of tokens is enough here." if is_possible else None
    if not is_possible:
        return "no number is enough: each token's own bytes take at least as long as its arithmetic."
    if not _is_enough(tokens, width, ratio):
        if _is_enough(tokens + 1, width, ratio):
            return "the bytes still take a little longer: round up."
        return "the bytes still take longer. Count the rows that are read and written, as well as the matrix."
    if _is_enough(tokens - 1, width, ratio):
        return "fewer tokens are enough. Each weight takes two FLOPs for a token, and each number two bytes."
    return None


enough_tokens = Puzzle(
    "enough_tokens",
    solutions=SOLUTIONS,
    cases=lambda random: (64 * random.randint(1, 128), 50 * random.randint(1, 8)),
    judge=_judge_tokens,
    returns=int | None,
    edge_cases=[(4096, 300), (512, 300), (600, 300), (7, 3), (8, 2)],
    hints=[
        "The FLOPs are 2 * tokens * width**2. The numbers moved are the matrix, the rows, and as many results.",
        "Solve tokens * width >= ratio * (width + 2 * tokens) for tokens, and mind the sign of what you divide by.",
    ],
)


# The link


def _judge_exposed(seconds, computing, sending):
    ends = [sum(computing[: number + 1]) + sum(sending[number:]) for number in range(len(sending))]
    right = max(ends) - sum(computing)
    if math.isclose(seconds, right):
        return None
    if math.isclose(seconds, max(ends)):
        return "that is the whole step. Count only what comes after the computing."
    if seconds > right:
        return f"the answer is {right:g}: the link works while the device computes the next bucket."
    return f"the answer is {right:g}: a bucket leaves when it is computed and the one before it is through."


def _buckets(random):
    count = random.randint(1, 6)
    return _seconds(random, count), _seconds(random, count)


exposed_seconds = Puzzle(
    "exposed_seconds",
    solutions=SOLUTIONS,
    cases=_buckets,
    judge=_judge_exposed,
    returns=float,
    edge_cases=[([4, 4, 4], [1, 1, 1]), ([1, 1, 1], [4, 4, 4]), ([8, 1, 1], [4, 1, 1]), ([0.5], [2])],
    hints=[
        "It is the first exercise again: the device now plays the host, and the link plays the device.",
        "A bucket leaves at the later of two times: when it is computed, and when the link is free.",
    ],
)
