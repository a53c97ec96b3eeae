"""How a call looks to whoever watches a rank's operations and memory: one step, which leaves its result.

What a route does inside differs from route to route, so nobody is shown it.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Delivery = Callable[[Sequence[Tensor]], None]


class Observer(Protocol):
    def expect(self, in_place_of: Tensor | None) -> Delivery:
        """A call starts. The function that this returns will be given the call's result."""

    def used_as(self, tensor: Tensor, kind: str) -> None: ...

    def host_waits(self) -> None: ...


class _Unseen(threading.local):
    """`with unseen:` hides this thread's operations, and the tensors that they make."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


observers: list[Observer] = []
unseen = _Unseen()


class Observed:
    """One call. On any route, it holds the tensor that it `sends` until it has delivered, as NCCL would."""

    def __init__(self, sends: Tensor | None = None, in_place: bool = False) -> None:
        watching = () if unseen.depth else observers
        self._deliveries = [observer.expect(sends if in_place else None) for observer in watching]
        self._held = None if sends is None else sends.untyped_storage()

    def deliver(self, result: Result) -> Result:
        results = result if isinstance(result, list) else [result]
        deliveries, self._deliveries = self._deliveries, []
        for delivery in deliveries:
            delivery([tensor for tensor in results if isinstance(tensor, Tensor)])
        self._held = None
        return result


def host_waits() -> None:
    """A route has read a value, for which a GPU's host would have waited."""
    if not unseen.depth:
        for observer in observers:
            observer.host_waits()


def counted_as(kind: str, tensor: Tensor) -> Tensor:
    """For a tensor whose use does not show what it is, such as a weight that ZeRO has gathered."""
    for observer in observers:
        observer.used_as(tensor, kind)
    return tensor


def exempt(tensor: Tensor) -> Tensor:
    """Its memory is a route's, or a file's, and so is not counted as the rank's."""
    vars(tensor.untyped_storage())["lablib_exempt"] = True
    return tensor


def is_exempt(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, "lablib_exempt")
