"""A mean of unequal means is not the batch's mean. Find out when a step takes one, and warn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import comm
from ...comm import Mesh
from ...layers.machinery.labels import Labels, ShardedBatch
from ...layers.machinery.target_counts import warn_of_unequal_means
from ..microbatches import Microbatch


def stop_labels_weighing_their_loss(target: object) -> None:
    """Labels from `shard_batch` would weigh their own loss too."""
    if isinstance(target, Labels):
        target.batch.weighted = True


def watch_targets(microbatches: Sequence[Microbatch]) -> None:
    """The targets stay the same, but note how many of them a loss counts."""
    for microbatch in microbatches:
        assert isinstance(microbatch.target, Tensor)
        microbatch.target = Labels.of(
            microbatch.target, microbatch.target, ShardedBatch(replicas=1, uneven=False)
        )


def _check_what_was_counted(microbatches: Sequence[Microbatch]) -> None:
    ratios = set()
    for microbatch in microbatches:
        target = microbatch.target
        if isinstance(target, Labels) and target.batch.counted is not None:
            ratios.add(round(float(target.batch.counted) / microbatch.terms, 6))
    if len(ratios) > 1:
        warn_of_unequal_means(
            "The loss counts other targets than those that are not -100: shift and mask them before the step."
        )


def average_over_replicas(
    loss: float,
    microbatches: Sequence[Microbatch],
    mesh: Mesh,
    has_loss: bool,
    warn_if_unequal: bool,
    device: torch.device,
) -> float:
    """The mean of the replicas' losses, on every rank. has_loss: this rank holds the last stage."""
    counts = [microbatch.terms for microbatch in microbatches]
    _check_what_was_counted(microbatches)

    # With a backward pass, every stage has heard the loss. Without, only the last knows it.
    training = torch.is_grad_enabled()
    everyone = mesh["dp"] if training else mesh["pp", "dp"]
    count = sum(counts) if training or has_loss else 0
    own = torch.tensor([loss, count, count**2], dtype=torch.float64, device=device)
    total, count_sum, square_sum = comm.all_reduce(own, everyone).tolist()

    # The counts' mean square is their mean, squared, only if all are equal.
    replicas_differ = square_sum * mesh["dp"].size != count_sum**2
    rows = sum(microbatch.rows for microbatch in microbatches)
    microbatches_differ = any(n * rows != sum(counts) * each.rows for n, each in zip(counts, microbatches))
    if warn_if_unequal and (replicas_differ or microbatches_differ):
        warn_of_unequal_means('Give the Pipeline reduction="tokens".')
    return total / mesh["dp"].size
