"""One answer to each of the capstone's exercises, and at the end the mistakes that the checker must catch."""

import contextlib
import itertools

from transformers import GPTNeoXConfig

from lablib import plan_decoding

neox = GPTNeoXConfig()


def rows_that_fit(tp, length, memory):
    weights, token = 2 * 20.55e9 / tp, 2 * 2 * 44 * 6144 / tp
    return max(0, int((memory - weights) / (length * token)))


def cheapest_service(length, seconds):
    plans = []
    for devices, batch in itertools.product([1, 2, 4, 8], [1, 4, 16, 64, 256]):
        with contextlib.suppress(ValueError):  # no mesh fits
            plans += plan_decoding(neox, devices, batch=batch, length=length)
    quick = [plan for plan in plans if plan.latency <= seconds]
    return min(quick, key=lambda plan: plan.mesh.size / plan.throughput, default=None)


def _quickest(length, seconds):
    plan = min(plan_decoding(neox, 8, batch=1, length=length), key=lambda plan: plan.latency)
    return plan if plan.latency <= seconds else None


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "rows_that_fit": [
        (lambda *arguments: rows_that_fit(*arguments) + 1, "a rank would hold"),
        (lambda *arguments: max(0, rows_that_fit(*arguments) - 1), "room for more"),
        (
            lambda tp, length, memory: len(plan_decoding(neox, tp, batch=1, length=length)),
            "borrows plan_decoding",
        ),
        (lambda tp, length, memory: rows_that_fit(tp, length / 2, memory), "a rank would hold"),  # no values
        (lambda tp, length, memory: rows_that_fit(tp, length * tp, memory), "room for more"),  # a whole cache
    ],
    "cheapest_service": [
        (_quickest, "a token costs"),
        (lambda length, seconds: cheapest_service(length, 0), "would do"),
    ],
}
