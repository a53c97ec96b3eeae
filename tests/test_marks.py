"""A tick means right: no wrong answer to any exercise passes, and luck has no say."""

import runpy

import pytest
from mutants import mutants
from test_exercises import TASKS

from lablib.exercises import Exercise
from lablib.exercises.task import FIXED_SEED, Task

# The mutants that are right answers too.
EQUIVALENT = {
    # Python counts a negative index from the end, and on four ranks 2 and -2 are the same.
    "ring_reduce_scatter": [
        "(me - 1) % n -> me - 1",
        "(me - 2 - step) % n -> me - 2 - step",
        "me - 2 -> me + 2",
    ],
    # Other seeds, shared by the same ranks.
    "mask_seeds": [
        "d * tp + (t if split else 0) -> d * tp - (t if split else 0)",
        "t if split else 0 -> t if split else 1",
    ],
    # Only the sign of the mean is used.
    "sharded_update": [
        "comm.reduce_scatter(grad, axis) / axis.size -> comm.reduce_scatter(grad, axis) * axis.size",
        "comm.reduce_scatter(grad, axis) / axis.size -> comm.reduce_scatter(grad, axis)",
    ],
    # To a real query, padding is in the future.
    "dense_masks": ["t[:, None] | t -> t[:, None]"],
    # Within the 0.1% that the judge allows for norms and biases.
    "rows_that_fit": ["2 * 2 * 44 * 6144 -> 2 * 2 * 44 * 6145", "2 * 2 * 44 * 6144 -> 2 * 2 * 44 * 6143"],
    # Replicas cost the same for each token, so eight devices can do whatever fewer can.
    "cheapest_service": [
        "[1, 2, 4, 8] -> [2, 2, 4, 8]",
        "[1, 2, 4, 8] -> [0, 2, 4, 8]",
        "[1, 2, 4, 8] -> [1, 1, 4, 8]",
    ],
    # text[-0:] is the whole text, which no empty stretch equals.
    "look_up": ["range(1, len(text)) -> range(0, len(text))"],
    # A tensor of ids is taken for a list.
    "check_rows": ["logits[row].argmax(1).tolist() -> logits[row].argmax(1)"],
    # If all the computing starts later, as much is exposed.
    "exposed_seconds": ["device = 0 -> device = 1"],
    # In the second all-reduce, all ranks but the winner offer 0.
    "split_argmax": ["op='max' -> op='sum'"],
}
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
