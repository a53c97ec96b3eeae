"""The checks of what the layers, the loss and `shard_batch` are given."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...comm import Axis
from ..heads import Heads, KeyValueHeads, QueryHeads


def check_heads(lengths: Sequence[int], heads: Heads, axis: Axis) -> None:
    """Each fused part must be made of `heads` equal heads, with at least one for each rank."""
    if heads is None:
        return
    count = int(heads.count) if isinstance(heads, QueryHeads | KeyValueHeads) else heads
    if count < 1 or any(length % count for length in lengths):
        raise ValueError(f"{' + '.join(map(str, lengths))} features do not make {count} equal heads")
    if isinstance(heads, int) and heads < axis.size:  # grouped heads know their own limits
        raise ValueError(f"{heads} heads cannot be split over {axis.size} ranks: use from 1 to {heads} ranks")


def check_loss_arguments(logits: Tensor, target: Tensor, label_smoothing: float, reduction: str) -> None:
    if logits.shape[:-1] != target.shape or target.dtype != torch.long:
        raise ValueError(
            f"logits {tuple(logits.shape)} need an int64 target of shape {tuple(logits.shape[:-1])}, with the "
            f"vocabulary last; got {target.dtype} {tuple(target.shape)}"
        )
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"reduction is 'mean', 'sum' or 'none', and label_smoothing is from 0 to 1; "
            f"got {reduction!r} and {label_smoothing}"
        )


def count_rows(batch: Mapping[str, object], replicas: int) -> int:
    """The number of rows in a batch. Raises if its tensors disagree, or if some replica would get none."""
    lengths = {key: len(value) for key, value in batch.items() if isinstance(value, Tensor) and value.ndim}
    is_nested = any(isinstance(value, Mapping) for value in batch.values())
    if not lengths or is_nested:
        raise TypeError(
            "shard_batch takes a tensor, or a flat mapping of tensors. Ask a tokenizer for return_tensors='pt'."
        )
    rows = max(lengths.values())
    if set(lengths.values()) - {1, rows}:  # a single row is broadcast, as position_ids often is
        raise ValueError(f"the tensors of a batch need the same number of rows, and these have {lengths}")
    if rows < replicas:
        raise ValueError(f"{rows} row(s) cannot be dealt out to {replicas} replicas: use a larger batch")
    return rows
