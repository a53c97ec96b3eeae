"""A tick means right: no wrong answer to any exercise passes, and luck has no say."""

import runpy

import pytest
from mutants import mutants
from test_exercises import TASKS

from lablib.exercises import Exercise
from lablib.exercises.task import FIXED_SEED, Task

# The mutants that are right answers too.
EQUIVALENT = {}
# These take seconds each. So do those that need ranks, of which the default run has a sample.
SLOW = {"bert_blocks", "bert_for_training", "gated_kernel", "cheapest_service"}
SAMPLE = {"split_softmax", "whole_norm", "split_argmax"}


def marked(case):
    task, _ = case.values
    is_slow = task.name in SLOW or (isinstance(task, Exercise) and task.name not in SAMPLE)
    return pytest.param(task, id=case.id, marks=[pytest.mark.full] if is_slow else [])


def answers_to(task, clusters):
    if isinstance(task, Exercise):
        clusters(task.mesh.size)
    elif task.name.startswith("bert"):
        clusters(3)
    return runpy.run_path(str(task._solutions))


@pytest.mark.parametrize("task", [marked(case) for case in TASKS])
def test_the_fixed_trials_alone_refuse_every_mutant(task, clusters, monkeypatch):
    monkeypatch.setattr(Task, "_fresh_seed", lambda self: FIXED_SEED)
    every_mutant = list(mutants(task._solutions, task.name, answers_to(task, clusters)))
    verdicts = [(change, task.check(mutant)) for change, mutant in every_mutant]
    assert verdicts
    assert {change for change, verdict in verdicts if verdict} == set(EQUIVALENT.get(task.name, ()))
    for change, verdict in verdicts:
        for noise in "not attempted", "Traceback", "At []", "not the kind of result":
            assert noise not in verdict.message, change


@pytest.mark.full
@pytest.mark.parametrize(("task", "lab"), TASKS)
def test_twenty_checks_give_one_verdict(task, lab, clusters):
    answers = answers_to(task, clusters)
    for _ in range(20):
        assert task.check(answers[task.name], strict=True)
        for mistake, words in answers["MISTAKES"][task.name]:
            verdict = task.check(mistake)
            assert not verdict and words in verdict.message
