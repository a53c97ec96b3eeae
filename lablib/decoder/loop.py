"""The decode loop. Prefill takes the prompts through the model, and then each decode step adds a token to every row."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import comm
from ..sharding.layout import even_sizes
from .cache import Cache
from .model import Model
from .search import Chooser, Search
from .step import Step

CHUNK = 256  # tokens per prefill step: enough to keep the arithmetic busy, and it bounds the buffers


@dataclass
class Microbatch:
    """Some searches that go through the stages together."""

    searches: list[Search]
    decode_step: Step | None = None


class Work(NamedTuple):
    """A step, and the tokens to run it on."""

    step: Step
    ids: Sequence[int]
    rows: Sequence[int]
    positions: Sequence[int]
    searches: Sequence[Search] = ()  # those that wait for its logits
    then_decode: Microbatch | None = None  # once this has left the last stage, queue that one's next step


def generate(
    model: Model, cache: Cache, searches: Sequence[Search], microbatches: list[Microbatch]
) -> Iterator[Search]:
    """Run every search to its end, and yield each one whenever it has grown by a token."""
    first_row = dict(zip(searches, cache.first_rows))
    chooser = Chooser(model.mesh, model.kernels)
    queue: deque[Work] = deque()
    for microbatch in microbatches:
        queue.extend(prefill(model, cache, microbatch, first_row))
    # The decode loop: its last line refills `queue`, which `through_the_stages` is still reading.
    for work, logits in through_the_stages(model, queue):
        for search, candidates in zip(work.searches, chooser.choose(work.searches, logits)):
            parents = search.advance(candidates)
            if search.need.beams > 1 and not search.done:  # each beam takes its parent's slots
                cache.inherit(first_row[search], parents, search.length - 1)
            yield search
        if work.then_decode is not None:
            queue.extend(decode(model, cache, work.then_decode, first_row))


def prefill(model: Model, cache: Cache, microbatch: Microbatch, first_row: dict[Search, int]) -> list[Work]:
    """The work that fills the cache with a microbatch's prompts, and gives the logits after each one's last token."""
    prompts = {first_row[search]: search.prompt for search in microbatch.searches}
    search_in_row = {first_row[search]: search for search in microbatch.searches}
    steps: dict[tuple[int, tuple[int, ...]], Step] = {}
    works = []
    for ids, rows, positions in _chunks(prompts):
        last_tokens = tuple(i for i, row in enumerate(rows) if positions[i] == len(prompts[row]) - 1)
        shape = (len(ids), last_tokens)
        if shape not in steps:  # chunks of the same shape share a step
            steps[shape] = Step(model, cache, len(ids), wanted=last_tokens)
        waiting = [search_in_row[rows[i]] for i in last_tokens]
        works.append(Work(steps[shape], ids, rows, positions, waiting))
    works[-1] = works[-1]._replace(then_decode=microbatch)
    return works


def decode(model: Model, cache: Cache, microbatch: Microbatch, first_row: dict[Search, int]) -> list[Work]:
    """The work that feeds the model the newest token of each unfinished beam. There is none once all have ended."""
    searches = [search for search in microbatch.searches if not search.done]
    microbatch.searches = searches
    ids = []
    rows = []
    positions = []
    for search in searches:
        for row, beam in enumerate(search.live, start=first_row[search]):
            ids.append(beam.tokens[-1])
            rows.append(row)
            positions.append(search.length - 1)
    if not ids:
        return []
    if microbatch.decode_step is None or len(microbatch.decode_step.x) != len(ids):
        microbatch.decode_step = Step(model, cache, len(ids))  # it serves until the number of rows changes
    return [Work(microbatch.decode_step, ids, rows, positions, searches, then_decode=microbatch)]


def through_the_stages(model: Model, queue: deque[Work]) -> Iterator[tuple[Work, Tensor]]:
    """Feed `queue` to the first stage, and yield what leaves the last, with the logits if this rank has them.

    At each tick all work moves one stage on. Every rank follows every stage's work, so it knows whom to wait for.
    """
    tp = model.mesh["tp"]
    pp = model.mesh["pp"]
    stage = pp.index
    vocabulary_sizes = even_sizes(model.config.vocabulary, tp.size)
    at_stage: list[Work | None] = [None] * pp.size
    while queue or any(at_stage[:-1]):
        previous = at_stage[stage]
        if previous is not None and stage < pp.size - 1:
            comm.send(previous.step.x, pp, stage + 1)
        entering = queue.popleft() if queue else None
        at_stage = [entering, *at_stage[:-1]]
        work = at_stage[stage]
        if work is not None:
            if stage > 0:
                work.step.x.copy_(comm.recv(like=work.step.x, axis=pp, src=stage - 1))
            work.step(work.ids, work.rows, work.positions)
        leaving = at_stage[-1]
        if leaving is not None:
            logits = leaving.step.logits
            if tp.size > 1 and len(logits) > 0:  # only the last stage has any
                logits = comm.all_gather(logits, tp, dim=1, sizes=vocabulary_sizes)
            yield leaving, logits


def all_logits(model: Model, cache: Cache, prompts: Sequence[list[int]]) -> Iterator[tuple[Work, Tensor]]:
    """A prefill that gives the logits after every token, chunk by chunk. Prompt i is row i."""
    steps: dict[int, Step] = {}
    queue: deque[Work] = deque()
    for ids, rows, positions in _chunks(dict(enumerate(prompts))):
        if len(ids) not in steps:
            steps[len(ids)] = Step(model, cache, len(ids))
        queue.append(Work(steps[len(ids)], ids, rows, positions))
    return through_the_stages(model, queue)


def _chunks(prompts: dict[int, list[int]]) -> Iterator[tuple[Sequence[int], Sequence[int], Sequence[int]]]:
    """Lay the rows' prompts end to end and cut them into chunks. Yield each chunk's ids, rows and positions."""
    tokens = []
    for row, prompt in prompts.items():
        tokens += [(token, row, position) for position, token in enumerate(prompt)]
    for start in range(0, len(tokens), CHUNK):
        ids, rows, positions = zip(*tokens[start : start + CHUNK])
        yield ids, rows, positions


def split(searches: Sequence[Search], count: int) -> list[Microbatch]:
    microbatches = []
    start = 0
    for size in even_sizes(len(searches), count):
        microbatches.append(Microbatch(list(searches[start : start + size])))
        start += size
    return microbatches
