"""A one-way stream of tensors between two ranks, whose sends wait only on NCCL."""

import functools
import itertools
import json
import math
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import nccl, shared, startup, tap, timing, world
from .calls import describe, new_call
from .groups import Group
from .observers import Observed, host_waits, unseen
from .tensors import plain
from .timing import Timer
from .torch_internals import eager

_HEADER = 512  # bytes
_TEXT = _HEADER - 8  # of those; the rest are the note, as a float64
# For each group, the largest packet of the last channel that used it. Both ends know it.
_largest: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


@dataclass
class _Packet(tap.OneCall):
    """What a rank that waits on the ring tells the guard."""

    op: str
    x: Tensor
    group: tuple[int, ...]
    peer: int


class Channel:
    """Both ends must open it at the same point. Messages arrive in order.

    A message is one packet: a header that describes its tensors, then their bytes. The receiver expects a packet
    as large as the largest so far. A larger one goes twice: first cut to that size, for its header, and then whole.
    Each direction has its own process group. NCCL promises progress to only one of a GPU's groups at a time, so
    there `sends_wait`, and the ranks must send and receive on all their channels in one agreed order.
    On one host, small packets go through a ring in shared memory, until the receiver falls a whole ring behind.
    """

    @eager
    def __init__(self, axis: Group, src: int, dst: int, device: torch.device) -> None:
        self._src = axis.ranks[src]
        self._dst = axis.ranks[dst]
        self._device = device
        startup.join()
        self._group = world.group_of((self._src, self._dst))
        self._size = _largest.get(self._group, _HEADER)
        self._needed = 0
        self._used_the_ring = False  # for the latest packet
        self._listening: tuple[Tensor, Any] | None = None
        with unseen:  # a pair's first channel makes its ring
            self._ring = shared.ring_of(self._src, self._dst) if device.type == "cpu" else None
        self.sends_wait = device.type == "cuda" and world.has_nccl(self._group)
        if device.type == "cuda":
            tap.install()
        if self.sends_wait:
            nccl.connect(self._group)

    @eager
    def send(
        self, tensors: Sequence[Tensor | None], note: Tensor | float | None = None, label: str = ""
    ) -> list[Any]:
        """Start sending, and return what to `wait()` on. `note` is a number that rides in the header."""
        with self._traced("send", self._dst, label, list(tensors)) as timers, unseen:
            handles = self._send(tensors, note)
        return [SimpleNamespace(wait=functools.partial(_wait_for, handles, timers))] if timers else handles

    @eager
    def recv(self, *, more: bool, label: str = "") -> tuple[list[Any], float | None]:
        """The next tensors, `requires_grad` included, and their note. `more` promises another message."""
        tensors: list[Tensor | None] = []
        observed = Observed()
        with self._traced("recv", self._src, label, tensors), unseen:
            arrived, note = self._recv(more)
            tensors += arrived
        host_waits()  # for the header
        return observed.deliver(tensors), note

    def expect_gradients_of(self, label: str) -> None:
        """The next message answers the one that this rank sent under `label`. Only a dry run needs to know."""

    def _traced(
        self, op: str, peer: int, label: str, tensors: list[Tensor | None]
    ) -> AbstractContextManager[list[Timer]]:
        return self._one_event(op, peer, label, tensors) if tap.is_traced() else nullcontext([])

    @contextmanager
    def _one_event(
        self, op: str, peer: int, label: str, tensors: list[Tensor | None]
    ) -> Iterator[list[Timer]]:
        """A trace shows the tensors, which a receiver knows only afterwards, and not the packets."""
        self._synchronize()
        start = time.time()
        timers: list[Timer] = []  # filled when the block ends
        with tap.untraced():
            yield timers
        self._synchronize()
        present = [tensor for tensor in tensors if tensor is not None]
        payload = ", ".join(describe(tensor.dtype, tensor.shape) for tensor in present)
        nbytes = sum(tensor.nbytes for tensor in present)
        call = new_call(op, (self._src, self._dst), "", payload, "", nbytes=nbytes, peer=peer, label=label)
        call = call._replace(buffered=op == "send" and not self.sends_wait)
        timers += tap.report(call, start, self._used_the_ring)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _send(self, tensors: Sequence[Tensor | None], note: Tensor | float | None) -> list[Any]:
        values = [None if t is None else plain(t) for t in tensors]
        described = [None if t is None else _describe(t) for t in tensors]
        link = tap.slow_link()
        due = link.book("send", sum(map(_nbytes, described)), 2) if link else 0
        text = json.dumps([note is not None, due, *described], separators=(",", ":")).encode()
        if len(text) > _TEXT:
            raise ValueError(f"{len(tensors)} tensors are too many for one message: join some (about 12 fit)")
        expected = self._size
        sizes = [expected, self._size] if self._grow(described) else [expected]
        packet = self._empty(self._size)
        # The host waits for no GPU here: neither to copy the header there, nor to read a note that is there.
        stays_there = isinstance(note, Tensor) and not note.is_cpu
        header = text.ljust(_TEXT) + struct.pack("d", 0 if stays_there or note is None else note)
        packet[:_HEADER].copy_(torch.frombuffer(bytearray(header), dtype=torch.uint8), non_blocking=True)
        if isinstance(note, Tensor) and stays_there:
            packet[_TEXT:_HEADER].view(torch.float64).copy_(note)
        for slot, tensor in zip(_slots(packet, described), values):
            if tensor is not None:
                slot.copy_(tensor.detach())
        handles = [self._start(packet[:size]) for size in sizes]
        if link:
            handles.append(SimpleNamespace(wait=functools.partial(link.sleep_until, due)))
        return handles

    def _recv(self, more: bool) -> tuple[list[Any], float | None]:
        packet = self._next()
        header = packet[:_HEADER].cpu().numpy().tobytes()
        has_note, due, *described = json.loads(header[:_TEXT])
        note = struct.unpack("d", header[_TEXT:])[0] if has_note else None
        if self._grow(described):
            packet = self._next()
        # Listen early, so that it arrives while we compute. On a GPU that would be a kernel that spins.
        if more and self._device.type == "cpu" and not self._ring_for(self._size):
            self._listening = self._listen()
        if tap.link:  # the sender has worked out when it arrives
            tap.link.sleep_until(due)
        slots = zip(_slots(packet, described), described)
        return [d and slot.detach().requires_grad_(bool(d[1])) for slot, d in slots], note

    def _ring_for(self, size: int) -> shared.Ring | None:
        return self._ring if size <= shared.LIMIT else None

    def _start(self, packet: Tensor) -> Any:
        ring = self._ring_for(packet.numel())
        self._used_the_ring = ring is not None
        if self.sends_wait:
            nccl.start([nccl.Message("send", packet, 1)], self._group).wait()
            return SimpleNamespace(wait=lambda: None)
        if ring is None:
            return dist.isend(packet, self._dst, self._group)
        full = ring.put(packet)
        if full:
            self._ring = None
        call = _Packet("send", packet, (self._src, self._dst), self._dst)
        return SimpleNamespace(wait=functools.partial(ring.wait_until_taken, ring.passed, call))

    def _next(self) -> Tensor:
        ring = self._ring_for(self._size)
        self._used_the_ring = ring is not None
        if ring is None:
            packet, handle = self._listening or self._listen()
            self._listening = None
            handle.wait()
            return packet
        packet = self._empty(self._size)
        full = ring.get(packet, _Packet("recv", packet, (self._src, self._dst), self._src))
        if full:
            self._ring = None
        return packet

    def _grow(self, described: list[Any]) -> bool:
        _largest[self._group] = self._needed = max(self._needed, _HEADER + sum(map(_room, described)))
        grown = self._needed > self._size
        self._size = max(self._size, self._needed)
        return grown

    def _listen(self) -> tuple[Tensor, Any]:
        packet = self._empty(self._size)
        if self.sends_wait:
            return packet, nccl.start([nccl.Message("recv", packet, 0)], self._group)
        return packet, dist.irecv(packet, self._src, self._group)

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _wait_for(handles: list[Any], timers: list[Timer]) -> None:
    with timing.waiting(timers):
        for handle in handles:
            handle.wait()


def _describe(x: Tensor) -> list[Any]:
    """As short as can be, since the header is small."""
    return [str(x.dtype).removeprefix("torch."), int(x.requires_grad), int(x.is_meta), *x.shape]


def _nbytes(described: Any) -> int:
    if described is None:
        return 0
    name, _, is_meta, *shape = described
    return 0 if is_meta else math.prod(shape) * getattr(torch, name).itemsize


def _room(described: Any) -> int:
    """Bytes for one tensor, rounded up so that the next one is aligned."""
    return -(-_nbytes(described) // 64) * 64


def _slots(packet: Tensor, described: list[Any]) -> Iterator[Any]:
    for d, start in zip(described, itertools.accumulate(map(_room, described), initial=_HEADER)):
        yield d and _slot(packet[start : start + _nbytes(d)], d)


def _slot(memory: Tensor, described: list[Any]) -> Tensor:
    name, _, is_meta, *shape = described
    dtype = getattr(torch, name)
    return torch.empty(shape, dtype=dtype, device="meta") if is_meta else memory.view(dtype).view(shape)
