"""The KV cache: a cell for each token, and a table that says which cells make up each row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime import host
from .config import Config, Share


class Need(NamedTuple):
    """The room that one prompt takes."""

    prompt: int
    new: int
    beams: int = 1

    @property
    def cells(self) -> int:
        """Beams share the prompt's cells, and the last token is never fed back."""
        return self.prompt + self.beams * max(self.new - 1, 0)


class Cache:
    """Keys and values of this rank's layers and heads, allocated once. A row is one beam of one prompt."""

    def __init__(
        self, config: Config, share: Share, needs: Sequence[Need], dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = len(share.layers), len(share.heads), sum(need.cells for need in needs), config.head_size
        self.keys, self.values = torch.empty((2, *shape), dtype=dtype, device=device)
        longest = max(need.prompt + need.new for need in needs)
        table = torch.zeros(sum(need.beams for need in needs), longest, dtype=torch.int32, device="cpu")
        self.first_rows, row, free = [], 0, 0
        for prompt, new, beams in needs:
            self.first_rows.append(row)
            cells = torch.arange(free, free := free + Need(prompt, new, beams).cells, device="cpu")
            table[row : row + beams, :prompt] = cells[:prompt]
            if new > 1:
                table[row : row + beams, prompt : prompt + new - 1] = cells[prompt:].view(beams, -1)
            row += beams
        self.table = table.to(device)  # [row, position] -> cell
        pairs = torch.arange(0, config.rotary, 2, dtype=torch.float32, device="cpu")
        speeds = 1 / config.rotary_base ** (pairs / config.rotary)
        angles = torch.arange(longest, device="cpu")[:, None] * speeds
        self.turns = torch.stack([angles.cos(), angles.sin()], 1).to(device)  # [position, 2, rotary / 2]

    def inherit(self, first_row: int, parents: list[int], length: int) -> None:
        """Each beam takes over its parent's first `length` cells. No key or value moves."""
        if parents != list(range(len(parents))):
            rows = self.table[first_row:, :length]
            rows[: len(parents)] = rows[parents]


def cache_bytes(config: Config, share: Share, needs: Sequence[Need], dtype: torch.dtype) -> int:
    cell = 2 * len(share.layers) * len(share.heads) * config.head_size * dtype.itemsize
    table = 4 * sum(need.beams for need in needs) * max(need.prompt + need.new for need in needs)
    return cell * sum(need.cells for need in needs) + table


def step_bytes(config: Config, share: Share, needs: Sequence[Need]) -> int:
    """A decode step's buffers. With many rows of few tokens, their logits outweigh the cache."""
    features = config.width + 4 * len(share.heads) * config.head_size + len(share.inner)
    if share.layers.stop == config.layers:
        features += len(share.vocabulary) + config.vocabulary  # this rank's logits, and all ranks' gathered
    return 4 * features * sum(need.beams for need in needs if need.new > 1)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":  # what torch has reserved but is not using is ours too
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    return host.free_memory()


def check_room(needed: int, free: int) -> None:
    if needed > free:
        raise ValueError(
            f"the KV cache would take {needed / 1e9:,.1f} GB with the logits, and {free / 1e9:,.1f} GB are free. "
            "Use fewer prompts at a time, fewer beams or fewer new tokens."
        )
