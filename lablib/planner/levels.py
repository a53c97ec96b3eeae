"""What a call costs on servers: first on the fast links inside each, and then on the slow ones between them."""

import math
from collections.abc import Sequence

from ..sharding.cost import ring_cost
from .hardware import Hardware
from .machinery.spreads import seating

# These send as much as a collective that the ring's formulas know.
_PRICED_AS = {"gather": "all_gather", "scatter": "reduce_scatter", "barrier": "all_reduce"}


def seconds_by_level(op: str, nbytes: float, group: Sequence[int], hardware: Hardware) -> dict[str, float]:
    """Modelled seconds on each link that `op` uses. Ranks fill the servers in order, and each passes `nbytes`."""
    # `most` and `fewest` count the group's ranks on one server.
    servers, most, fewest = seating(group, hardware.per_server)
    cost = tree_cost if hardware.trees else ring_cost
    op = _PRICED_AS.get(op, op)
    match op:
        # Sum within the server, so that each rank carries only its block to the others.
        case "all_reduce" | "reduce_scatter":
            inside = cost(op, nbytes, most)
            between = cost(op, nbytes / fewest, servers)
        case "all_gather":  # each rank fetches a block from every other server, and shares them with its own
            inside = cost(op, nbytes * servers, most)
            between = cost(op, nbytes, servers)
        case "all_to_all":  # a block goes straight to each peer
            block = nbytes / len(group)
            remote = len(group) - fewest
            inside = most - 1, (most - 1) * block
            between = remote, remote * block
        case _:  # a send, broadcast or reduce: the tensor streams along a chain
            inside = most - 1, nbytes
            between = servers - 1, nbytes

    seconds = {}
    if most > 1:
        seconds["inside"] = hardware.transfer("inside", *inside)
    if servers > 1:
        seconds["between"] = hardware.transfer("between", *between)
    return seconds


def tree_cost(op: str, nbytes: float, n: int) -> tuple[int, float]:
    """A ring's bytes in fewer messages: each round pairs the ranks up, and halves or doubles what they hold."""
    _, bytes_sent = ring_cost(op, nbytes, n)
    rounds = math.ceil(math.log2(n))
    return 2 * rounds if op == "all_reduce" else rounds, bytes_sent
