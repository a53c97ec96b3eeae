"""Which calls of different traces are one and the same, and the traces that `replay` refuses.

Ranks make a group's collectives in the same order, and a pair's messages arrive in the order in which they were
sent. So the n-th here is the n-th there. In a dry run, a group goes by the traces that stand for its members.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...comm import Event, Trace
from ...comm.ops import Message, Wait
from ...transport.world import name_ranks
from ..hardware import Hardware
from ..levels import seconds_by_level
from .spreads import Spread, widest_spread


@dataclass(eq=False, slots=True)
class Call:
    """One collective, or one send with its recv. Traces go by their place in the list."""

    parties: frozenset[int]
    spread: Spread
    turn: int = 0  # how many calls a sender made before it, so that a tie goes to the earlier one
    events: dict[int, Event] = field(default_factory=dict)  # as each trace has it
    senders: list[int] = field(default_factory=list)
    is_received: bool = False
    needs_receiver: bool = False  # a plain send waits for its recv, and an asynchronous one is buffered
    seconds: dict[str, float] = field(default_factory=dict)  # on each level of links
    missing: int = 0  # ranks that it needs, and that have not come yet
    ready: float = 0.0  # when the last one came
    end: float | None = None

    def __lt__(self, other: "Call") -> bool:
        return (self.ready, self.turn) < (other.ready, other.turn)


def check_traces(traces: Any) -> list[Trace]:
    """The traces, by rank."""
    if isinstance(traces, Trace):
        traces = [traces]
    if not (isinstance(traces, Sequence) and traces and all(isinstance(each, Trace) for each in traces)):
        raise ValueError(
            f"replay takes a Trace or a list of them, not {repr(traces)[:80]}: "
            "have each rank return the `t` of its `with trace(ops=True) as t`"
        )
    nothing_recorded = not any(trace.ops or trace.held for trace in traces)
    for trace in traces:
        if nothing_recorded or (trace.events and not trace.ops):
            raise ValueError(
                f"the trace of rank {trace.rank} has no operations: record it with trace(ops=True)"
            )
    ranks = Counter(rank for trace in traces for rank in (trace.rank, *trace.stands_for))
    twice = [rank for rank, count in ranks.items() if count > 1]
    if twice:
        raise ValueError(
            f"rank {min(twice)} has more than one trace: pass those of one step, one for each rank"
        )
    return sorted(traces, key=lambda trace: trace.rank)


def match_calls(traces: Sequence[Trace], hardware: Hardware) -> list[list[Call]]:
    """For each trace, the call of each of its `Message`s, in order and with its price."""
    places = {rank: place for place, trace in enumerate(traces) for rank in (trace.rank, *trace.stands_for)}
    streams: dict[Hashable, list[Call]] = defaultdict(list)
    by_trace = [_enter(trace, places, streams, hardware.per_server) for trace in traces]
    price = functools.cache(functools.partial(_price, hardware))
    for call in itertools.chain(*streams.values()):
        _check_complete(call, traces)
        nbytes = max([event.nbytes for event in call.events.values()])  # uneven blocks wait for the largest
        sent = call.events[call.senders[0]]
        call.seconds = price(sent.op, nbytes, call.spread.group, sent.shared_memory)
        call.missing = len(call.senders) + call.needs_receiver
    return by_trace


def _price(
    hardware: Hardware, op: str, nbytes: int, group: Sequence[int], shared_memory: bool
) -> dict[str, float]:
    if shared_memory and hardware.shared_memory:
        hardware = replace(hardware, inside=hardware.shared_memory)
    return seconds_by_level(op, nbytes, group, hardware)


def _enter(
    trace: Trace, places: dict[int, int], streams: dict[Hashable, list[Call]], per_server: int
) -> list[Call]:
    """Add one trace's part to each of its calls."""
    place = places[trace.rank]
    made: Counter[tuple[Hashable, bool]] = Counter()
    known: dict[Hashable, tuple[Hashable, frozenset[int], Spread]] = {}
    own = []
    events = _events_started(trace)
    for turn, event in enumerate(events):
        terms = event.op, event.peer, event.group
        if terms not in known:
            known[terms] = (
                *_stream_of(event, trace.rank, places),
                widest_spread(event, trace, places, per_server),
            )
        stream, parties, spread = known[terms]
        receives = event.op == "recv"
        if made[stream, receives] == len(streams[stream]):
            streams[stream].append(Call(parties, spread))
        call = streams[stream][made[stream, receives]]
        made[stream, receives] += 1
        call.spread = max(call.spread, spread)
        if receives:
            call.is_received = True
            call.events.setdefault(place, event)
        else:
            call.events[place] = event
            call.senders.append(place)
            call.turn = max(call.turn, turn)
        if event.op == "send" and not event.asynchronous and len(parties) == 2:
            call.needs_receiver = not _is_send_recv(events[turn : turn + 2])
        own.append(call)
    return own


def _is_send_recv(events: list[Event]) -> bool:
    """A trace has it as two calls from one line. Its send must not hold up its recv."""
    return [event.op for event in events] == ["send", "recv"] and events[0].site == events[1].site


def _events_started(trace: Trace) -> list[Event]:
    events = []
    started = set()
    for op in [op for op in trace.ops if type(op) is Message or type(op) is Wait]:
        if type(op) is Message and 0 <= op.event < len(trace.events):
            started.add(op.event)
            events.append(trace.events[op.event])
        elif op.event not in started:
            raise ValueError(
                f"the trace of rank {trace.rank} has {op} for a call that it did not start: "
                "start each call, and wait for it, inside the `with trace(ops=True)` block"
            )
    return events


def _stream_of(event: Event, rank: int, places: dict[int, int]) -> tuple[Hashable, frozenset[int]]:
    """What a call shares with all that must keep their order with it, and the traces that take part."""
    absent = [member for member in event.group if member not in places]
    if absent:
        raise ValueError(
            f"rank {rank} calls {describe_call(event)}, but there is no trace of {name_ranks(absent)}: "
            "pass every rank's, as cluster.run or dry_run returns them"
        )
    if event.op not in ("send", "recv"):
        parties = frozenset(places[member] for member in (rank, *event.group))
        return parties, parties
    if event.peer not in places:
        raise ValueError(f"rank {rank} calls {describe_call(event)} with no known peer: give it a source")
    pair = places[rank], places[event.peer]
    return (pair if event.op == "send" else pair[::-1]), frozenset(pair)


def _check_complete(call: Call, traces: Sequence[Trace]) -> None:
    place, event = next(iter(call.events.items()))
    if event.op in ("send", "recv"):
        if call.senders and call.is_received:
            return
        absent = [event.peer or 0]
    else:
        for other_place, other in call.events.items():
            if other.op != event.op:
                raise ValueError(
                    f"these traces would deadlock: rank {traces[place].rank} calls {describe_call(event)}, "
                    f"where rank {traces[other_place].rank} calls {describe_call(other)}"
                )
        if len(call.events) == len(call.parties):
            return
        absent = sorted(traces[party].rank for party in call.parties - call.events.keys())
    raise ValueError(
        f"these traces would deadlock: rank {traces[place].rank} calls {describe_call(event)}, and no call of "
        f"{name_ranks(absent)} matches it. Trace the same step on every rank"
    )


def refuse_deadlock(awaited: Sequence[tuple[Trace, Call | None]]) -> None:
    """No call is ready any more, so a rank that still waits will wait for ever."""
    stuck = (
        f"rank {trace.rank} waits in {describe_call(call.events[place])}"
        for place, (trace, call) in enumerate(awaited)
        if call
    )
    first_few = list(itertools.islice(stuck, 4))
    if first_few:
        raise ValueError(f"these traces would deadlock: {'; '.join(first_few)}. Make the calls in one order")


def describe_call(event: Event) -> str:
    whom = f"over {name_ranks(event.group)}"
    if event.op in ("send", "recv") and event.peer is not None:
        whom = f"{'to' if event.op == 'send' else 'from'} rank {event.peer}"
    where = f" at {event.site}" if event.site else ""
    return f"{event.op}({event.payload}) {whom}{where}"
