"""Grouped-query attention, in which several query heads share one key-value head.

Up to one rank for each key-value head, a rank gets whole groups. With more, several ranks hold copies of one
key-value head, and share out its queries. For 8 query heads and 2 key-value heads:

ranks    query heads of each    key-value heads of each
2        0-3, 4-7               0, 1
4        0-1, 2-3, 4-5, 6-7     0, 0, 1, 1

Each holder of a copy finds only its own queries' part of the gradient, so the holders sum it.
"""

from dataclasses import dataclass

from ..sharding.layout import even_sizes
from .machinery.printing import PrintsBriefly


@dataclass(frozen=True, repr=False)
class KeyValueHeads(PrintsBriefly):
    """For `heads=` of the column layers that make keys and values. `count` is a number, or its name in the config."""

    count: int | str = "num_key_value_heads"

    def _holders(self, ranks: int) -> int:
        """How many ranks hold each head."""
        count = int(self.count)
        if ranks > count and ranks % count:
            raise ValueError(
                f"{count} key-value heads cannot be split over {ranks} ranks: use from 1 to {count} ranks, "
                f"or a multiple of {count}"
            )
        return max(1, ranks // count)

    def _shares(self, ranks: int) -> list[int]:
        """The number of heads in each distinct block."""
        return even_sizes(int(self.count), ranks // self._holders(ranks))


@dataclass(frozen=True, repr=False)
class QueryHeads(PrintsBriefly):
    """For `heads=` of the layers that make queries and take attention's output. `groups` counts key-value heads."""

    count: int | str = "num_attention_heads"
    groups: int | str = "num_key_value_heads"

    def _shares(self, ranks: int) -> list[int]:
        """The number of heads on each rank."""
        count = int(self.count)
        groups = int(self.groups)
        if count % groups:
            raise ValueError(f"{count} query heads do not make {groups} equal groups")
        if ranks > count:
            raise ValueError(f"{count} heads cannot be split over {ranks} ranks: use at most {count} ranks")
        group_size = count // groups
        keys = KeyValueHeads(groups)
        holders = keys._holders(ranks)
        if holders == 1:
            return [own_groups * group_size for own_groups in keys._shares(ranks)]
        return even_sizes(group_size, holders) * groups  # each group is shared out alike


Heads = int | QueryHeads | KeyValueHeads | None


def share_out(heads: int | QueryHeads | KeyValueHeads, ranks: int) -> tuple[list[int], int]:
    """The number of heads in each distinct block, and the number of ranks that hold each block."""
    if isinstance(heads, KeyValueHeads):
        return heads._shares(ranks), heads._holders(ranks)
    if isinstance(heads, QueryHeads):
        return heads._shares(ranks), 1
    return even_sizes(heads, ranks), 1
