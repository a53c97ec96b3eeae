"""Adding up, or averaging, the gradients of weights that several ranks hold."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis

_BUCKET_BYTES = 25 * 2**20  # as in torch's DDP


@torch.no_grad()
def reduce_gradients(parameters: Iterable[Tensor], axis: Axis, op: str) -> None:
    """All-reduce the gradients in place, a bucket at a time. One that no rank has stays None."""
    if axis.size == 1:
        return
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for bucket in _buckets(trained):
        # A rank that did not use a weight has no gradient for it. It sends zeros, and a flag that says so.
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        flags = grads[0].new_tensor([p.grad is not None for p in bucket])

        pieces = [grad.flatten() for grad in grads] + [flags]
        reduced = comm.all_reduce(torch.cat(pieces), axis, op=op)  # one message for the whole bucket
        *results, flags = reduced.split([piece.numel() for piece in pieces])

        for parameter, grad, result, used_anywhere in zip(bucket, grads, results, flags.tolist()):
            if used_anywhere:
                parameter.grad = grad.copy_(result.view(grad.shape))
            else:
                parameter.grad = None


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group neighbours that can travel as one tensor: of one dtype and device, and not too large together."""
    buckets: list[list[Tensor]] = []
    last_kind = None
    filled = 0  # bytes in the last bucket
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        if kind != last_kind or filled + parameter.nbytes > _BUCKET_BYTES:
            buckets.append([])
            last_kind = kind
            filled = 0
        buckets[-1].append(parameter)
        filled += parameter.nbytes
    return buckets
