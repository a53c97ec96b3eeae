"""From recorded parts to seconds: replay each part once, add up a stage's, and put the stages in a pipeline."""

import functools
from collections.abc import Iterable, Sequence

from ..comm import Mesh
from .hardware import Hardware
from .machinery.parts import Part, axis_of
from .machinery.spreads import Placing, placing_of
from .replay import replay

FORWARD_SHARE = 1 / 3  # of a microbatch's time. The backward pass has twice the arithmetic

Seconds = dict[str, float]  # by cause: "kernels", "launches", or the axis of a message


def pass_seconds(parts: Iterable[tuple[Part, int]], hardware: Hardware, mesh: Mesh) -> Seconds:
    """A microbatch in these parts, each run so many times. The host runs ahead, so the slower of the two decides."""
    placing = placing_of(mesh, hardware.per_server)
    seconds: Seconds = {}
    for part, count in parts:
        for cause, each in _replayed(part, hardware, placing).items():
            seconds[cause] = seconds.get(cause, 0) + count * each
    host = seconds.pop("host")
    seconds["launches"] = max(0, host - sum(seconds.values()))
    return seconds


@functools.lru_cache(maxsize=4096)  # most meshes share their parts
def _replayed(part: Part, hardware: Hardware, placing: Placing) -> Seconds:
    (timeline,) = replay(part.trace_on(*placing), hardware).timelines
    seconds = {"host": timeline.host.end, "kernels": timeline.times["arithmetic"] + timeline.times["memory"]}
    stalls = timeline.stalls
    for start, end, event in zip(stalls.starts, stalls.ends, stalls.items):
        axis = axis_of(event.group, placing.mesh)
        seconds[axis] = seconds.get(axis, 0) + end - start
    return seconds


def send_seconds(nbytes: int, source: int, destination: int, hardware: Hardware, mesh: Mesh) -> float:
    """One message between two positions along "pp"."""
    if nbytes == 0 or source == destination:
        return 0
    stage_size = mesh["cp", "tp"].size
    first = min(source, destination) * stage_size
    last = (max(source, destination) + 1) * stage_size - 1
    same_server = first // hardware.per_server == last // hardware.per_server
    return hardware.transfer("inside" if same_server else "between", 1, nbytes)


def pipeline_seconds(
    work: Sequence[float], sends: Sequence[float], microbatches: int, chunks: int = 1
) -> float:
    """A step under 1F1B, given each rank's seconds of `work` and of `sends` for one microbatch.

    With equal ranks, it is (chunks * microbatches + ranks - 1) turns of work / chunks.
    """
    ranks = len(work)
    if chunks == 1:  # no rank has anything else to do while a message travels
        turn = [own + sent for own, sent in zip(work, sends)]
        filling = 0.0
    else:  # the other chunks hide the messages, once the pipeline is full
        turn = [max(own, sent) / chunks for own, sent in zip(work, sends)]
        filling = sum(sends)
    # Microbatches go round in groups of `ranks`. A last group that is too small leaves turns unused.
    unused = (chunks - 1) * (-microbatches % ranks)
    turns = chunks * microbatches + unused

    # Any rank may set the pace. It waits for those before it, takes its turns, and may wait for those after it.
    ends = []
    before = 0.0
    after = sum(turn)
    for rank, own in enumerate(turn):
        after -= own
        warmup = min(ranks - rank, turns) - 1  # the passes that it can do meanwhile
        idle = max(0, after - warmup * own * FORWARD_SHARE)  # until the first gradient comes back
        if turns > warmup + 1:
            idle += max(0, after - warmup * own * (1 - FORWARD_SHARE))  # and until the last does
        ends.append(before + turns * own + idle)
        before += own
    return filling + max(ends)


def divide_up(count: int, parts: int) -> int:
    """The quotient, rounded up. It is exact for counts too large for a float."""
    return (count + parts - 1) // parts
