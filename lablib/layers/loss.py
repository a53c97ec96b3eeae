"""Cross entropy of logits that are split by vocabulary. Only a few numbers per token travel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..sharding import patterns
from ..sharding.lookup import check_ids
from .machinery.labels import count_targets


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    axis: Axis,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """As `F.cross_entropy`, for this rank's block of `logits` [..., vocabulary] and the whole `target` [...].

    Per token, the loss is log(sum of exp(z)) - z[target]. Each rank adds its own part of both.
    """
    _check(logits, target, label_smoothing, reduction)
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest, widths = _largest_and_widths(z.detach(), axis)
    z = z - largest.unsqueeze(-1)  # so that exp cannot overflow

    counted, local = target != ignore_index, target - sum(widths[: axis.index])
    check_ids(target[counted], sum(widths))
    mine = counted & (local >= 0) & (local < z.shape[-1])
    at_target = _pick(z, local * mine)
    right = at_target.masked_fill(~mine, 0) * (1 - label_smoothing)
    if label_smoothing:  # a share of the truth is spread over the whole vocabulary, not over our block
        right = right + z.sum(-1) * (label_smoothing / sum(widths))

    total, right = patterns.allreduce_fwd_identity_bwd(torch.stack([z.exp().sum(-1), right]), axis)
    losses = (total.log() - right).masked_fill(~counted, 0)
    if reduction == "mean":
        return losses.sum() / count_targets(target, ignore_index).to(losses)
    return losses.sum() if reduction == "sum" else losses


def _pick(z: Tensor, index: Tensor) -> Tensor:
    """z[..., index], token by token. `gather` would do it too, but would keep all of z for the backward pass."""
    if not z.shape[-1]:
        return z.sum(-1)
    tokens = torch.arange(index.numel(), device=z.device)
    return z.reshape(-1, z.shape[-1])[tokens, index.flatten()].view(index.shape)


def _largest_and_widths(z: Tensor, axis: Axis) -> tuple[Tensor, list[int]]:
    """Each token's largest logit. Every rank's share of the vocabulary rides along in the same message."""
    own = z.amax(-1) if z.shape[-1] else z.new_full(z.shape[:-1], -torch.inf)
    width = F.one_hot(torch.tensor(axis.index, device=z.device), axis.size) * z.shape[-1]
    both = comm.all_reduce(torch.cat([own.flatten(), width]), axis, op="max")
    return both[: own.numel()].view(own.shape), both[own.numel() :].long().tolist()


def _check(logits: Tensor, target: Tensor, label_smoothing: float, reduction: str) -> None:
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
