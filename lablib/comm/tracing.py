"""`trace()`: a record of every message that this rank takes part in."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..transport import tap, world
from ..transport.calls import Call


@dataclass
class Event:
    """One call. `nbytes` is the size of the tensor that this rank passed, not the traffic on the wire."""

    op: str
    nbytes: int
    group: tuple[int, ...]  # the world ranks that take part
    peer: int | None  # the destination, source or root, as a world rank
    payload: str  # "float32[2, 3]"
    site: str  # the line of user code that made the call
    start: float = field(repr=False)  # seconds since the epoch, so that ranks can be compared
    end: float = field(repr=False)
    shared_memory: bool = field(default=False, repr=False)  # it took the short cut, not gloo or NCCL

    @property
    def seconds(self) -> float:
        """From the call to its completion, waiting for peers included."""
        return self.end - self.start


@dataclass(eq=False)
class Trace:
    """The events of one rank, in the order in which it made the calls."""

    rank: int
    start: float
    end: float
    events: list[Event] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(event.op for event in self.events))

    @property
    def nbytes(self) -> int:
        return sum(event.nbytes for event in self.events)

    def __repr__(self) -> str:
        calls = ", ".join(f"{n} {op}" for op, n in self.counts.items())
        return f"Trace({calls or 'no calls'}; {self.nbytes:,} bytes)"


@contextmanager
def trace() -> Iterator[Trace]:
    """Record this rank's communication: lablib's, plain `torch.distributed` calls, DDP, FSDP and DTensor."""
    record = Trace(world.rank(), now := time.time(), now)

    def begin(call: Call) -> tap.Finish:
        now = time.time()
        group = tuple(sorted({call.rank, call.peer})) if call.is_p2p and call.peer is not None else call.group
        event = Event(call.op, call.nbytes, group, call.peer, call.payload, call.site, now, now)
        record.events.append(event)

        def finish(shared_memory: bool = False) -> None:
            if event.end == event.start:  # an asynchronous call reports twice: when done, and when awaited
                event.end, event.shared_memory = time.time(), shared_memory

        return finish

    tap.install()
    tap.listeners.append(begin)
    try:
        yield record
    finally:
        tap.listeners.remove(begin)
        record.end = time.time()
