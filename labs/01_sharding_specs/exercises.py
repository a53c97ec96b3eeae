"""What lab 01's exercises check. The answers are in solutions.py."""

import itertools
import math
from functools import partial
from pathlib import Path

import torch

from lablib import Layout, Mesh, ShardingSpec, ring_cost
from lablib.exercises import Budget, Exercise, Puzzle

SOLUTIONS = Path(__file__).with_name("solutions.py")
# These would move the blocks, and leave the learner nothing to do.
MOVERS = [
    "lablib.plan_reshard",
    "lablib.ReshardPlan",
    "lablib.CommSpec",
    "lablib.Layout.gather",
    "lablib.solver",
    "lablib.layers",
    "torch.distributed.tensor",
]
exercise = partial(Exercise, solutions=SOLUTIONS, forbid=MOVERS)
puzzle = partial(Puzzle, solutions=SOLUTIONS)
LINE, GRID = Mesh(4), Mesh((2, 2))
FLOAT = 8  # bytes: the checker draws float64

# Ranks and collectives

ring_reduce_scatter = exercise(
    "ring_reduce_scatter",
    inputs={"x": Layout(LINE, "R+P0", (12,))},
    output="S0",
    reference=lambda x: x,
    gradients=False,
    budget=Budget(ops=("send", "recv"), nbytes=3 * 3 * FLOAT, shift=1),
    hints=[
        "Cut x into n blocks. In each of n - 1 steps, pass one running sum to the right, and add your own block to "
        "the one that arrives from the left.",
        "Block i must end at rank i, so it starts at rank i + 1: you begin by sending block (me - 1) % n.",
    ],
)

ring_all_reduce = exercise(
    "ring_all_reduce",
    inputs={"x": Layout(LINE, "R+P0", (12,))},
    output="R",
    reference=lambda x: x,
    gradients=False,
    budget=Budget(ops=("send", "recv"), nbytes=2 * 3 * 3 * FLOAT, shift=1),
    hints=[
        "Passing the whole of x around the ring gives the right sum, and sends twice the budget.",
        "After your ring_reduce_scatter, each rank has one finished block. Which function above shares those out?",
    ],
)

# Meshes and specs


def _layout_case(random):
    mesh = random.choice([2, 3, 4]), random.choice([2, 3, 4])
    spec = random.choice(["RR", "S0R", "RS0", "S1R", "S0S1", "S1S0", "S01R", "RS10", "S0R+P1", "RR+P01"])
    return mesh, spec, (math.prod(mesh) * random.randint(1, 3), math.prod(mesh) * random.randint(1, 3))


def _judge_shape(result, mesh, spec, shape):
    layout = Layout(Mesh(mesh), spec, shape)
    right = layout.local_shape(0)
    for dim, (got, want) in enumerate(zip(result, right)):
        if got != want:
            blocks = layout.axis(dim).size
            fate = f"is cut into {blocks} blocks" if blocks > 1 else "stays whole"
            return f"each rank holds {right}: dimension {dim} {fate}."
    return None if result == right else f"each rank holds {right}: a length for each dimension."


local_shape = puzzle(
    "local_shape",
    cases=_layout_case,
    judge=_judge_shape,
    returns=tuple[int, ...],
    edge_cases=[
        ((2, 4), "S1R", (8, 6)),
        ((2, 3), "S1S0", (6, 6)),
        ((2, 3), "RS10", (5, 12)),
        ((2, 3), "S0R+P1", (6, 6)),
        ((1, 4), "S0S1", (4, 4)),
        ((4,), "S0", (8,)),
        ((2, 3, 4), "S2RS01", (8, 5, 12)),
    ],
    forbid=["lablib.Layout"],
    hints=[
        "ShardingSpec.parse('S01R').dims is ((0, 1), ()): for each dimension, the mesh axes that split it.",
        "Divide each length by the sizes of its axes. A pending sum does not change the shape.",
    ],
)

sharded_matmul = exercise(
    "sharded_matmul",
    inputs={"x": Layout(GRID, "S0S1", (8, 12)), "w": Layout(GRID, "S1R", (12, 4))},
    output="S0R",
    reference=torch.matmul,
    gradients=False,
    budget=Budget(calls=1, nbytes=4 * 4 * FLOAT),
    hints=[
        "Multiply the blocks that you have. What is the spec of that product?",
        "The inner dimension is split over axis 1, so the product is S0R+P1. Only axis 1 owes a sum.",
    ],
)

split_softmax = exercise(
    "split_softmax",
    inputs={"x": Layout(LINE, "RS0", (3, 40))},
    output="RS0",
    reference=lambda x: torch.softmax(x, -1),
    gradients=False,
    scale=1000,
    budget=Budget(calls=2, nbytes=2 * 1.5 * 3 * FLOAT),
    edge_cases={
        "the inputs are large and close together": {"x": lambda x: (8 * x).round() / 8 + 3000},
        "the inputs are all far below zero": {"x": lambda x: (8 * x).round() / 8 - 3000},
        "the rows are of very different sizes": {
            "x": lambda x: x.round() + torch.tensor([[-900], [0], [900]])
        },
        "the inputs are all equal": {"x": torch.ones_like},
    },
    near_misses={
        "the exponentials are never divided by their row's sum.": lambda x: (x - x.amax(1, True)).exp(),
        "each rank's block adds up to 1, but it is the whole row that must.": (
            lambda x: x.unflatten(1, (4, -1)).softmax(-1).flatten(1)
        ),
    },
    hints=[
        "Each row needs its sum of exponentials: one number per row, whatever the width.",
        "For safety subtract each row's maximum first. comm.all_reduce takes op='max'.",
    ],
)

# What a message costs


def _judge_time(result, nbytes, n, alpha, beta):
    steps, sent = ring_cost("all_reduce", nbytes, n)
    right = steps * alpha + sent * beta
    if math.isclose(result, right, rel_tol=1e-6):
        return None
    causes = {
        right / 2: "That is one lap, and an all-reduce is a reduce-scatter and then an all-gather.",
        steps * (alpha + beta * nbytes): "A step sends one block, not the whole tensor.",
        2 * (n * alpha + beta * nbytes): "A lap has n - 1 steps, since each rank has its own block already.",
        alpha + sent * beta: "Every step pays alpha.",
    }
    likely = [cause for seconds, cause in causes.items() if math.isclose(result, seconds, rel_tol=1e-6)]
    cause = likely[0] if likely else "Count its steps, and the bytes that a rank sends in each."
    return f"the ring takes {right:.7g} s. {cause}"


all_reduce_time = puzzle(
    "all_reduce_time",
    cases=lambda r: (
        10 ** r.randint(3, 9),
        r.choice([2, 3, 8, 64]),
        r.choice([1e-6, 1e-4]),
        r.choice([1e-11, 1e-9]),
    ),
    judge=_judge_time,
    returns=float,
    edge_cases=[
        (1000, 4, 1.0, 0.5),
        (1000, 8, 1.0, 0.0),
        (1000, 3, 0.0, 1.0),
        (0, 2, 1.0, 1.0),
        (1000, 1, 1.0, 1.0),
    ],
    forbid=["lablib.sharding.cost"],
    hints=[
        "Count the steps of a ring reduce-scatter and a ring all-gather, and the bytes that a rank sends in one step.",
        "There are 2(n - 1) steps, and each costs alpha, plus beta for each of nbytes / n bytes.",
    ],
)

gather_rows = exercise(
    "gather_rows",
    inputs={"x": Layout(LINE, "S0R", (8, 3))},
    output="RR",
    reference=lambda x: x * 1,
    budget=Budget(calls=1),
    forbid=[*MOVERS, "lablib.patterns"],
    hints=[
        "Forward is comm.all_gather. Backward is handed the gradient of the whole, and must return that of your rows.",
        "Every rank already has the whole gradient, so backward sends nothing: it takes chunk number axis.index.",
    ],
)

# Resharding

rows_to_columns = exercise(
    "rows_to_columns",
    inputs={"x": Layout(LINE, "S0R", (8, 12))},
    output="RS0",
    reference=lambda x: x * 1,
    gradients=False,
    budget=Budget(nbytes=2 * 9 * FLOAT),
    hints=[
        "A gather and a slice are right, but three quarters of what they fetch is thrown away.",
        "Cut your rows into columns, send each rank its own, and stack what arrives: comm.all_to_all.",
    ],
)

beat_greedy = exercise(
    "beat_greedy",
    inputs={"x": Layout(GRID, "RS1", (8, 8))},
    output="S01R",
    reference=lambda x: x * 1,
    # Forward, half a block. Backward, half a block again, and then a gather of one block. Ranks may also swap sizes.
    budget=Budget(nbytes=2 * 4 * 4 * FLOAT + 2 * FLOAT),
    hints=[
        "Axis 0 holds copies, and a split costs nothing going forward. Do what makes the blocks smaller first.",
        "RS1 -> S0S1 -> S01R: patterns.split_fwd_gather_bwd, then patterns.all2all_fwd_all2all_bwd.",
    ],
)

# Strategies and the solver


def _matmul_case(labels):
    """Each mesh axis splits the rows (m), the inner dimension (k), the columns (n), or nothing."""
    return _spec_of(labels, "mk"), _spec_of(labels, "kn")


def _spec_of(labels, names):
    return str(ShardingSpec([[axis for axis, label in enumerate(labels) if label == name] for name in names]))


def _judge_product(result, x, w):
    (rows, inner), (_, columns) = ShardingSpec.parse(x).dims, ShardingSpec.parse(w).dims
    right = ShardingSpec((rows, columns), inner)
    got = ShardingSpec.parse(result)
    if got.dims != right.dims:
        return f"the local products form {right}: their rows are split as x's are, and their columns as w's."
    if got != right:
        return f"the local products form {right}: a sum is owed over just the axes that split the inner dimension."
    return None


product_spec = puzzle(
    "product_spec",
    cases=lambda random: _matmul_case(random.choices("mkn-", k=2)),
    judge=_judge_product,
    returns=str | ShardingSpec,
    edge_cases=[*map(_matmul_case, itertools.product("mkn-", repeat=2)), ("S10R", "RR"), ("RS10", "S10R")],
    forbid=["lablib.solver"],
    hints=[
        "The product's rows are x's and its columns are w's. What becomes of the axes that split the inner dimension?",
        "ShardingSpec((row_axes, column_axes), partial_axes) builds a spec.",
    ],
)

mlp_on_a_grid = exercise(
    "mlp_on_a_grid",
    inputs={
        "x": Layout(GRID, "S0R", (8, 4)),
        "a": Layout(GRID, "RS1", (4, 6)),
        "b": Layout(GRID, "S1R", (6, 4)),
    },
    output="S0R",
    reference=lambda x, a, b: torch.relu(x @ a) @ b,
    budget=Budget(ops=("all_reduce",), calls=4, nbytes=(16 + 16 + 12 + 12) * FLOAT),
    hints=[
        "Forward needs one sum, after the second matmul: patterns.allreduce_fwd_identity_bwd.",
        "An input that is copied along an axis gets only a share of its gradient on each rank. x is copied along "
        "axis 1, and a and b along axis 0: pass each through patterns.identity_fwd_allreduce_bwd.",
    ],
)
