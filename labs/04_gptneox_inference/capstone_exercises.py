"""What the capstone's exercises check. The answers are in capstone_solutions.py."""

import dataclasses
import itertools
import math
from functools import cache, partial
from pathlib import Path

from transformers import GPTNeoXConfig

from lablib import HARDWARE, Deployment, plan_decoding
from lablib.exercises import Puzzle

puzzle = partial(Puzzle, solutions=Path(__file__).with_name("capstone_solutions.py"))
NEOX_20B = GPTNeoXConfig()
ROOMY = dataclasses.replace(HARDWARE["H100"], memory=math.inf)


def _judge_rows(rows, tp, length, memory):
    plan = next(
        p for p in plan_decoding(NEOX_20B, tp, ROOMY, batch=1, length=length) if p.mesh["tp"].size == tp
    )
    weights, _, _, row = plan.memory[0]
    if rows < 0:
        return "if the weights alone are too large, the answer is 0."
    # Norms and biases are whole on every rank, and you may ignore that.
    costs = f"the weights take {weights / 1e9:.2f} GB of a rank, and each row {row / 1e9:.3g} GB."
    if rows and weights + rows * row > memory * 1.001:
        return f"a rank would hold {(weights + rows * row) / 1e9:,.1f} GB: {costs}"
    return f"there is room for more: {costs}" if weights + (rows + 1) * row < memory * 0.999 else None


rows_that_fit = puzzle(
    "rows_that_fit",
    cases=lambda random: (
        random.choice([1, 2, 4, 8]),
        random.randint(100, 2048),
        random.choice([24e9, 40e9, 80e9]),
    ),
    judge=_judge_rows,
    trials=20,
    returns=int,
    # Long rows, so that one too many or too few is well beyond what the judge lets pass.
    edge_cases=[
        (2, 2048, 40e9),
        (1, 2048, 80e9),
        (4, 2048, 24e9),
        (1, 2048, 42e9),
        (1, 2048, 44e9),
        (1, 100, 24e9),
    ],
    forbid=["lablib.planner"],
    hints=[
        "The weights come first. What is left is for the cache, and it may be less than nothing.",
        "Each token has a key and a value in each layer, each as wide as the model. A rank holds its heads' share.",
    ],
)


def _cost(plan):
    return plan.mesh.size / plan.throughput


def _described(plan):
    """A plan prints its mesh but not its batch, which is half of the answer."""
    return f"{plan}, at a batch of {plan.tokens // plan.mesh['dp'].size}"


@cache
def _plans_that_fit(length):
    plans = []
    for devices, batch in itertools.product((1, 2, 4, 8), (1, 4, 16, 64, 256)):
        plans += plan_decoding(NEOX_20B, devices, ROOMY, batch=batch, length=length)
    return [plan for plan in plans if plan.peak <= HARDWARE["H100"].memory]


def _judge_service(answer, length, seconds):
    good = [plan for plan in _plans_that_fit(length) if plan.latency <= seconds]
    if answer is None:
        return f"{_described(good[0])}, would do." if good else None
    if answer.latency > seconds:
        return f"it breaks the promise: a token takes {answer.latency:.4g} s."
    if answer not in good:
        return "that is not one of the plans on offer. Check the devices, the batches and the length."
    best = min(good, key=_cost)
    return (
        f"a token costs {_cost(answer) / _cost(best):.2f} times what it does with {_described(best)}."
        if _cost(answer) > 1.001 * _cost(best)
        else None
    )


def _turning_points(length):
    """The promises at which the answer changes: each that a cheapest plan just keeps, and one a hair stricter."""
    least = math.inf
    for plan in sorted(_plans_that_fit(length), key=lambda plan: plan.latency):
        if _cost(plan) < 0.999 * least:
            least = _cost(plan)
            yield length, plan.latency
            yield length, math.floor(plan.latency * 1e6 - 1) / 1e6


cheapest_service = puzzle(
    "cheapest_service",
    cases=lambda random: (random.choice([256, 2048]), round(random.uniform(0.002, 0.06), 4)),
    judge=_judge_service,
    trials=4,
    returns=Deployment | None,
    edge_cases=[(256, 0.06), (2048, 0.06), *_turning_points(256), *_turning_points(2048)],
    hints=[
        "Gather the plans for all the devices and batches. Where none fits, plan_decoding raises ValueError.",
        "Keep those whose latency is low enough. A token costs plan.mesh.size / plan.throughput GPU-seconds.",
    ],
)
