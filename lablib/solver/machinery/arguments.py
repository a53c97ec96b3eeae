"""The options of `solve`, and the messages that refuse bad ones."""

from collections.abc import Callable

from ...comm import Mesh

_TENSORS_PER_WEIGHT = {None: 1, "sgd": 2, "adam": 4}  # the weight; its gradient; two moments


def tensors_per_weight(optimizer: str | None) -> int:
    return _TENSORS_PER_WEIGHT[optimizer]


def check_options(mesh: object, flops: float, optimizer: str | None) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"solve takes a whole Mesh, such as Mesh((2, 4)); got {mesh!r}")
    if optimizer not in _TENSORS_PER_WEIGHT or not flops > 0:
        raise ValueError(
            f"optimizer is one of {list(_TENSORS_PER_WEIGHT)} and flops is positive; "
            f"got {optimizer!r} and {flops}"
        )


def check_budget(budget: float, least_memory: Callable[[], int]) -> None:
    """Finding the least memory is a search of its own, so it waits until the budget is known to be a number."""
    if not budget > 0:
        raise ValueError(f"memory_budget is a positive number of bytes, or None; got {budget}")
    least = least_memory()
    if budget < least:
        raise ValueError(
            f"no plan fits in {budget:,.0f} bytes a rank. The least that would do is "
            f"memory_budget={least:_}; or use more ranks, or a smaller batch."
        )
