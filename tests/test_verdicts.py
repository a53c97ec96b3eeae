"""What a verdict says: it names the cause and the learner's line, and shows nothing of the checker."""

import copy
import cProfile
import functools
import itertools
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_exercises import TASKS, doubling

from lablib import Layout, Mesh, comm, vocab_parallel_cross_entropy
from lablib import ring_cost as alias
from lablib.exercises import Budget, Exercise, Puzzle
from lablib.exercises.watching import homes_of

COURSE = {case.values[0].name: case.values[0] for case in TASKS}
PUZZLES = [name for name, task in COURSE.items() if isinstance(task, Puzzle) and name != "gated_kernel"]


def squares(**options):
    def judge(result, n):
        return None if result == n * n else f"it is {n * n}."

    return Puzzle("square", cases=lambda random: (random.randint(2, 10**6),), judge=judge, **options)


def says(task, answer, *phrases):
    verdict = task.check(answer)
    assert not verdict and verdict.message.startswith("✗")
    for phrase in phrases:
        assert phrase in verdict.message
    assert "Traceback" not in verdict.message and "lablib/" not in verdict.message


@pytest.mark.parametrize("kind", [int, float, np.int64, np.float64, torch.tensor])
def test_a_whole_number_may_come_in_any_type(kind):
    assert squares(returns=int).check(lambda n: kind(n * n))


def test_the_course_takes_floats_arrays_and_generators(clusters):
    def rows_that_fit(tp, length, memory):
        return max(0.0, (memory - 41.1e9 / tp) // (length * 4 * 44 * 6144 / tp))

    def local_shape(mesh, spec, shape):
        return (length / 1 for length in blocks[mesh, spec, shape])

    def whole_norm(split, whole, mesh):
        return (comm.all_reduce(split.square().sum(), mesh[0]) + whole.square().sum()).item() ** 0.5

    assert COURSE["rows_that_fit"].check(rows_that_fit, strict=True)
    shapes = copy.copy(COURSE["local_shape"])
    shapes._trials = 0
    blocks = {case: np.array(Layout(Mesh(case[0]), *case[1:]).local_shape(0)) for case in shapes._edge_cases}
    assert shapes.check(local_shape, strict=True)
    clusters(3)
    assert COURSE["whole_norm"].check(whole_norm, strict=True)


JUNK = [
    None, "x", -1, 2.5, float("nan"), 10**400, [], [None], (1, 2), [[]], [(9, 9, 9)], ([1], "x"), {}, {1: 2},
    torch.ones(2, 2), np.zeros(3), (torch.ones(1),) * 2, (torch.ones(1),) * 3, object(),
]  # fmt: skip


@pytest.mark.parametrize("name", PUZZLES)
def test_no_result_breaks_a_judge(name):
    for junk in JUNK:
        verdict = COURSE[name].check(lambda *_, junk=junk: junk)
        assert verdict.message.startswith("✗") and len(verdict.message) < 700
        assert "Error" not in verdict.message and "not the kind of result" not in verdict.message


def test_a_result_that_does_not_fit_is_told_what_would():
    says(COURSE["seats"], lambda *_: [0, 2.5], "a list of whole numbers or None", "the 2.5 in it")
    says(COURSE["plan_reads"], lambda *_: print(end=""), "list of tuples of 3 whole numbers", "`return`")
    says(COURSE["stage_sizes"], lambda *_: itertools.count(), "there must be 3 stages")
    careless = Puzzle("first", cases=lambda random: (), judge=lambda result: result[0])
    says(careless, lambda: 3, "not the kind of result")


def test_an_error_is_shown_at_the_learners_line(two):
    def helper(x):
        return F.linear(x, torch.ones(7, 7))

    def on_one_rank(x, mesh):
        return comm.all_reduce(helper(x) if mesh[0].index else x, mesh[0])

    says(doubling(), on_one_rank, "on rank 1", "RuntimeError", ": return F.linear(x, torch.ones(7, 7))")
    says(squares(), lambda n: n // 0, "raises ZeroDivisionError", "test_verdicts.py, line", "n // 0")
    says(squares(), lambda n: undefined, "NameError", "plain cell")  # noqa: F821
    says(squares(), lambda n: sys.exit(), "SystemExit")
    says(doubling(), lambda x: x, "takes 1 positional argument but 2 were given")
    says(doubling(), lambda x, mesh: (y for y in x), "not a tensor, but generator")
    assert doubling().check(lambda x, mesh: 2 * x)


def test_a_wrong_value_names_its_return_and_a_budget_its_calls(two):
    def branches(n):
        if n == 0:
            return 1
        return n * n

    def chatty(x, mesh):
        comm.all_reduce(x, mesh[0])
        return 2 * x

    says(squares(edge_cases=[(0,)]), branches, "square(0) gives 1, but it is 0", ": return 1")
    says(doubling(), chatty, "no messages at all", ": comm.all_reduce(x, mesh[0])")


def test_half_an_answer_is_an_attempt(four):
    def some_cases(n):
        if n == 0:
            return 0
        raise NotImplementedError

    def written_below(n):
        raise NotImplementedError
        return n * n

    def given_code(n):
        raise NotImplementedError  # remove this line when you start
        return n

    def untouched(x, mesh):
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                raise NotImplementedError

        return Gather.apply(x)

    def forward_only(x, mesh):
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return comm.all_gather(x, mesh[0])

            @staticmethod
            def backward(ctx, grad):
                raise NotImplementedError

        return Gather.apply(x)

    for half in some_cases, written_below:
        says(squares(), half, "is not finished", ": raise NotImplementedError")
    says(COURSE["gather_rows"], forward_only, "the backward pass is not finished", "test_verdicts.py, line")
    says(squares(), lambda n: torch.tensor([n]).softmax(0), "not implemented for")
    assert squares().check(given_code).message.startswith("○")
    assert COURSE["gather_rows"].check(untouched).message.startswith("○")


@pytest.mark.parametrize(("task", "lab"), TASKS)
def test_each_notebook_s_own_stub_is_not_attempted_or_wrong(task, lab, clusters, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    cells = [cell.source for path in lab.glob("*.ipynb") for cell in nbformat.read(path, 4).cells]
    (cell,) = [cell for cell in cells if f"def {task.name}(" in cell and f".{task.name}.check(" in cell]
    script = tmp_path / "cell.py"
    script.write_text(cell.rpartition("\n\n\n")[0])
    names = {"torch": torch, "F": F, "patterns": sys.modules["lablib.patterns"]}
    exec(compile(script.read_text(), script, "exec"), names)
    clusters(4)
    mark = "○" if "NotImplementedError" in cell else "✗"
    assert task.check(names[task.name]).message.startswith(mark)


def test_borrowing_is_seen_through_an_alias_a_helper_and_a_partial(two):
    def helper(n):
        return alias("all_gather", 1, 2)[0] * n * n

    task = squares(forbid=["lablib.ring_cost"])
    says(task, lambda n: helper(n), "borrows ring_cost", "write that part yourself", ": return alias(")
    assert squares().check(helper) and task.check(lambda n: n * n)
    fused = functools.partial(F.scaled_dot_product_attention, dropout_p=0.0)
    says(COURSE["attend_one"], lambda q, k, v, *_: fused(q, k, v), "borrows scaled_dot_product_attention")
    assert sys.getprofile() is None


def test_a_check_can_be_profiled():
    with cProfile.Profile() as profile:
        assert squares(forbid=["lablib.Layout"], trials=2).check(lambda n: n * n)
        assert sys.getprofile() is profile


def test_all_that_the_course_forbids_exists():
    for task in COURSE.values():
        assert all(home.startswith(("lablib.", "torch.", "transformers.")) for home in homes_of(task._forbid))


def test_the_librarys_loss_is_over_the_budget_as_notebook_2_2_says(four):
    task = copy.copy(COURSE["split_loss"])
    task._forbid = []
    loss = functools.partial(vocab_parallel_cross_entropy, reduction="none")
    says(task, lambda z, target, mesh: loss(z, target, mesh[0]), "3,288")


def test_a_puzzle_has_fixed_cases_and_fresh_ones():
    seen = []
    for _ in range(2):
        assert squares(trials=8, edge_cases=[(0,)]).check(lambda n: seen.append(n) or n * n)
    assert seen[0] == 0 and seen[:5] == seen[9:14] and seen[5:9] != seen[14:]


def test_an_answer_cannot_change_its_question_unless_it_works_in_place():
    def judge(result, items):
        return None if (items if result is None else result) == [*reversed(range(len(items)))] else "no."

    task = Puzzle("flip", cases=lambda random: ([0, 1],), judge=judge, edge_cases=[([0, 1, 2],)])
    assert not task.check(lambda items: items.clear() or items)
    for _ in range(2):
        assert task.check(lambda items: items.reverse())


def test_a_right_answer_in_float32_passes_whatever_is_drawn(four, monkeypatch):
    def softmax(x, mesh):
        exps = (x.float() - comm.all_reduce(x.float().amax(1, True), mesh[0], op="max")).exp()
        return exps / comm.all_reduce(exps.sum(1, True), mesh[0])

    seeds = itertools.count(1)
    monkeypatch.setattr(Exercise, "_fresh_seed", lambda self: next(seeds))
    for _ in range(5):
        assert COURSE["split_softmax"].check(softmax, strict=True)


def test_one_wrong_number_is_set_beside_the_right_one(two):
    inputs = {"x": Layout(Mesh(2), "R", (4,))}
    options = {"inputs": inputs, "output": "", "reference": torch.sum, "budget": Budget()}
    says(Exercise("total", **options), lambda x, mesh: x.sum() + 0.1, "on rank 0 is", ", but should be")
    with pytest.raises(ValueError, match=r"changes \['y'\], but the inputs are \['x'\]"):
        Exercise("total", **options, edge_cases={"y is 0": {"y": torch.zeros_like}})


def test_a_kernel_s_mistakes_have_lines():
    def beyond_the_end(x, gate, up, out):
        out[len(out)] = 0

    def not_for_numba(x, gate, up, out):
        out[0] = torch.tensor(1.0).item()

    def with_a_temporary(x, gate, up, out):
        out[0] = (x * x).sum()

    assert "_allocate" not in COURSE["gated_kernel"].check(with_a_temporary).message  # a line of Numba's own
    says(COURSE["gated_kernel"], beyond_the_end, "IndexError", ": out[len(out)] = 0")
    says(
        COURSE["gated_kernel"],
        not_for_numba,
        "Numba cannot compile it",
        ": out[0] = torch.tensor(1.0).item()",
    )


def test_a_gradient_that_only_some_ranks_get_is_named_with_the_other_wrong_ones(two):
    mesh = Mesh(tp=2)
    inputs = {"bias": Layout(mesh, "R", (3,)), "x": Layout(mesh, "R", (3,))}
    task = Exercise("add", inputs=inputs, output="R", reference=torch.add, budget=Budget())

    def add(bias, x, mesh):
        return x.detach() + (bias.detach() if mesh["tp"].index else bias)

    message = task.check(add).message
    assert (
        "no gradient reaches bias on rank 1, though one does on another" in message and "too: x." in message
    )
