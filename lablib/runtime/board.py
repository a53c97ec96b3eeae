"""A notice board that all ranks share: the calls that still lack a partner.

A rank posts each call before it makes it, and the last partner to arrive takes the entry down.
So the board is nearly always empty, and what stays on it explains a hang.
"""

import fcntl
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard

from ..transport.calls import Call

Entry = list[Call]  # calls that should pair up, at most one per rank


def channel(call: Call) -> tuple[object, ...]:
    """Calls on one channel pair up in the order in which each rank makes them."""
    if not call.is_p2p:
        return (call.group_name,)
    ends = (call.rank, call.peer) if call.op == "send" else (call.peer, call.rank)
    return (call.group_name, *ends, call.tag)


def missing(entry: Entry) -> set[int]:
    """The ranks that have yet to make their call."""
    first = entry[0]
    needed = {first.peer} if first.is_p2p and first.peer is not None else set(first.group)
    return needed - {call.rank for call in entry}


def is_open_ended(call: Call | None) -> TypeGuard[Call]:
    """A recv from any rank. Who sent is known only afterwards, so it is posted again then."""
    return call is not None and call.op == "recv" and call.peer is None


def has_sender(call: Call, entries: list[Entry]) -> bool:
    """Is anyone sending to this open-ended recv?"""
    channels = {channel(call._replace(peer=peer)) for peer in call.group}
    return any(entry[0].op == "send" and channel(entry[0]) in channels for entry in entries)


def disagreement(entry: Entry) -> str | None:
    """What the calls differ in, if anything."""
    first = entry[0]
    if not first.is_p2p:
        for what, field in ("kind", "op"), ("root rank", "peer"), ("reduction", "reduction"):
            if any(getattr(call, field) != getattr(first, field) for call in entry):
                return what
    if any(call.on_gpu != first.on_gpu for call in entry):
        return "device"
    written = {call.written for call in entry if call.written}
    if len(written) > 1 or any(call.terms != first.terms for call in entry):
        if first.op == "new_group":
            return "members"
        dtypes = {call.payload.split("[")[0] for call in entry}
        payloads = {call.payload for call in entry}
        return "dtype" if len(dtypes) > 1 else "shape" if len(payloads) > 1 else "arguments"
    for a in entry if first.sends else ():
        i = a.group.index(a.rank)
        if any(a.sends[b.group.index(b.rank)] != b.expects[i] for b in entry):
            return "split sizes"
    return None


def is_matched(entry: Entry) -> bool:
    return not missing(entry) and not disagreement(entry)


class Board:
    """A small file under a lock, in the cluster's private folder. The system frees a dead rank's lock."""

    def __init__(self, path: Path) -> None:
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._threads = threading.Lock()  # a file lock does not keep out our own threads

    def post(self, call: Call) -> Entry:
        """Put `call` up, and return its entry. One that it completes comes down."""
        with self._editing() as entries:
            for entry in entries:
                if channel(entry[0]) == channel(call) and all(other.rank != call.rank for other in entry):
                    entry.append(call)
                    if is_matched(entry):
                        entries.remove(entry)
                    return entry
            if missing([call]):
                entries.append([call])
            return [call]

    def withdraw(self, call: Call) -> None:
        with self._editing() as entries:
            entries.remove([call])

    def read(self) -> list[Entry]:
        with self._locked(fcntl.LOCK_SH):
            return self._read()

    def peek(self) -> list[Entry] | None:
        """All entries, or None if a rank is writing: the onlooker never waits for a rank."""
        try:
            with self._locked(fcntl.LOCK_SH | fcntl.LOCK_NB):
                return self._read()
        except (BlockingIOError, EOFError, pickle.UnpicklingError):  # the last two: it died while writing
            return None

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with self._threads:
            try:
                fcntl.flock(self._file, how)
                yield
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)

    @contextmanager
    def _editing(self) -> Iterator[list[Entry]]:
        with self._locked(fcntl.LOCK_EX):
            entries = self._read()
            yield entries
            data = pickle.dumps(entries)
            os.pwrite(self._file.fileno(), len(data).to_bytes(8) + data, 0)

    def _read(self) -> list[Entry]:
        length = int.from_bytes(os.pread(self._file.fileno(), 8, 0))
        return pickle.loads(os.pread(self._file.fileno(), length, 8)) if length else []
