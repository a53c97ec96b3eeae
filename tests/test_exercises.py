"""Every exercise of every lab: the solution passes, and each typical mistake is caught and explained."""

import runpy
from pathlib import Path

import nbformat
import pytest
import torch
from recorded import colossalai_conversions

from lablib import Layout, Mesh, comm
from lablib.exercises import Budget, Exercise, Puzzle
from lablib.sharding.machinery.explain import explain

LABS = Path(__file__).parents[1] / "labs"
TASKS = [
    pytest.param(task, path.parent, id=f"{path.parent.name[:2]}-{name}")
    for path in sorted(LABS.glob("*/*exercises.py"))
    for name, task in runpy.run_path(str(path)).items()
    if isinstance(task, Exercise | Puzzle)
]


@pytest.mark.parametrize(("task", "lab"), TASKS)
def test_the_solution_passes_and_mistakes_fail(clusters, task, lab):
    if isinstance(task, Exercise):
        clusters(task.mesh.size)
    answers = runpy.run_path(str(task._solutions))
    assert task.check(answers[task.name], strict=True)
    assert f" {task.name}" in str(task.solution()) and task._hints
    assert answers["MISTAKES"][task.name]
    for mistake, words in answers["MISTAKES"][task.name]:
        verdict = task.check(mistake)
        assert not verdict and words in verdict.message
    assert any(f"exercises.{task.name}.check(" in path.read_text() for path in lab.glob("*.ipynb"))


@pytest.mark.parametrize("path", sorted(LABS.glob("*/*.ipynb")), ids=lambda path: path.stem)
def test_each_notebook_has_two_exercises_or_more(path):
    assert path.read_text().count(".check(") - path.read_text().count("`.check()`") >= 2


def doubling(size=2):
    inputs = {"x": Layout(Mesh(size), "S0", (4,))}
    return Exercise(
        "double",
        inputs=inputs,
        output="S0",
        reference=lambda x: 2 * x,
        budget=Budget(ops=()),
        hints=["a", "b"],
    )


def test_an_unattempted_exercise_is_friendly_unless_strict(two, monkeypatch):
    def raises(x, mesh):
        raise NotImplementedError

    def dots(x, mesh): ...

    for blank in raises, dots:
        assert "not attempted" in repr(doubling().check(blank))
    assert "not a tensor" in repr(doubling().check(lambda x, mesh: print(end="")))
    monkeypatch.setenv("LABLIB_STRICT", "1")
    for answer in raises, lambda x, mesh: x:
        with pytest.raises(AssertionError, match="double"):
            doubling().check(answer)
    assert doubling().check(lambda x, mesh: x + x)


def test_inputs_are_fresh_each_time_and_ranks_start_when_there_are_none(capsys):
    def peek(x, mesh):
        print(x.tolist()[:1])
        return x.detach() * 2 + 0 * comm.all_reduce(x.sum(), mesh[0]) + 2 * (x - x.detach())

    assert "allows no messages at all" in doubling(5).check(peek).message
    first = capsys.readouterr().out
    doubling(5).check(peek)
    assert first != capsys.readouterr().out


def test_hints_come_one_at_a_time(capsys):
    task = doubling()
    task.hint()
    assert capsys.readouterr().out == "Hint 1 of 2: a\n"
    task.hint(), task.hint()
    assert ".solution()" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError, match="no solution"):
        task.solution()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda b: [b[0], b[1], b[1], b[3]], "rank 2 has the rows of rank 1"),
        (lambda b: [4 * x for x in b], "4 times too large"),
        (lambda b: [x / 2 for x in b], "2 times too small"),
        (lambda b: [x.flip(0) for x in b], "wrong order"),
        (lambda b: [x + torch.arange(3) for x in b], "same vector in every row"),
        (lambda b: [x / 0 for x in b], "NaN or infinity"),
        (lambda b: [x.t() for x in b], "has shape (3, 2), but should have (2, 3)"),
        (
            lambda b: [x.index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(9.0)) for x in b],
            "At [1, 2] it has 9",
        ),
    ],
)
def test_it_says_what_is_wrong_and_where(spoil, words):
    whole = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    assert words in explain(
        "y", dict(enumerate(spoil(whole.chunk(4)))), whole, Layout(Mesh(4), "S0R", (8, 3))
    )


def test_the_notebooks_greedy_search_is_colossalais():
    cells = nbformat.read(LABS / "01_sharding_specs/04_resharding.ipynb", 4).cells
    names = {}
    exec(
        "import itertools\nfrom lablib import *\n"
        + next(c.source for c in cells if "def greedy" in c.source),
        names,
    )
    for source, case in colossalai_conversions():
        plan = names["greedy"](source, case["target"])
        assert [str(layout.spec) for layout in plan.layouts] == case["greedy_path"]
        assert plan.cost["total"] == pytest.approx(case["greedy_total"], rel=1e-11)
