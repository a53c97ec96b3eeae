"""Dealing out a batch. A mean over all its targets is not the mean of the replicas' means, if they count unequally."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..comm import Mesh
from ..comm.eager import eager
from ..sharding.layout import deal

Batch = TypeVar("Batch")
IGNORED = -100  # the label of padding, in torch and in transformers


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
    if isinstance(part.get("labels"), Tensor) and replicas.size > 1:
        part["labels"] = Labels.of(part["labels"].clone(), _Share(entries["labels"].clone(), replicas.size))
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


class _Share:
    """The whole batch's labels, of which a replica has some rows."""

    def __init__(self, whole: Tensor, replicas: int, weighted: list[bool] | None = None) -> None:
        self.whole = whole
        self.replicas = replicas
        self.weighted = [] if weighted is None else weighted  # an entry for each loss that has used it


_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "ravel", "view_as", "reshape_as"}
_COPIES = {
    "to",
    "cuda",
    "cpu",
    "long",
    "float",
    "double",
    "type_as",
    "clone",
    "contiguous",
    "detach",
    "pin_memory",
}
_MEANS_OVER_TARGETS = {F.cross_entropy, F.nll_loss}
_MEANS_OVER_ROWS = {F.mse_loss, F.l1_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits}


class Labels(Tensor):
    """A replica's labels. They follow a model's shifts and reshapes, up to the loss that takes a mean over them."""

    _share: _Share
    _rows_first: bool  # no reshape has mixed the rows with the tokens yet
    _as_dealt: Tensor

    @staticmethod
    def of(own: Tensor, share: _Share, rows_first: bool = True) -> "Labels":
        labels = own.as_subclass(Labels)
        vars(labels).update(_share=share, _rows_first=rows_first, _as_dealt=own.clone())
        return labels

    def fair_count(self, ignore_index: int | None, weight: Tensor | None = None) -> Tensor:
        """What to divide this replica's sum by, so that the mean over replicas is the whole batch's mean."""
        own, share = self.as_subclass(Tensor), self._share
        if not torch.equal(own, self._as_dealt):
            raise ValueError("these labels were changed after shard_batch: mask the whole batch's, before it")
        share.weighted.append(True)
        counted = share.whole.flatten() if ignore_index is None else share.whole[share.whole != ignore_index]
        total = len(counted) if weight is None else weight[counted.to(weight.device)].sum()
        return torch.as_tensor(total / share.replicas, dtype=torch.float64)

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MEANS_OVER_TARGETS | _MEANS_OVER_ROWS:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            if isinstance(call.arguments["target"], Labels) and call.arguments["reduction"] == "mean":
                return _share_of_the_mean(func, call.arguments)
        with torch._C.DisableTorchFunctionSubclass():
            plain_args, plain_kwargs = tree_map_only(Labels, lambda t: t.as_subclass(Tensor), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        first = args[0] if args else None
        if not (isinstance(first, Labels) and isinstance(result, Tensor)):
            return result
        return first._follow(func, plain_args[1:], plain_kwargs, result)

    def _follow(
        self, func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any, result: Tensor
    ) -> Tensor:
        name, share = func.__name__, self._share
        if name in _COPIES or name in _RESHAPES:
            rows_first = self._rows_first and name in _COPIES
        elif self._rows_first and _keeps_the_rows(name, args, result.ndim):
            rows_first = True
            share = _Share(func(share.whole, *args, **kwargs), share.replicas, share.weighted)
        else:
            return result
        if not torch.equal(self.as_subclass(Tensor), self._as_dealt):
            raise ValueError("these labels were changed after shard_batch: mask the whole batch's, before it")
        return Labels.of(result, share, rows_first)


def _keeps_the_rows(name: str, args: Sequence[Any], ndim: int) -> bool:
    """Is it a shift along the tokens, which means the same for the whole batch?"""
    if name == "pad":
        return len(args[0]) < 2 * ndim
    index = args[0] if name == "__getitem__" else None
    if not (isinstance(index, tuple) and 1 < len(index) <= ndim):
        return False
    return (index[0] is ... or index[0] == slice(None)) and all(isinstance(i, slice) for i in index[1:])


def _share_of_the_mean(loss: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    labels = arguments["target"]
    if loss in _MEANS_OVER_ROWS:
        count = labels.fair_count(None)
    elif labels.is_floating_point():  # a distribution over the classes for each target
        count = labels.fair_count(None) / arguments["input"].shape[1]
    else:
        count = labels.fair_count(arguments["ignore_index"], arguments["weight"])
    losses = loss(**arguments | {"target": labels.as_subclass(Tensor), "reduction": "none"})
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / count.to(total)).to(losses.dtype)


@eager
def count_targets(target: Tensor, ignore_index: int) -> Tensor:
    """What a mean over `target` divides by."""
    return target.fair_count(ignore_index) if isinstance(target, Labels) else (target != ignore_index).sum()


class LabelCounts:
    """Notices replicas that take means over unequal numbers of labels. The counts ride with the gradients."""

    def __init__(self) -> None:
        self._count: Tensor | None = None

    def note(self, model: nn.Module, kwargs: Mapping[str, object]) -> None:
        labels = kwargs.get("labels")
        if not isinstance(labels, Tensor) or kwargs.get("num_items_in_batch") is not None:
            return
        if isinstance(labels, Labels) and labels._share.weighted:
            return
        shifts = hasattr(model, "generate") and not getattr(model.config, "is_encoder_decoder", False)
        count = ((labels[..., 1:] if shifts else labels) != IGNORED).sum()
        self._count = count if self._count is None else self._count + count

    @contextmanager
    def compared(self, parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yields a made-up parameter, whose gradient spells the count in bits, to be averaged with the others."""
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


def warn_of_unequal_means(way_out: str) -> None:
    warnings.warn(
        "the parts of this batch count different numbers of targets, so the mean of their mean losses is not "
        f"the whole batch's, and nor are the gradients. {way_out}",
        stacklevel=2,
    )
