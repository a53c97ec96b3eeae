"""Read the board and the ranks' reports, and say what went wrong in words that a learner can act on."""

import signal
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ..transport.calls import Call
from ..transport.world import name_ranks
from .board import Entry, disagreement, has_sender, is_open_ended, missing
from .errors import DeadlockError, RankError, WholeTraceback
from .guard import Status
from .notebook import in_notebook
from .output import fold
from .worker import Reply

_SETTLED = 0.3  # seconds in a known call before we call it waiting
_SETTLED_UNSEEN = 2.0  # the same for a wait in C++, which we can only infer

_ADVICE = {
    "kind": "Ranks pair their calls by order alone, so each must make the same calls in the same order.",
    "shape": "Give each rank's tensor the same shape. comm.all_gather also takes unequal lengths along `dim`.",
    "dtype": "Convert the tensors to one dtype first.",
    "device": "Put every rank's tensor on device(), or every rank's on the CPU.",
    "root rank": "Every rank must name the same root, the root itself included.",
    "reduction": "Every rank must pass the same `op`.",
    "split sizes": "What rank i sends to rank j must be as large as what j expects from i.",
    "members": "Every rank must call new_group for every group, member or not, in the same order.",
    "arguments": "Every rank must call the same function (comm's or torch's, not a mix), with the same sizes.",
}


@dataclass
class Scene:
    """One moment of a job. The board must be read after the reports, or a match could be missed."""

    size: int
    chosen: Collection[int]  # the ranks that were given the job
    running: Mapping[int, Status]
    entries: list[Entry]

    def pending(self, rank: int) -> Call | None:
        """The call without a partner that `rank` is stuck in."""
        status = self.running[rank]
        if status.looked:
            return status.call if status.waited >= _SETTLED else None
        calls = [call for entry in self.entries for call in entry if call.rank == rank]
        if status.call is None:
            return calls[0] if calls and status.waited >= _SETTLED_UNSEEN else None
        if is_open_ended(status.call) and has_sender(status.call, self.entries):
            return None
        return status.call if status.waited >= _SETTLED and status.call.id in {c.id for c in calls} else None

    def with_sleepers(self) -> "Scene":
        """As if the calls that wait in shared memory were on the board, each beside its partners."""
        entries = [list(entry) for entry in self.entries]
        for call in (status.call for status in self.running.values() if status.looked and status.call):
            call = call._replace(terms=f"shared {call.terms}")
            for entry in [] if call.is_p2p else entries:
                if entry[0].group == call.group and not entry[0].is_p2p and call.rank in missing(entry):
                    entry.append(call)
                    break
            else:
                entries.append([call])
        return replace(self, entries=entries)

    def clash(self) -> Entry | None:
        clashes = [entry for entry in self.entries if disagreement(entry)]
        return min(clashes, key=lambda entry: min(call.id for call in entry), default=None)

    def line(self, rank: int) -> str:
        if rank not in self.running:
            return f"rank {rank} {'has finished' if rank in self.chosen else 'did not run this cell'}"
        status = self.running[rank]
        call = self.pending(rank) or status.call
        doing = f"waits in {call}" if call else "is stopped" if status.stopped else "is still working"
        return "\n      ".join([f"rank {rank} {doing}", *_lines(status)])

    def report(self, headline: str, advice: str) -> str:
        return "\n".join([headline, *(f"  {self.line(rank)}" for rank in range(self.size)), advice])


class Standstill:
    """Are the ranks stuck for good? A report from shared memory may be older than the message that ends the wait.

    So once all seem stuck, each of those ranks must look once more, and still find nothing.
    """

    def __init__(self) -> None:
        self._calls: list[Call | None] | None = None
        self._since = 0.0

    def holds(self, scene: Scene) -> bool:
        calls = [scene.pending(rank) for rank in scene.running]
        if calls != self._calls:
            self._calls, self._since = calls, time.monotonic()
        return all(calls) and all(s.looked > self._since for s in scene.running.values() if s.looked)


def deadlock(scene: Scene) -> DeadlockError:
    scene = scene.with_sleepers()
    clash = scene.clash()
    if clash:
        return mismatch(scene, clash)
    headline = "every rank waits or has finished, and the pending calls cannot match."
    advice = f"Likely cause: {_cause(scene)}"
    if any(status.wrapped for status in scene.running.values()):
        advice += "\nA DDP or FSDP module that is stopped in mid-step cannot go on: wrap a fresh model."
    return DeadlockError(scene.report(headline, advice))


def _cause(scene: Scene) -> str:
    calls = [call for rank in sorted(scene.running) if (call := scene.pending(rank))]
    ids = {call.id for call in calls}
    wanted = {rank for entry in scene.entries if any(c.id in ids for c in entry) for rank in missing(entry)}
    ops = {call.op for call in calls}
    absent = wanted - set(scene.chosen)
    if absent:
        return f"the call needs {name_ranks(absent)}, which this cell left out. Run it on all of its ranks."
    for a in calls:
        if a.op == "send" and any(b.op == "recv" and (b.rank, b.peer) == (a.peer, a.rank) for b in calls):
            return "a send and its recv use different tags or groups. They must use the same."
    gone = wanted - set(scene.running)
    if gone:
        if ops == {"new_group"}:
            return f"{name_ranks(gone)} skipped new_group. {_ADVICE['members']}"
        return (
            f"{name_ranks(gone)} never made the matching call. "
            "Look for an `if` on the rank, a wrong peer, or a loop that is shorter on some ranks."
        )
    if ops == {"send"}:
        return (
            "each rank sends first, and a send waits for its recv. "
            "Let one side receive first, or do both at once with comm.send_recv or dist.isend."
        )
    if ops == {"recv"}:
        return "each rank receives first, so nobody sends. Let one side send first, or use comm.send_recv."
    return "the ranks make their calls in different orders, so each waits for one that its peer makes later."


def mismatch(scene: Scene, entry: Entry) -> DeadlockError:
    what = disagreement(entry) or ""
    lines = {rank: scene.line(rank) for rank in missing(entry)}
    for call in entry:
        sizes = f", sending {list(call.sends)} and expecting {list(call.expects)} elements"
        text = f"rank {call.rank} called {call}{sizes if what == 'split sizes' else ''}"
        if what == "device":
            text += " on its GPU" if call.on_gpu else " on the CPU"
        site = call.site or "".join(scene.running.get(call.rank, Status()).lines[:1])
        lines[call.rank] = f"{text}\n      {site}".rstrip()
    advice = _ADVICE[what]
    if entry[0].is_p2p and what != "device":
        advice = "The receiver's tensor must have the sender's shape and dtype."
    body = "".join(f"  {line}\n" for _, line in sorted(lines.items()))
    return DeadlockError(f"the ranks' calls disagree in {what}, so they cannot match.\n{body}{advice}")


def overdue(scene: Scene, timeout: float) -> RankError | None:
    """A slow rank is no deadlock, but its peers do not wait for ever."""
    stopped = [rank for rank, status in scene.running.items() if status.stopped]
    posted = {call.rank for entry in scene.entries for call in entry}
    waits = {r: s.waited if s.call else s.still if r in posted else 0 for r, s in scene.running.items()}
    if max(*waits.values(), *(status.stopped for status in scene.running.values())) <= timeout:
        return None
    if stopped:
        headline = (
            f"{name_ranks(stopped)} was stopped by a signal, and the timeout of {timeout:g} s has passed."
        )
        return RankError(stopped[0], scene.report(headline, "It has been woken, and the job cancelled."))
    late = [rank for rank, seconds in waits.items() if seconds]
    slow = [rank for rank in scene.running if rank not in late] or late
    headline = f"{name_ranks(late)} waited up to {timeout:g} s for {name_ranks(slow)}."
    return RankError(
        min(slow), scene.report(headline, "If the work is just slow, raise Cluster(timeout=...).")
    )


def left_pending(before: list[Entry], after: list[Entry]) -> str:
    """A job may leave a call for a later job to match, but it is usually a slip, and a hard one to find."""
    old = {call.id for entry in before for call in entry}
    calls = sorted(call for entry in after for call in entry if call.id not in old)
    lines = [f"  rank {call.rank}: {call}, at {call.site}" for call in calls[:8]]
    headline = (
        f"{len(calls)} call(s) have no partner yet, and will pair with the next calls that the peers make:"
    )
    return "\n".join([headline, *lines]) if calls else ""


def failure(replies: Mapping[int, Reply]) -> RankError:
    """The first exception. Ranks that raised the very same one are named together, in rank order."""
    first = min(replies.values(), key=lambda reply: reply.time)
    same = sorted(rank for rank, reply in replies.items() if reply.error == first.error)
    error = RankError(same[0], f"{name_ranks(same)} raised an exception.\n{first.error}")
    error._missing = first.missing
    if first.whole_error not in ("", first.error):
        error.__cause__ = WholeTraceback(f"on rank {same[0]}:\n{first.whole_error}")
    return error


def interruption(chosen: Collection[int], running: Mapping[int, Status]) -> str:
    """Where the ranks were when their owner was interrupted. Those that were at one place share a line."""
    places = dict.fromkeys(chosen, "finished")
    for rank, status in running.items():
        doing = f"waiting in {status.call}" if status.call else "working"
        places[rank] = "\n      ".join([doing, *_lines(status)])
    lines = [f"  {name_ranks(ranks)}: {place}" for ranks, place in fold(places)]
    return "\n".join(["the ranks were interrupted here:", *lines])


def still_kept(size: int, lost: int) -> list[str]:
    if lost == size:
        return []
    whose = "The other ranks'" if lost else "Their"
    return [f"{whose} variables are kept, with any changes made so far. You can go on, or run this again."]


def closed(size: int, superseded: bool) -> str:
    if superseded:
        return (
            "this cluster is closed, because its cell was run again and made a new one. Use that one: "
            "run the cells from there down to this one, so that they take it up and give it its variables."
        )
    if in_notebook():
        return (
            "this cluster is closed, and its ranks' variables are gone. Run the cell that started it again, "
            "and then the cells from there down to this one, except any that closes it."
        )
    return (
        "this cluster is closed, and its ranks' variables are gone. Use it before close() or inside its "
        f"`with` block; or start another with Cluster({size}), and make or send the variables again."
    )


def _lines(status: Status) -> list[str]:
    """The user's innermost line, and the cell's line that led to it."""
    lines = list(status.lines[:1])
    if status.lines[1:] and status.lines[-1].startswith("cell"):
        lines.append(f"called from {status.lines[-1]}")
    return lines


def how_it_died(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    hint = " (the system does that when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
