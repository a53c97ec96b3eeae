"""`ShardedOptimizer`: each replica updates only its share of each weight, and in float32 at the least."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..comm.mesh import REPLICAS
from ..sharding.machinery.optimizers import FLOAT32_COPY, OptimizerOfShares, precise
from ..sharding.shares import shares_of, shares_of_whole
from .buckets import all_gather_bucket
from .machinery.bucketing import fill_buckets
from .machinery.share_tables import join
from .record import mesh_of


class ShardedOptimizer(OptimizerOfShares):
    """`ShardedOptimizer(model, torch.optim.AdamW, lr=1e-4)` is a torch optimiser, split as the model's `zero` says.

    In place of the model, it takes parameters or groups of them, as torch's do. It keeps a float32 copy of its
    share of each 16-bit weight, since 16 bits would lose small updates.
    """

    def __init__(
        self, model: nn.Module | ParamsT, optimizer_class: Callable[..., Optimizer], **options: object
    ) -> None:
        weights = model.parameters() if isinstance(model, nn.Module) else model
        super().__init__(weights, optimizer_class, options)  # makes `self.inner`, which does the arithmetic

    @torch.no_grad()
    def _update(self) -> None:
        """This is `step`, after its checks."""
        weights = [
            weight for group in self.param_groups for weight in group["params"] if weight.grad is not None
        ]
        own = {weight: _own_share(weight) for weight in weights}
        shares = {weight: self._share_to_update(weight, own[weight]) for weight in weights}

        # The inner optimiser takes the shares for whole parameters, and so keeps moments only of their size.
        self._step_inner(shares)

        for weight, share in shares.items():
            if share is not own[weight]:
                own[weight].copy_(share)  # this rounds a float32 copy
            if share.dtype != weight.dtype:
                self.state[weight][FLOAT32_COPY] = share.detach()
        gather_updates([weight for weight in weights if shares_of(weight)])

    def _share_to_update(self, weight: Tensor, own: Tensor) -> Tensor:
        """With its gradient. It is `own` itself, a view of the weight, unless it needs more bits or has gaps."""
        assert weight.grad is not None
        share = own.to(precise(own.dtype)).contiguous()
        kept = self.state[weight].pop(FLOAT32_COPY, None)
        if kept is not None:  # it holds wherever nobody else has changed the weight since
            share = torch.where(kept.to(own.dtype) == own, kept.to(share.dtype), share)
        share.grad = weight.grad.to_dense().to(share.dtype).contiguous()
        return share


def _own_share(weight: Tensor) -> Tensor:
    """At stage 0 that is all of it, and at stage 3 the parameter is a share already."""
    shares = shares_of(weight)
    return weight.detach() if shares is None else shares.own(weight.detach())


def gather_updates(weights: Sequence[Tensor]) -> None:
    """At stages 1 and 2, each replica has updated its share. Give it the others'."""
    if not weights:
        return
    for bucket in fill_buckets(weights, mesh_of(weights)[REPLICAS]):
        own = [_own_share(weight) for weight in bucket.weights]
        cuts = [shares_of_whole(weight).cut for weight in bucket.weights]
        wait = all_gather_bucket(own, cuts, bucket.axis)
        for weight, cut, received in zip(bucket.weights, cuts, wait()):
            join(received, cut.dim, out=weight.detach())
