"""Every notebook survives a learner who reruns its cells, changes its constants and tries what it suggests."""

import ast
import re

import pytest
from notebooks import (
    NOTEBOOKS,
    Stopped,
    code_cells,
    constants_cell,
    learner_at,
    number,
    parse,
    rank_counts,
    things_to_try,
    with_constants,
)

SAMPLE = {"2.1-again"}  # the rest is for make test-full
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=number)


def case(path, name, *values):
    label = f"{number(path)}-{name}"
    return pytest.param(path, *values, id=label, marks=[] if label in SAMPLE else pytest.mark.full)


def changes():
    """Each set of constants once, with the things to try that ask for it."""
    for path in NOTEBOOKS:
        default, offered = rank_counts(path) or (None, [])
        found = {(("RANKS", str(count)),): [] for count in offered if count != default}
        for thing in things_to_try(path):
            if thing.constants:
                found.setdefault(tuple(thing.constants.items()), []).append(thing)
        for constants, things in found.items():
            name = ",".join(f"{name}={value[:20]}" for name, value in constants)
            yield case(path, name, dict(constants), things)


def refused_counts():
    for path in filter(rank_counts, NOTEBOOKS):
        for count in sorted({2, 3, 4} - set(rank_counts(path)[1])):
            yield case(path, f"RANKS={count}", count)


def check_answer(learner, thing, cells):
    if thing.stops_with:
        with pytest.raises(Stopped) as stopped:
            learner.run_all(cells)
        assert thing.stops_with[0] in stopped.value.error.evalue, f"thing {thing.number}: {stopped.value}"
    else:
        learner.run_all(cells)
    for text in thing.prints:
        assert text in learner.seen, f"thing {thing.number} does not print {text!r}, but:\n{learner.seen}"


@pytest.mark.parametrize("path", [case(path, "again") for path in NOTEBOOKS])
def test_any_cell_can_be_run_again(path):
    cells = code_cells(path)
    with learner_at(path) as learner:
        for cell in cells:
            learner.run_all([cell, cell])
        for thing in things_to_try(path):
            if not thing.constants:
                learner.seen = ""
                check_answer(learner, thing, thing.cells)
        learner.run_all(reversed(cells))  # each once more, with all that the later ones have left behind


@pytest.mark.parametrize(("path", "constants", "things"), list(changes()))
def test_the_constants_can_be_changed(path, constants, things):
    cells = with_constants(path, constants)
    with learner_at(path) as learner:
        for thing in things:
            check_answer(learner, thing, cells + thing.cells)
            cells = []
        learner.run_all(cells)


@pytest.mark.parametrize(("path", "count"), list(refused_counts()))
def test_a_number_of_ranks_that_will_not_do_is_refused_at_the_top(path, count):
    cells = with_constants(path, {"RANKS": count})
    with learner_at(path) as learner, pytest.raises(Stopped) as stopped:
        learner.run_all(cells)
    assert cells.index(stopped.value.cell) <= cells.index(constants_cell(cells)) + 1
    assert "RANKS" in stopped.value.error.evalue


@each_notebook
def test_the_constants_are_at_the_top(path):
    cells = code_cells(path)
    top = constants_cell(cells[:2])
    assert top, "tag the first or second code cell `parameters`"
    for statement in parse(top).body:
        assert isinstance(statement, ast.Assign) and statement.targets[0].id.isupper()
        # A test sets a constant at the cell's end, which is too late for one that is derived from it.
        assert not any(isinstance(node, ast.Name) for node in ast.walk(statement.value))
    code = "\n".join(cell.source for cell in cells)
    if "Cluster(" in code:
        assert rank_counts(path), "write `RANKS = 4  # 2, 3 or 4`, or `RANKS = 4  # 2 or 4: the reason`"
        assert not re.search(r"(?m)^cluster\.close\(\)", code), "leave the learner's cluster open"


@each_notebook
def test_there_are_things_to_try_that_a_test_can_try(path):
    things = things_to_try(path)
    names = {statement.targets[0].id for statement in parse(constants_cell(code_cells(path))).body}
    assert len(things) >= 3
    assert [thing.number for thing in things] == list(range(1, len(things) + 1))
    for thing in things:
        assert thing.constants or thing.cells, f"thing {thing.number} has no constant to set and no code"
        assert set(thing.constants) <= names


@each_notebook
def test_every_assertion_has_a_message_and_comes_after_its_picture(path):
    for cell in code_cells(path):
        assertions = [node for node in ast.walk(parse(cell)) if isinstance(node, ast.Assert)]
        assert all(node.msg for node in assertions), cell.source
        for node in assertions:
            later = "\n".join(cell.source.splitlines()[node.end_lineno :])
            assert not re.search(r"\bplt\.|\bwidgets\.", later), cell.source
