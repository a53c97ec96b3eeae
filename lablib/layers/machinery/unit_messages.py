"""The messages of one unit at zero=3: a bucket for each dtype, and for each set of ranks that shares weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from ...comm import Axis
from ...sharding.machinery.readings import postponed, read, when_read
from ...sharding.shares import Shares, shares_of_gathered
from ...transport.observers import counted_as
from ...transport.tensors import resized
from ..buckets import all_gather_bucket, reduce_scatter_bucket
from .share_tables import each_has, join
from .unused import use_flags

Gradients = list[Tensor | None]
_TAGS = 256  # bfloat16 can count this far


class UnitMessages:
    def __init__(self, number: int, weights: Sequence[Tensor]) -> None:
        self._tag = number % _TAGS
        self._weights = weights
        self._shares: list[Shares] = [shares_of_gathered(weight) for weight in weights]
        self._buckets: dict[tuple[Axis, torch.dtype], list[int]] = {}
        for i, (weight, shares) in enumerate(zip(weights, self._shares)):
            self._buckets.setdefault((shares.axis, weight.dtype), []).append(i)
        self._gathers: list[tuple[list[int], Callable[[], list[list[Tensor]]]]] = []

    def start_gather(self) -> None:
        """Layers have equal shapes, so each share carries a tag, or two different layers could be mixed up."""
        if self._gathers:
            return
        for (axis, _), members in self._buckets.items():
            own = [self._weights[i] for i in members]
            cuts = [self._shares[i].cut for i in members]
            _check_shapes(own, [self._shares[i] for i in members])
            tag = own[0].new_full((1,), self._tag)
            wait = all_gather_bucket([*own, tag], [*cuts, each_has(1, axis)], axis)
            self._gathers.append((members, wait))

    def wait_for_gather(self) -> list[Tensor]:
        wholes = {}
        while self._gathers:
            members, wait = self._gathers.pop()
            *received, tags = wait()
            self._check_tags(join(tags, 0))
            for i, shares in zip(members, received):
                whole = join(shares, self._shares[i].dim).data  # its count of writes starts anew
                wholes[i] = counted_as("weights", whole)
        return [wholes[i] for i in range(len(self._weights))]

    def cancel_gather(self) -> None:
        """The other ranks have started it too, so it must run to its end."""
        while self._gathers:
            _, wait = self._gathers.pop()
            wait()

    def abandon(self) -> None:
        """After an error, the other ranks may never come."""
        self._gathers = []

    def start_reduce_scatter(self, grads: Sequence[Tensor | None]) -> Callable[[], Gradients]:
        """`grads` are those of the whole weights. The function that it returns gives those of the shares."""
        started = []
        for (axis, _), members in self._buckets.items():
            trained = [i for i in members if self._weights[i].requires_grad]
            if trained:
                used = [grads[i] is not None for i in trained]
                wholes = [self._whole_gradient(i, grads[i]) for i in trained]
                cuts = [self._shares[i].cut for i in trained]
                flags = use_flags(used, self._weights[trained[0]]).repeat(axis.size)
                wait = reduce_scatter_bucket([*wholes, flags], [*cuts, each_has(len(used), axis)], axis)
                started.append((trained, all(used), wait))

        def wait_for_all() -> Gradients:
            results: Gradients = [None] * len(self._weights)
            for trained, all_used, wait in started:
                *shares, flags = wait()
                used_anywhere = [1.0] * len(trained) if all_used else read(flags != 0)
                for i, share, used in zip(trained, shares, used_anywhere):
                    results[i] = share if used else None
            return results

        return wait_for_all

    def _whole_gradient(self, i: int, grad: Tensor | None) -> Tensor:
        if grad is not None:
            return grad.to_dense()
        weight = self._weights[i]
        dim, sizes = self._shares[i].cut
        return weight.new_zeros(()).expand(resized(weight.shape, dim, sum(sizes)))

    def _check_tags(self, tags: Tensor) -> None:
        with postponed() if torch.is_grad_enabled() else nullcontext():  # the backward pass will read it
            when_read(tags != self._tag, _refuse_different_layers)


def _refuse_different_layers(differ: list[float]) -> None:
    if any(differ):
        raise ValueError(
            "at zero=3 the replicas gather each layer together, but they have asked for different layers. "
            "Have them all skip the same ones, or use zero=2."
        )


def _check_shapes(weights: Sequence[Tensor], all_shares: Sequence[Shares]) -> None:
    for weight, shares in zip(weights, all_shares):
        if weight.shape[shares.dim] != shares.sizes[shares.axis.index]:
            raise ValueError(
                f"a weight laid out as {shares.layout} has been given data of shape {tuple(weight.shape)}. "
                "Resize weights before you split the model."
            )
