"""Keep a finished call's decode steps for the next call, so that their CUDA graphs are not recorded again.

A graph holds the addresses of its cache, so the cache is kept too. What its slots still hold does no harm:
a call reads only those that it has written.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..cache import Cache, slot_table
from ..loop import Microbatch
from ..model import Model
from ..request import Need
from ..search import Search
from ..step import Step
from .memory import step_bytes

MOST_BYTES = 2**29  # a call that needs more runs for so long that recording is a small part of it


class Leftovers(NamedTuple):
    cache: Cache
    steps: list[Step | None]  # each microbatch's last decode step
    nbytes: int

    def fit(self, needs: Sequence[Need]) -> bool:
        """The same rows, with no more tokens. Tensors made in inference mode can be written only in it."""
        rows, longest = self.cache.table.shape
        row = 0
        first_rows = []
        for need in needs:
            first_rows.append(row)
            row += need.beams
        return (
            (first_rows, row) == (self.cache.first_rows, rows)
            and max(need.prompt + need.new for need in needs) <= longest
            and sum(need.slots for need in needs) <= self.cache.keys.shape[2]
            and self.cache.table.is_inference() == torch.is_inference_mode_enabled()
        )

    def hand_over(self, needs: Sequence[Need], microbatches: Sequence[Microbatch]) -> Cache:
        """Give the steps to `microbatches` and the slots to `needs`. The table changes in place, for the graphs."""
        for microbatch, step in zip(microbatches, self.steps):
            microbatch.decode_step = step
        table = slot_table(needs)
        self.cache.table[:, : table.shape[1]].copy_(table)
        return self.cache


class Shelf:
    """Holds one call's leftovers. A call takes them off it, so two streams that overlap never share a cache."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._held: list[Leftovers] = []

    def take(self, needs: Sequence[Need]) -> Leftovers | None:
        """The leftovers, if they serve `needs`. If not, their memory is freed."""
        try:
            leftovers = self._held.pop()
        except IndexError:
            return None
        return leftovers if leftovers.fit(needs) else None

    def keep_after(
        self,
        growth: Iterator[Search],
        cache: Cache,
        microbatches: Sequence[Microbatch],
        needs: Sequence[Need],
    ) -> Iterator[Search]:
        """Yield from `growth`. A call that fails or is abandoned leaves nothing."""
        yield from growth
        model = self._model
        nbytes = cache.keys.nbytes + cache.values.nbytes + step_bytes(model.config, model.share, needs)
        has_graphs = model.kernels.name == "triton" and model.mesh["tp"].size == 1
        if has_graphs and nbytes <= MOST_BYTES:
            steps = [microbatch.decode_step for microbatch in microbatches]
            self._held = [Leftovers(cache, steps, nbytes)]
