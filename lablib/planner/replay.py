"""`replay`: the work in some traces, timed as other hardware would do it.

Each rank has three clocks. Its host launches one operation after another, and does not wait for them. Its device
runs each once it has been launched. Its links carry one call at a time, once the ranks in it are ready. Overlap,
bubbles, stragglers and being bound by launches all follow from those three rules.
"""

import functools
import heapq
from collections.abc import Iterator, Sequence

from ..comm import Event, Trace
from ..comm.ops import Allocation, Message, Operation, Synchronize, Wait
from .hardware import LARGE_BLOCK, Hardware, find_hardware
from .machinery.matching import Call, check_traces, match_calls, refuse_deadlock
from .replayed import Replay, Timeline


def replay(traces: Trace | Sequence[Trace], hardware: str | Hardware = "H100") -> Replay:
    """Model how `hardware` would run `traces`: those of every rank from `trace(ops=True)`, or of a dry run."""
    machine = find_hardware(hardware)
    traces = check_traces(traces)
    calls = match_calls(traces, machine)
    timelines = Simulator(traces, calls, machine).run()
    return Replay(machine, timelines)


class Simulator:
    """Runs each rank until it must wait for a call. Then the links carry the earliest call that is ready."""

    def __init__(self, traces: Sequence[Trace], calls: Sequence[list[Call]], hardware: Hardware) -> None:
        self.ready: list[Call] = []  # a heap, with the earliest on top
        self.ranks = [Rank(trace, own, hardware, self.ready) for trace, own in zip(traces, calls)]

    def run(self) -> list[Timeline]:
        for rank in self.ranks:
            rank.resume()
        while self.ready:
            call = heapq.heappop(self.ready)
            self.carry(call)
            for index in call.events:
                if self.ranks[index].awaited is call:
                    self.ranks[index].resume()
        refuse_deadlock([(rank.timeline.trace, rank.awaited) for rank in self.ranks])
        return [rank.timeline for rank in self.ranks]

    def carry(self, call: Call) -> None:
        """Inside the servers, and then between them. Each level waits until all senders' links are free."""
        now = call.ready
        for level, seconds in call.seconds.items():
            links = {index: self.ranks[index].timeline.links[level] for index in call.senders}
            start = max(now, *(link.end for link in links.values()))
            now = start + seconds
            for index, link in links.items():
                link.add(start, now, call.events[index])
        call.end = now


class Rank:
    """One rank's host and device, as they work through its trace."""

    def __init__(self, trace: Trace, calls: list[Call], hardware: Hardware, ready: list[Call]) -> None:
        self.hardware = hardware
        kernel = functools.partial(cpu_kernel, hardware) if hardware.synchronous else hardware.kernel
        self.kernel = functools.cache(kernel)  # each microbatch repeats the same operations
        self.ready = ready
        self.host = 0.0  # when the host can launch again
        self.device = 0.0  # when the device has done all that it was given
        self.timeline = Timeline(trace)
        self.awaited: Call | None = None
        self.program = self.work_through(trace, iter(calls))

    def resume(self) -> None:
        self.awaited = next(self.program, None)

    def work_through(self, trace: Trace, calls: Iterator[Call]) -> Iterator[Call]:
        """It pauses at each call whose end it needs, and does not know yet."""
        started: dict[int, Call] = {}
        for op in trace.ops:
            if type(op) is Operation:
                self.launch(op)
                self.compute(op)
            elif type(op) is Message:
                event = trace.events[op.event]
                started[op.event] = next(calls)
                self.launch(op)
                self.join(started[op.event], event)
                if not event.asynchronous:
                    yield from self.wait(started[op.event], event)
            elif type(op) is Wait:
                yield from self.wait(started[op.event], trace.events[op.event])
            elif type(op) is Synchronize:
                self.timeline.synchronizations.add(self.host, self.device, op)
                self.host = self.device
            else:  # an allocation or a release
                self.timeline.memory_times.append(self.device)
                if self.hardware.paging and type(op) is Allocation and op.nbytes >= LARGE_BLOCK:
                    self.touch_pages(op)
        self.timeline.end = self.device

    def launch(self, op: Operation | Message) -> None:
        """The host hands the device its next piece of work. A device that has run out waits for it."""
        start = self.device if self.hardware.synchronous else self.host
        self.host = start + self.hardware.launch
        self.timeline.host.add(start, self.host, op)
        if self.device < self.host:
            self.timeline.times["launches"] += self.host - self.device
            self.device = self.host

    def compute(self, op: Operation) -> None:
        seconds, bound = self.kernel(op)
        self.timeline.device.add(self.device, self.device + seconds, op)
        self.timeline.times[bound] += seconds
        self.device += seconds

    def touch_pages(self, op: Allocation) -> None:
        """A GPU's allocator reuses what was freed. A CPU gets each large tensor from the system, page by page."""
        seconds = op.nbytes * self.hardware.paging
        self.timeline.paging.add(self.device, self.device + seconds, op)
        self.timeline.times["memory"] += seconds
        self.device += seconds

    def join(self, call: Call, event: Event) -> None:
        """A tensor can leave once the device has computed it. The last rank to come makes the call ready."""
        if event.op == "recv" and not call.needs_receiver:
            return
        call.ready = max(call.ready, self.device)
        call.missing -= 1
        if call.missing == 0:
            heapq.heappush(self.ready, call)
        # A CPU moves the bytes itself, so there a message cannot hide behind arithmetic.
        if self.hardware.synchronous and event.asynchronous and event.op != "recv":
            seconds = sum(call.seconds.values())
            self.timeline.stalls.add(self.device, self.device + seconds, event)
            self.timeline.times["messages"] += seconds
            self.device += seconds

    def wait(self, call: Call, event: Event) -> Iterator[Call]:
        """The device idles: first until the other ranks have come, and then while the bytes travel."""
        if call.end is None:
            yield call
        assert call.end is not None
        if call.end <= self.device:
            return
        all_came = max(self.device, call.ready)
        self.timeline.times["waiting"] += all_came - self.device
        self.timeline.times["messages"] += call.end - all_came
        self.timeline.lateness.add(self.device, all_came, event)
        self.timeline.stalls.add(self.device, call.end, event)
        self.device = call.end


def cpu_kernel(hardware: Hardware, op: Operation) -> tuple[float, str]:
    """A CPU's core spends its time waiting for bytes to reach its cache."""
    if op.name.endswith("_") and op.name != "copy_":  # in place, it writes to what it has just fetched
        op = op._replace(read=max(op.read, op.written), written=0)
    seconds, bound = hardware.kernel(op)
    if bound == "arithmetic":  # it first copies a product's operands into blocks that fit
        seconds += hardware.seconds(0, op.read + op.written)
    return seconds, bound
