"""Count what one rank holds, computes and sends for one microbatch. neox.py and t5.py add up whole models."""

import functools
from dataclasses import dataclass

from ..comm import Mesh
from ..sharding.layout import Layout, even_sizes


@dataclass(frozen=True, kw_only=True)
class Work:
    """The counts for a part of a model. Parts add up: a stage is `3 * layer + head`, for example."""

    weights: int = 0  # how many it holds
    tied: int = 0  # how many of those another stage holds too
    flops: int = 0  # going forward. Going back takes twice as many
    read: int = 0  # bytes that it reads going forward
    kept: int = 0  # bytes that outlive the pass: saved activations, or the KV cache
    all_reduces: int = 0  # over "tp", forward and backward together
    reduced: int = 0  # their bytes
    gathered: int = 0  # bytes passed to an all-gather over "tp"
    output: int = 0  # bytes for the next stage

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __rmul__(self, times: int) -> "Work":
        return Work(**{name: times * count for name, count in vars(self).items()})


@dataclass(frozen=True)
class Rank:
    """The rank whose work is counted: number `index` of `tp`. None holds more than the first.

    Its methods take a count of numbers, each of `itemsize` bytes.
    """

    tp: int
    itemsize: int
    index: int = 0

    def block(self, length: int) -> int:
        """How many of `length` heads, features or rows of the vocabulary are this rank's."""
        return _block_length(length, self.tp, self.index)

    def matmul(self, tokens: int, weights: int) -> Work:
        """Each token takes a multiplication and an addition for each weight, and the weights are read once."""
        return Work(weights=weights, flops=2 * tokens * weights, read=weights * self.itemsize)

    def keep(self, numbers: int) -> Work:
        return Work(kept=numbers * self.itemsize)

    def all_reduce(self, numbers: int) -> Work:
        return Work(all_reduces=1, reduced=numbers * self.itemsize)

    def send(self, numbers: int) -> Work:
        return Work(output=numbers * self.itemsize)


def embedding(rank: Rank, vocabulary: int, width: int, tokens: int) -> Work:
    """Each rank looks up the ids in its own rows of the table, and an all-reduce joins the results."""
    return Work(weights=rank.block(vocabulary) * width) + rank.all_reduce(tokens * width)


def head_and_loss(rank: Rank, vocabulary: int, width: int, tokens: int) -> Work:
    """The logits stay split by vocabulary. The loss all-reduces three numbers for each token, in two calls."""
    own_vocabulary = rank.block(vocabulary)
    head = rank.matmul(tokens, own_vocabulary * width)
    head += rank.all_reduce(tokens * width)  # its input's gradient
    itemsize = max(rank.itemsize, 4)  # the loss works in float32 at least
    loss = Work(kept=tokens * own_vocabulary * itemsize, all_reduces=2, reduced=3 * tokens * itemsize)
    return head + loss


def tie(stages: list[Work], users: list[int], weights: int) -> None:
    """Count a shared table once in each stage that uses it. `users` has the stage of each part that does."""
    holders = set(users)
    tied = weights if len(holders) > 1 else 0
    for stage in holders:
        repeats = users.count(stage) - 1
        stages[stage] += Work(weights=-repeats * weights, tied=tied)


def divide_up(count: int, parts: int) -> int:
    """The quotient, rounded up. It is exact for counts too large for a float."""
    return (count + parts - 1) // parts


@functools.lru_cache(1024)  # every mesh asks about the same few lengths
def _block_length(length: int, tp: int, index: int) -> int:
    # Policies deal out their blocks. The default cut has the same first block, and is quicker on a huge mesh.
    sizes = {0: even_sizes(length, tp)} if index > 0 else None
    layout = Layout(Mesh(tp=tp), "S0", (length,), sizes=sizes)
    return layout.local_shape(index)[0]
