"""What the checks share: the devices, the ranks on them, and the way to fail."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...runtime.cluster import Cluster


class Wrong(Exception):
    """A check's own finding, in words for the report."""


class Machine:
    def __init__(self) -> None:
        self.cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        self.is_stand_in = any("stand-in" in card.name for card in self.cards)
        self.size = max(2, len(self.cards))  # a rank for each device, or two that share the only one
        self._cluster: Cluster | None = None

    def ranks(self, size: int | None = None) -> Cluster:
        """Starting them is slow, so a check takes over the last one's if it wants as many."""
        size = size or self.size
        if self._cluster is None or self._cluster.size != size:
            if self._cluster:  # in exclusive mode, a GPU admits one process
                self._cluster.close()
            self._cluster = Cluster(size, device="cuda", quiet=True)
        return self._cluster

    def describe(self, cluster: Cluster) -> str:
        device = "stand-in device" if self.is_stand_in else "GPU"
        nccl = "a stand-in for NCCL" if self.is_stand_in else "NCCL"
        if cluster.size > len(self.cards):
            return f"{cluster.size} ranks that share 1 {device}, through the host over gloo"
        if cluster.size == 1:
            return f"1 rank on 1 {device}, over {nccl}"
        return f"{cluster.size} ranks on {cluster.size} {device}s, over {nccl}"


def devices(machine: Machine) -> Iterator[str]:
    for i, card in enumerate(machine.cards):
        if machine.is_stand_in:
            yield f"{i}: not a GPU, but {card.name!r}"
        else:
            yield (
                f"{i}: {card.name}, {card.total_memory / 1e9:.0f} GB, "
                f"compute capability {card.major}.{card.minor}, {card.multi_processor_count} multiprocessors"
            )


def compare(what: str, found: Tensor, expected: Tensor, tolerance: float = 0) -> float:
    """The largest error as a fraction of the largest value, if that is within `tolerance`."""
    if found.shape != expected.shape:
        raise Wrong(f"{what} has the shape {list(found.shape)}, not {list(expected.shape)}")
    found = found.detach().cpu().double()
    expected = expected.detach().double()
    error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
    if not error <= tolerance:  # NaN too
        raise Wrong(f"{what} differs from the CPU's by {error:.1e} of its size; the limit is {tolerance:g}")
    return error
