"""Adding up, or averaging, the gradients of weights that several ranks hold."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis

_BUCKET = 25 << 20  # bytes


@torch.no_grad()
def reduce_gradients(parameters: Iterable[Tensor], axis: Axis, op: str) -> None:
    """All-reduce the gradients in place, a bucket at a time. One that no rank has stays None."""
    for bucket in _buckets([p for p in parameters if p.requires_grad]) if axis.size > 1 else ():
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        present = grads[0].new_tensor([p.grad is not None for p in bucket])
        flat = comm.all_reduce(torch.cat([*(grad.flatten() for grad in grads), present]), axis, op=op)
        *pieces, present = flat.split([*(grad.numel() for grad in grads), len(bucket)])
        for parameter, grad, piece, anywhere in zip(bucket, grads, pieces, present.tolist()):
            parameter.grad = grad.copy_(piece.view(grad.shape)) if anywhere else None


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for _, alike in itertools.groupby(parameters, lambda p: (p.dtype, p.device)):
        bucket: list[Tensor] = []
        size = 0
        for parameter in alike:
            if bucket and size + parameter.nbytes > _BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket
