"""What an answer may send."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..comm import Event, Trace
from ..sharding.cost import ring_cost
from ..sharding.steps import COLLECTIVES
from .answers import at


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on each rank, forward and backward together. Bytes are those that the ring algorithms would send."""

    nbytes: float | None = None
    calls: int | None = None
    ops: Sequence[str] | None = None  # the only calls allowed
    peers: int | None = None  # how many ranks it may send to
    shift: int | None = None  # it may send only to the rank this many places to its right, round the ring

    def _problem(self, traces: Sequence[Trace]) -> str | None:
        for record in traces:
            problem = (
                self._wrong_call(record.events)
                or self._too_many_bytes(record.events)
                or self._wrong_peer(record, len(traces))
                or self._too_many_calls(record.events)
            )
            if problem:
                return f"rank {record.rank} {problem}"
        return None

    def _wrong_call(self, events: Sequence[Event]) -> str | None:
        for event in events:
            if self.ops is not None and event.op not in self.ops:
                allowed = f"only {', '.join(self.ops)}" if self.ops else "no messages at all"
                return f"calls {event.op}, and this exercise allows {allowed}.{at(event.site)}"
        return None

    def _too_many_bytes(self, events: Sequence[Event]) -> str | None:
        sent = sum(_sent(event) for event in events)
        if self.nbytes is None or sent <= self.nbytes + 0.5:
            return None
        return f"sends {sent:,.0f} bytes, and the budget is {self.nbytes:,.0f}.{_bill(events)}"

    def _wrong_peer(self, record: Trace, ranks: int) -> str | None:
        sends = [event for event in record.events if event.op == "send"]
        peers = {event.peer for event in sends}
        if self.peers is not None and len(peers) > self.peers:
            return f"sends to {len(peers)} different ranks, and may send to only {self.peers}.{_bill(sends)}"
        if self.shift is None:
            return None
        right = (record.rank + self.shift) % ranks
        for event in sends:
            if event.peer != right:
                problem = f"sends to rank {event.peer}, and may send only to rank {right}."
                if event.peer == (record.rank - self.shift) % ranks:
                    problem += " Your ring turns the other way."
                return problem + at(event.site)
        return None

    def _too_many_calls(self, events: Sequence[Event]) -> str | None:
        if self.calls is None or len(events) <= self.calls:
            return None
        return f"makes {len(events)} calls, and the budget is {self.calls}.{_bill(events)}"


def _sent(event: Event) -> float:
    if event.op in COLLECTIVES:
        return ring_cost(event.op, event.nbytes, len(event.group))[1]
    return 0 if event.op == "recv" else event.nbytes


def _bill(events: Sequence[Event]) -> str:
    """What each of the learner's lines sent. A call of the backward pass may belong to none."""
    by_line: dict[tuple[str, str], list[float]] = {}
    for event in events:
        if event.op != "recv":
            by_line.setdefault((event.op, event.site or "the backward pass"), []).append(_sent(event))
    rows = [f"{len(sent)} {op}, {sum(sent):,.0f} bytes, in {site}" for (op, site), sent in by_line.items()]
    return "".join(at(row) for row in rows)
