"""Which weights can travel together, and how many of them should."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm import Axis
from ...sharding.placement import placement_of
from ...sharding.shares import shares_of

_LARGEST = 25 * 2**20  # bytes in a bucket, as in torch's DDP
_SMALLEST = 2**20  # below this, α costs more than overlap saves
_WANTED = 8  # buckets for a model between those limits


class Kind(NamedTuple):
    axis: Axis  # the replicas that hold the same block
    is_shared_out: bool  # by ZeRO's stage 1 or 2
    dtype: torch.dtype
    device: torch.device


class Bucket:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.axis = kind.axis
        self.is_shared_out = kind.is_shared_out
        self.weights: list[Tensor] = []
        self.nbytes = 0

    def add(self, weight: Tensor) -> None:
        self.weights.append(weight)
        self.nbytes += weight.nbytes


def bucket_limit(total: int) -> int:
    """The bytes in a bucket, for a rank with `total` bytes of weights. A larger weight travels alone."""
    return min(max(total // _WANTED, _SMALLEST), _LARGEST)


def fill_buckets(weights: Sequence[Tensor], replicas: Axis) -> list[Bucket]:
    """In the order in which they are complete. A weight that no other replica holds is left out."""
    limit = bucket_limit(sum(weight.nbytes for weight in weights))
    filling: dict[Kind, Bucket] = {}
    last_weight: dict[Bucket, int] = {}
    # Vectors go last. Llama defines a layer's norms last and uses one first, so it would hold up the whole layer.
    for position, weight in enumerate(sorted(weights, key=lambda weight: weight.ndim < 2)):
        kind = _kind_of(weight, replicas)
        if kind.axis.size == 1:
            continue
        if kind not in filling or filling[kind].nbytes + weight.nbytes > limit:
            filling[kind] = Bucket(kind)
        filling[kind].add(weight)
        last_weight[filling[kind]] = position
    return sorted(last_weight, key=last_weight.__getitem__)


def add_to_last(buckets: deque[Bucket], weights: Sequence[Tensor], replicas: Axis) -> None:
    """A weight of another kind than the last bucket's starts a new one."""
    for weight in weights:
        kind = _kind_of(weight, replicas)
        if not buckets or buckets[-1].kind != kind:
            buckets.append(Bucket(kind))
        buckets[-1].add(weight)


def _kind_of(weight: Tensor, replicas: Axis) -> Kind:
    placement = placement_of(weight)
    holders = placement.copies_along(replicas) if placement else replicas
    return Kind(holders, shares_of(weight) is not None, weight.dtype, weight.device)
