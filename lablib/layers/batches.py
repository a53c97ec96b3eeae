"""Dealing out a batch. A mean over all its targets is not the mean of the replicas' means, if they count unequally."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..comm import Mesh
from ..sharding.layout import deal
from .machinery.labels import IGNORED, Deal, Labels, lost_track_of

Batch = TypeVar("Batch")


def shard_batch(batch: Batch, mesh: Mesh) -> Batch:
    """This replica's rows of a tensor, or of a mapping of them. Every rank passes the same whole batch.

    A mapping's "labels" remember the others, so that a mean loss over them is this replica's share of the
    whole batch's: `model(**part).loss.backward()` gives the whole batch's gradients, however rows are padded.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"shard_batch takes a whole mesh, such as Mesh(dp=2); got {mesh!r}")
    replicas = mesh["dp"]
    entries: Mapping[str, Any] = batch if isinstance(batch, Mapping) else {"": batch}
    rows = _count_rows(entries, replicas.size)
    sizes = deal(rows, replicas.size)
    start = sum(sizes[: replicas.index])
    mine = slice(start, start + sizes[replicas.index])

    part = {key: value[mine] if _has_rows(value, rows) else value for key, value in entries.items()}
    if part.get("num_items_in_batch") is not None:  # transformers divides by it, and replicas are averaged
        part["num_items_in_batch"] = part["num_items_in_batch"] / replicas.size
    elif isinstance(part.get("labels"), Tensor) and replicas.size > 1:
        labels = entries["labels"].clone()
        counts = {int((share != IGNORED).sum()) for share in labels.split(sizes)}
        part["labels"] = Labels.of(labels[mine].clone(), labels, Deal(replicas.size, uneven=len(counts) > 1))
    elif rows % replicas.size:
        warnings.warn(
            f"{rows} rows do not divide among {replicas.size} replicas, so the mean of their mean losses is not "
            'the batch\'s. Pass a mapping with "labels", which corrects for that, or a batch that divides.',
            stacklevel=2,
        )
    if not isinstance(batch, Mapping):
        return part[""]
    return type(batch)(part) if hasattr(batch, "to") else part  # type: ignore[call-arg,return-value]


def _has_rows(value: object, rows: int) -> bool:
    if isinstance(value, Tensor):
        return value.ndim > 0 and len(value) == rows
    return isinstance(value, list) and len(value) == rows


def _count_rows(entries: Mapping[str, object], replicas: int) -> int:
    lengths = {key: len(value) for key, value in entries.items() if isinstance(value, Tensor) and value.ndim}
    if not lengths or any(isinstance(value, Mapping) for value in entries.values()):
        raise TypeError(
            "shard_batch takes a tensor, or a flat mapping of tensors. Ask a tokenizer for return_tensors='pt'."
        )
    rows = max(lengths.values())
    if set(lengths.values()) - {1, rows}:  # a single row is broadcast, as position_ids often is
        raise ValueError(f"the tensors of a batch need the same number of rows, and these have {lengths}")
    if rows < replicas:
        raise ValueError(f"{rows} row(s) cannot be dealt out to {replicas} replicas: use a larger batch")
    return rows


class LabelCounts:
    """Notices replicas that take means over unequal numbers of labels. The counts ride with the gradients."""

    def __init__(self) -> None:
        self._count: Tensor | None = None

    def note(self, model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        given = dict(zip(_argument_names(type(model).forward), args)) | dict(kwargs)
        labels, items = given.get("labels"), given.get("num_items_in_batch")
        if not isinstance(labels, Tensor):
            return
        shifts = hasattr(model, "generate") and not getattr(
            getattr(model, "config", None), "is_encoder_decoder", False
        )
        if isinstance(labels, Labels) and items is not None and items == _count(labels.whole, shifts):
            warnings.warn(
                "num_items_in_batch counts the whole batch, and the replicas' gradients are averaged as well, so "
                "they come out too small. Put it into the batch that you give to shard_batch.",
                stacklevel=2,
            )
        if isinstance(labels, Labels) and items is not None:
            labels.deal.settled = True
        if items is not None or (isinstance(labels, Labels) and labels.deal.settled):
            return
        count = _count(labels.as_subclass(Tensor), shifts)
        self._count = count if self._count is None else self._count + count

    @contextmanager
    def compared(self, parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yields a made-up parameter, whose gradient spells the count in bits, to be averaged with the others."""
        unweighted = [batch for batch in lost_track_of if not batch.settled]
        lost_track_of.clear()
        if unweighted:
            warn_of_unequal_means(
                "Give shard_batch's labels to one of torch's mean losses, with no other steps."
            )
        count, self._count = self._count, None
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if count is None or not trained:
            yield []
            return
        bits = (count >> torch.arange(24, device=count.device)) & 1  # bits survive any dtype
        rider = trained[-1].new_zeros(2, len(bits), requires_grad=True)
        rider.grad = torch.stack([bits, 1 - bits]).to(rider)
        yield [rider]
        if (rider.grad != 0).all(0).any():
            warn_of_unequal_means(
                "Deal the batch out with shard_batch(batch, mesh), and keep its labels whole."
            )


def _count(labels: Tensor, shifts: bool) -> Tensor:
    return ((labels[..., 1:] if shifts else labels) != IGNORED).sum()


@functools.lru_cache(maxsize=64)
def _argument_names(forward: Callable[..., object]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def warn_of_unequal_means(way_out: str) -> None:
    warnings.warn(
        "the parts of this batch count different numbers of targets, so the mean of their mean losses is not "
        f"the whole batch's, and nor are the gradients. {way_out}",
        stacklevel=2,
    )
