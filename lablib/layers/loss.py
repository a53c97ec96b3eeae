"""Cross entropy of logits that are split by vocabulary. Only a few numbers per token travel."""

import torch
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..sharding import patterns
from ..sharding.machinery.ids import refuse_unknown_ids
from .machinery.checks import check_loss_arguments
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
    check_loss_arguments(logits, target, label_smoothing, reduction)
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))  # 16 bits are too few for the sums

    # The first all-reduce finds each token's largest logit. With that subtracted, exp cannot overflow.
    largest, widths = _largest_and_widths(z.detach(), axis)
    z = z - largest.unsqueeze(-1)
    vocabulary = widths.sum()
    first_own_id = widths[: axis.index].sum()

    # One rank holds a token's z[target]. The others add zero.
    counted = target != ignore_index
    local_target = target - first_own_id
    is_mine = counted & (local_target >= 0) & (local_target < z.shape[-1])
    z_target = _pick(z, local_target, is_mine)
    if label_smoothing:  # a share of the truth is spread over the whole vocabulary, not over our block
        z_target = z_target * (1 - label_smoothing) + z.sum(-1) / vocabulary * label_smoothing

    # The second all-reduce finishes both sums.
    own_parts = torch.stack([z.exp().sum(-1), z_target])
    sum_of_exp, z_target = patterns.allreduce_fwd_identity_bwd(own_parts, axis)
    losses = (sum_of_exp.log() - z_target).masked_fill(~counted, 0)
    losses = refuse_unknown_ids(losses, target.masked_fill(~counted, 0), vocabulary)

    if reduction == "mean":
        return losses.sum() / count_targets(target, ignore_index).to(losses)
    if reduction == "sum":
        return losses.sum()
    return losses


def _largest_and_widths(z: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    """Each token's largest logit on any rank, and how many ids each rank holds. One message carries both."""
    width = z.shape[-1]
    own_largest = z.amax(-1) if width > 0 else z.new_full(z.shape[:-1], -torch.inf)
    # Each rank writes its width at its own position, among zeros, so the maximum lists all the widths.
    positions = torch.arange(axis.size, device=z.device)
    own_width = (positions == axis.index) * width
    both = comm.all_reduce(torch.cat([own_largest.flatten(), own_width]), axis, op="max")

    tokens = own_largest.numel()
    largest = both[:tokens].view(own_largest.shape)
    widths = both[tokens:].long()
    return largest, widths


def _pick(z: Tensor, index: Tensor, wanted: Tensor) -> Tensor:
    """For each token, z[index] if it is `wanted`, and zero if not."""
    if z.shape[-1] == 0:  # this rank holds no ids, and the sum of nothing is zero
        return z.sum(-1)
    tokens = torch.arange(index.numel(), device=z.device)
    columns = torch.where(wanted, index, 0).flatten()
    # `gather` would do this too, but would keep all of z for the backward pass.
    picked = z.reshape(-1, z.shape[-1])[tokens, columns]
    return picked.view(index.shape).masked_fill(~wanted, 0)
