"""No rank would claim an id beyond the vocabulary, so it would silently count as zeros."""

import torch
from torch import Tensor

from .readings import when_read_in_the_step_of


def refuse_unknown_ids(result: Tensor, ids: Tensor, vocabulary: int | Tensor) -> Tensor:
    """`result`, which has an entry or a row for each of `ids`, if all of them are in the vocabulary.

    On a GPU the error may have to wait for the backward pass. Until then, an unknown id's results are NaN.
    """
    if ids.is_meta or ids.numel() == 0:
        return result
    if not ids.is_cpu:
        unknown = (ids < 0) | (ids >= vocabulary)
        more_dims = [1] * (result.ndim - ids.ndim)
        result = result.masked_fill(unknown.reshape([*ids.shape, *more_dims]), torch.nan)
    lowest, highest = ids.aminmax()
    size = torch.zeros_like(highest) + vocabulary
    when_read_in_the_step_of(result, torch.stack([lowest, highest, size]), _check_range)
    return result


def _check_range(values: list[float]) -> None:
    lowest, highest, vocabulary = map(int, values)
    if lowest < 0 or highest >= vocabulary:
        unknown = lowest if lowest < 0 else highest
        raise IndexError(f"id {unknown} is outside the vocabulary, which runs from 0 to {vocabulary - 1}")
