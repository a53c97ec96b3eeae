"""Dropout that keeps copies equal and blocks independent."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding.randomness import RandomStream, agreed_seed


class ParallelDropout(nn.Module):
    """The ranks of `axis` hold copies of the input, and so draw one mask. With `split`, each draws its own.

    Ranks that differ along any other axis ("dp", "pp") always draw their own. Every rank of `axis` must make
    the layer, because they agree on the first one's seed, unless all pass the same `seed`.
    """

    def __init__(self, p: float, axis: Axis, *, split: bool = False, seed: object = None) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout rate is from 0 to 1, not {p}")
        if seed is None:
            seed = agreed_seed(axis)
        self.p = p
        self.split = split
        self.stream = mask_stream(axis, split=split, seed=seed)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        inplace = getattr(self, "inplace", False)  # an nn.Dropout that this replaced may have asked for it
        with self.stream(x.device):
            return F.dropout(x, self.p, inplace=inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, split={self.split}"


def mask_stream(axis: Axis, *, split: bool, seed: object) -> RandomStream:
    """The random numbers for a tensor's masks: the same along `axis` for copies, and each rank's own for blocks."""
    if split:
        this_rank_alone = axis.mesh[()]
        return RandomStream(this_rank_alone, seed=seed)
    return RandomStream(axis, seed=seed)
