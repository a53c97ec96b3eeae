"""What the exercises of notebook 2.9 check. The answers are in memory_solutions.py."""

from pathlib import Path

import torch

from lablib import Layout, Mesh
from lablib.exercises import Budget, Exercise, Puzzle

SOLUTIONS = Path(__file__).with_name("memory_solutions.py")
LARGEST = 65504  # in float16
REPLICAS = Mesh(dp=2)


# Loss scaling


def _judge_scales(scales, gradients, scale, patience):
    if len(scales) != len(gradients):
        return f"there should be a scale for each of the {len(gradients)} step(s)."
    why = "the first step uses the scale that you were given"
    clean = 0
    for step, (theirs, by_rank) in enumerate(zip(scales, gradients)):
        if theirs != scale:
            return f"step {step} should use {scale:g}: {why}."
        overflowed = [rank for rank, gradient in enumerate(by_rank) if gradient * scale > LARGEST]
        if overflowed:
            scale /= 2
            clean = 0
            why = f"rank {overflowed[0]} overflowed in step {step}, and one rank is enough"
        elif clean + 1 == patience:
            scale *= 2
            clean = 0
            why = f"step {step} made it {patience} clean step(s) in a row at one scale"
        else:
            clean += 1
            why = f"step {step} made it only {clean} clean step(s) since the scale was last set"
    return None


def _gradients(random):
    ranks = random.randint(1, 3)
    steps = random.randint(1, 8)
    return [[random.choice([1, 1, 10, 100]) for _ in range(ranks)] for _ in range(steps)]


loss_scales = Puzzle(
    "loss_scales",
    solutions=SOLUTIONS,
    cases=lambda random: (_gradients(random), random.choice([256, 1024, 4096]), random.randint(1, 3)),
    judge=_judge_scales,
    returns=list[float],
    edge_cases=[
        ([[1, 100], [1, 1], [1, 1], [1, 1]], 1024, 2),
        ([[1], [100], [1], [1], [1]], 1024, 2),
        ([[1]] * 5, 1, 2),
        ([[LARGEST], [1]], 1, 2),
        ([[70000], [1]], 1, 2),
    ],
    hints=[
        "Note the scale first, and then work out the next step's. Only the largest of the ranks' gradients matters.",
        "Count the clean steps. The count starts again whenever the scale changes, up or down.",
    ],
)


# Accumulation


def _over_own_targets(targets):
    by_replica = targets.view(REPLICAS.size, -1)
    return (by_replica / by_replica.sum(1, keepdim=True)).flatten()


microbatch_weights = Exercise(
    "microbatch_weights",
    solutions=SOLUTIONS,
    inputs={"targets": Layout(REPLICAS, "S0", (6,), dtype=torch.long)},
    output="S0",
    reference=lambda targets: REPLICAS.size * targets / targets.sum(),
    ids=100,
    gradients=False,
    budget=Budget(calls=1, nbytes=8),
    edge_cases={"one replica has only padding": {"targets": lambda _: torch.tensor([0, 0, 0, 5, 0, 9])}},
    near_misses={
        "your weights suit replicas that add their gradients, but they average them.": lambda targets: (
            targets / targets.sum()
        ),
        "you count only this replica's targets, and the other has a different number.": _over_own_targets,
        "that is the mean of the means, which overrates short microbatches.": lambda targets: torch.full(
            targets.shape, REPLICAS.size / len(targets)
        ),
    },
    forbid=["lablib.layers", "lablib.pipeline"],
    hints=[
        "In the batch's loss, a microbatch's mean counts by its share of all the targets, on all replicas.",
        "All-reduce targets.sum(). Averaging the gradients will divide by mesh['dp'].size, so make up for that.",
    ],
)


# Recomputation


def _judge_segment(segment, blocks, inside, between):
    def peak(length):
        return (blocks // length - 1) * between + length * inside

    lengths = [length for length in range(1, blocks + 1) if blocks % length == 0]
    if segment not in lengths:
        return f"{blocks} block(s) cannot be cut into equal segments of {segment}."
    best = min(lengths, key=peak)
    if peak(segment) == peak(best):
        return None
    cause = "the segment that is run again" if segment > best else "the inputs that are kept"
    return f"the peak is then {peak(segment)} bytes, and can be {peak(best)}. Too much goes to {cause}."


def _sizes(random):
    between = random.randint(1, 8)
    return random.choice([12, 16, 24, 30, 36, 64, 96]), random.randint(between, 6 * between), between


best_segment = Puzzle(
    "best_segment",
    solutions=SOLUTIONS,
    cases=_sizes,
    judge=_judge_segment,
    returns=int,
    edge_cases=[(16, 1, 1), (16, 20, 1), (1, 3, 1), (7, 1, 1), (36, 4, 1)],
    hints=[
        "The peak comes when the last segment has been run again, and the others' inputs are still kept.",
        "That is (blocks / segment - 1) * between + segment * inside. Try each segment that divides blocks.",
    ],
)
