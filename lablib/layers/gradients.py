"""Averaging the replicas' gradients, in buckets that leave while the backward pass goes on.

Plain data parallelism all-reduces a bucket. ZeRO's stages 1 and 2 reduce-scatter it, which sends half as much,
and leaves each replica with only its share in `weight.grad`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..comm import Axis
from ..sharding.shares import set_gradient, shares_of_whole
from .buckets import all_reduce_bucket, reduce_scatter_bucket
from .machinery.bucketing import Bucket, add_to_last, fill_buckets
from .machinery.share_tables import each_has
from .machinery.unused import drop_unused, gradient_or_zeros, use_flags, whole_gradient_or_zeros

Finish = Callable[[], None]  # waits for a bucket, and puts its gradients in place
_IN_FLIGHT = 2  # buckets at most, since each is a second copy of its gradients


class Averaging:
    """The messages of one backward pass. All replicas send the same buckets in the same order."""

    def __init__(self, weights: Sequence[Tensor], replicas: Axis) -> None:
        self._replicas = replicas
        self._waiting = deque(fill_buckets(weights[::-1], replicas))  # the last layer's gradients come first
        self._in_flight: deque[Finish] = deque()
        self._ready: set[Tensor] = set()

    def gradient_ready(self, weight: Tensor) -> None:
        """Send the buckets that were full before this gradient came. By now, any other hooks have seen theirs."""
        while len(self._waiting) > 1 and self._ready.issuperset(self._waiting[0].weights):
            self._send(self._waiting.popleft())
        self._ready.add(weight)

    def finish(self, more: Sequence[Tensor]) -> None:
        """Send the buckets that are left, with `more` weights at their end, and wait for all."""
        add_to_last(self._waiting, more, self._replicas)
        while self._waiting:
            self._send(self._waiting.popleft())
        self.wait()

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()()

    def _send(self, bucket: Bucket) -> None:
        if len(self._in_flight) == _IN_FLIGHT:
            self._in_flight.popleft()()
        if bucket.is_shared_out:
            self._in_flight.append(start_reduce_scatter(bucket.weights, bucket.axis))
        else:
            self._in_flight.append(start_all_reduce(bucket.weights, bucket.axis, "mean"))


def start_all_reduce(weights: Sequence[Tensor], axis: Axis, op: str) -> Finish:
    # A rank that did not use a weight has no gradient for it. It sends zeros, and a flag that says so.
    grads = [gradient_or_zeros(weight) for weight in weights]
    used = [weight.grad is not None for weight in weights]
    wait = all_reduce_bucket([*grads, use_flags(used, grads[0])], axis, op)
    for weight in weights:
        weight.grad = None  # nobody may touch it while the message overwrites it

    @torch.no_grad()
    def finish() -> None:
        *results, flags = wait()
        for weight, grad, result in zip(weights, grads, results):
            set_gradient(weight, grad.copy_(result))
        drop_unused(weights, used, flags)

    return finish


def start_reduce_scatter(weights: Sequence[Tensor], axis: Axis) -> Finish:
    used = [weight.grad is not None for weight in weights]
    grads = [whole_gradient_or_zeros(weight) for weight in weights]
    cuts = [shares_of_whole(weight).cut for weight in weights]
    for weight in weights:
        weight.grad = None  # this is what saves the memory
    flags_for_all = use_flags(used, weights[0]).repeat(axis.size)
    wait = reduce_scatter_bucket([*grads, flags_for_all], [*cuts, each_has(len(used), axis)], axis)

    def finish() -> None:
        *results, flags = wait()
        for weight, result in zip(weights, results):
            set_gradient(weight, result)
        drop_unused(weights, used, flags)

    return finish


def reduce_gradients(weights: Iterable[Tensor], axis: Axis, op: str) -> None:
    """All-reduce the gradients now, and in place. One that no rank has stays None."""
    for weight in weights:
        if weight.requires_grad and axis.size > 1:
            finish = start_all_reduce([weight], axis, op)
            finish()
