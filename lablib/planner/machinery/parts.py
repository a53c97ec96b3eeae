"""A trace cut into a model's parts, such as its embedding, a layer and its head, with what each holds and sends."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...comm import Event, Mesh, Trace
from ...comm.mesh import ROLES
from ...comm.ops import Allocation, Message, Op, Operation, Release, Wait


class Boundary(NamedTuple):
    """Among a trace's operations: those that follow belong to this part."""

    part: str
    backward: bool = False


@dataclass(eq=False)
class Part:
    """One rank's work on one microbatch, in one part of a model. Memory is in bytes."""

    mesh: Mesh  # on which it was recorded
    events: list[Event]  # of the whole trace
    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)
    output: int = 0
    kept: int = 0  # from the forward pass until its own backward pass
    # The most that memory rises above where it stood when the pass through this part began.
    forward_rise: int = 0
    backward_rise: int = 0

    @functools.cached_property
    def flops(self) -> int:
        """Going forward."""
        return sum(op.flops for op in self.forward if type(op) is Operation)

    @functools.cached_property
    def recomputed(self) -> int:
        """What it saves only during its backward pass."""
        return sum(op.nbytes for op in self.backward if type(op) is Allocation and op.kind == "activations")

    @functools.cached_property
    def nbytes(self) -> Counter[str]:
        """Passed to calls, by axis."""
        sent: Counter[str] = Counter()
        for op in self.forward + self.backward:
            if type(op) is Message and self.events[op.event].op != "recv":
                sent[axis_of(self.events[op.event].group, self.mesh)] += self.events[op.event].nbytes
        return sent

    def trace_on(self, mesh: Mesh, ranks: Sequence[int]) -> Trace:
        """As rank 0 of a larger mesh would record it, standing for the other `ranks`."""
        moved = _moved(self.mesh, mesh)
        places: dict[int, int] = {}
        events: list[Event] = []
        ops: list[Op] = []
        for op in self.forward + self.backward:
            if type(op) is Message:
                event = self.events[op.event]
                places[op.event] = len(events)
                group = tuple(moved[rank] for rank in event.group)
                peer = None if event.peer is None else moved[event.peer]
                ops.append(Message(len(events)))
                events.append(dataclasses.replace(event, group=group, peer=peer))
            elif type(op) is not Wait:
                ops.append(op)
            elif op.event in places:
                ops.append(Wait(places[op.event]))
        others = tuple(sorted({*ranks, *moved} - {0}))
        return Trace(0, 0, 0, events, ops=ops, held=[Allocation(-1, 0, "weights", "")], stands_for=others)


def cut_into_parts(trace: Trace, mesh: Mesh, first: str) -> dict[str, Part]:
    """`first` names what comes before any `Boundary`."""
    parts: dict[str, Part] = {}
    sizes = {allocation.storage: allocation.nbytes for allocation in trace.held}
    made_by: dict[int, Part] = {}  # of what the forward pass has left
    rise = 0
    for op in [Boundary(first), *trace.ops]:
        if isinstance(op, Boundary):
            part = parts.setdefault(op.part, Part(mesh, trace.events))
            backward = op.backward
            rise = 0
            continue
        (part.backward if backward else part.forward).append(op)
        if type(op) is Allocation:
            sizes[op.storage] = op.nbytes
            rise += op.nbytes
            if backward:
                part.backward_rise = max(part.backward_rise, rise)
            else:
                part.forward_rise = max(part.forward_rise, rise)
                made_by[op.storage] = part
        elif type(op) is Release:
            rise -= sizes[op.storage]
            if made_by.pop(op.storage, None) and backward:  # so a part's input counts as its own
                part.kept += sizes[op.storage]
    for storage, part in made_by.items():
        part.kept += sizes[storage]
    return parts


@functools.lru_cache(maxsize=1024)
def axis_of(group: tuple[int, ...], mesh: Mesh) -> str:
    """The outermost axis along which these ranks differ."""
    positions = zip(*(mesh.coords(rank) for rank in group))
    return next((name for name, each in zip(mesh.names or (), positions) if len(set(each)) > 1), "tp")


@functools.lru_cache(maxsize=256)
def _moved(small: Mesh, mesh: Mesh) -> tuple[int, ...]:
    """For each rank of the small mesh, the one at the same position in the first stage of the first replica."""
    return mesh[tuple(name for name in ROLES if name in (small.names or ()))].ranks_of(0)
