"""Cut views loose from the storage that they do not use. Those that share elements go on sharing them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..transport.torch_internals import negated_view, storage_id

Stored = Tensor | torch.TypedStorage | torch.UntypedStorage


def trimmed(items: Sequence[Stored]) -> list[Stored]:
    """The same tensors, in order. A storage that is itself among them stays whole, and so do its views."""
    whole = {storage_id(item.untyped()) for item in items if not isinstance(item, Tensor)}
    by_storage = defaultdict(list)
    for item in items:
        if isinstance(item, Tensor) and _is_dense(item) and storage_id(item.untyped_storage()) not in whole:
            by_storage[storage_id(item.untyped_storage())].append(item)
    replacements: dict[int, Tensor] = {}
    for views in by_storage.values():
        for old, new in _trim(views):
            replacements[id(old)] = new.requires_grad_(old.requires_grad)
    return [replacements.get(id(item), item) for item in items]


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def _trim(views: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view of one storage that needs a replacement, and that replacement."""
    used = sum(_elements(x) * x.itemsize for x in views)
    one_dtype = len({x.dtype for x in views}) == 1  # torch.save refuses any others
    if used >= views[0].untyped_storage().nbytes() or not one_dtype:
        return
    yield from ((x, _packed(x)) for x in views if not x.numel())
    for run in _runs([x for x in views if x.numel()]):
        start = int(run[0].storage_offset())
        stop = max(map(_stop, run))
        has_gaps = sum(map(_elements, run)) < stop - start
        if has_gaps and not _share_elements(run, start, stop):
            yield from ((x, _packed(x)) for x in run)
        else:
            part = run[0].untyped_storage()[start * run[0].itemsize : stop * run[0].itemsize]
            yield from ((x, _moved(x, part, start)) for x in run)


def _runs(views: list[Tensor]) -> list[list[Tensor]]:
    """Group the views whose stretches of the storage touch."""
    runs: list[list[Tensor]] = []
    reached = -1
    for x in sorted(views, key=Tensor.storage_offset):
        if x.storage_offset() > reached:
            runs.append([])
        runs[-1].append(x)
        reached = max(reached, _stop(x))
    return runs


def _share_elements(run: list[Tensor], start: int, stop: int) -> bool:
    """Two columns of a matrix cover one stretch, and yet share nothing."""
    if len(run) == 1:
        return False
    taken = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
    for x in run:
        own = taken.as_strided(_unexpanded(x), x.stride(), x.storage_offset() - start)
        if own.any():
            return True
        own.fill_(True)
    return False


def _stop(x: Tensor) -> int:
    return int(x.storage_offset()) + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride())) + 1


def _unexpanded(x: Tensor) -> torch.Size:
    return torch.Size(n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride()))


def _elements(x: Tensor) -> int:
    return _unexpanded(x).numel()


def _packed(x: Tensor) -> Tensor:
    return x.detach().as_strided(_unexpanded(x), x.stride()).clone().expand(x.shape)


def _moved(x: Tensor, part: torch.UntypedStorage, start: int) -> Tensor:
    """`x` as a view of `part`, which begins at element `start` of its storage."""
    moved = x.new_empty(0).set_(part, x.storage_offset() - start, x.shape, x.stride())
    moved = moved.conj() if x.is_conj() else moved
    return negated_view(moved) if x.is_neg() else moved
