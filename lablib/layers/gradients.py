"""Adding up, or averaging, the gradients of weights that several ranks hold."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..sharding.machinery.readings import numbers_on, when_read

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
        flags = numbers_on(grads[0].device, [p.grad is not None for p in bucket], grads[0].dtype)

        pieces = [grad.flatten() for grad in grads] + [flags]
        reduced = comm.all_reduce(torch.cat(pieces), axis, op=op)  # one message for the whole bucket
        *results, flags = reduced.split([piece.numel() for piece in pieces])

        for i, parameter in enumerate(bucket):
            used_here = parameter.grad is not None
            parameter.grad = grads[i].copy_(results[i].view(parameter.shape))
            if not used_here:
                when_read(flags[i] != 0, partial(_drop_if_unused, parameter))


def _drop_if_unused(parameter: Tensor, used_anywhere: list[float]) -> None:
    if not any(used_anywhere):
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
