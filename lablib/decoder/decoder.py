"""`Decoder`: load a GPT-NeoX on a mesh, and generate."""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .. import comm
from ..comm import Mesh
from ..kernels import choose_kernels
from ..transport import world
from . import loop
from .cache import Cache, Need, cache_bytes, check_room, free_bytes, step_bytes
from .hub import open_checkpoint
from .inputs import read_rectangle, takes_encoding_as_keywords
from .limits import MOST_MICROBATCHES, check_rows
from .model import Model, Step
from .options import requests
from .search import BeamSearch, Search
from .text import Tokenizer, tokenizer_for
from .weights import Weights

Encoding = Mapping[str, object]  # a tokenizer's output: input_ids, and perhaps an attention_mask
Prompts = Iterable[str | Sequence[int] | Tensor | Encoding] | Tensor | Encoding


@dataclass(frozen=True)
class Generation:
    """Each field is indexed [prompt][beam], best beam first."""

    tokens: list[list[list[int]]]  # the new ids, with the end token or stop sequence
    texts: list[list[str]] | None  # None if there is no tokenizer
    log_probs: list[list[list[float]]] = field(repr=False)  # one per new token
    scores: list[list[float]] = field(repr=False)  # their sum; with beams, over length ** length_penalty
    finish_reasons: list[list[str]]  # "eos", "stop" or "length"
    # With history=True, for each prompt and step: the tokens and summed log-probability of each beam then kept.
    history: list[list[list[tuple[tuple[int, ...], float]]]] | None = field(default=None, repr=False)

    @property
    def lengths(self) -> list[list[int]]:
        return [[len(beam) for beam in beams] for beams in self.tokens]


class Token(NamedTuple):
    """One step of a stream."""

    row: int
    id: int
    text: str  # what it adds to the row's text: nothing, while a character is incomplete
    log_prob: float
    finish_reason: str | None


class Decoder:
    """A GPT-NeoX, split over a mesh's "tp" and "pp" axes. Every rank makes the same calls and gets the same results."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None) -> None:
        """Use `from_pretrained`."""
        self._model, self.tokenizer = model, tokenizer
        self.config, self.mesh, self.share = model.config, model.mesh, model.share
        self.kernels, self.nbytes = model.kernels.name, model.weights.nbytes

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        mesh: Mesh | None = None,
        *,
        dtype: torch.dtype | None = None,
        kernels: str = "auto",
        quantize: str | None = None,
        tokenizer: str | Path | None = None,
    ) -> Self:
        """Load this rank's share of a hub model, a transformers folder or a FasterTransformer folder.

        dtype: float32 by default, whatever the files hold. float16 or bfloat16 narrows the weights and the cache.
        kernels: "numba" on a CPU, "triton" on a GPU, or their plain twins, "torch". "auto" takes the fastest.
        quantize: "int8" halves 16-bit weights, for the numba kernels.
        tokenizer: a name or folder, if not the checkpoint's own.
        """
        if not isinstance(mesh := Mesh(tp=1) if mesh is None else mesh, Mesh):
            raise TypeError(f"mesh is a Mesh, such as Mesh(pp=2, tp=2), or None; got {mesh!r}")
        ops = choose_kernels(kernels, world.device(), dtype or torch.float32, quantize)
        files = open_checkpoint(name_or_folder)
        share = files.config.share(mesh)
        words = tokenizer_for(files.folder, tokenizer)
        model = Model(files.config, mesh, share, ops, Weights(files, mesh, ops))
        # Building a step compiles its kernels: better now than in the middle of the first answer.
        Step(model, Cache(model.config, share, [Need(1, 0)], ops.dtype, ops.device), 1)
        return cls(model, words)

    @takes_encoding_as_keywords
    def logits(self, ids: Tensor | Sequence[Sequence[int]] | Encoding) -> Tensor:
        """[batch, length, vocabulary] in float32, for ids of shape [batch, length]. Padding gets zeros."""
        rows = read_rectangle(ids, self.config)
        model = self._model
        pp = self.mesh["pp"]
        prompts = [row.ids for row in rows]
        shape = len(rows), rows[0].width, self.config.vocabulary
        cache = self._cache([Need(len(prompt), 0) for prompt in prompts], rows, 4 * math.prod(shape))
        out = torch.zeros(shape, dtype=torch.float32, device=model.kernels.device)
        chunks = loop.prefill(model, cache, prompts, cache.first_rows, all_logits=True)
        for work, logits in loop.through_the_stages(model, deque(work for work, _ in chunks)):
            if len(logits):
                columns = [rows[row].start + position for row, position in zip(work.rows, work.positions)]
                out[list(work.rows), columns] = logits.float()
        return comm.broadcast(out, pp, src=pp.size - 1) if pp.size > 1 else out

    @takes_encoding_as_keywords
    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: Any = 32,
        *,
        microbatches: int | None = None,
        history: bool = False,
        **options: Any,
    ) -> Generation:
        """Continue each prompt. An option holds for the batch, or with `PerRow([...])` for each row.

        do_sample, temperature, top_k, top_p, seed: sampling, which any of the three filters turns on.
        num_beams, length_penalty, early_stopping, diversity_rate: beam search.
        repetition_penalty, min_new_tokens, eos_token_id, stop_sequences, bad_words_ids: with either, or greedy.
        microbatches: how many groups of prompts take turns on the stages. By default, as many as pay.
        history: also record the beams of every step.
        """
        searches, growth = self._start(prompts, options | {"max_new_tokens": max_new_tokens}, microbatches)
        steps: dict[Search, list[Any]] = {search: [] for search in searches}
        for search in growth:
            if history:
                new = [b for b in search.live + search.finished if len(b.tokens) > len(steps[search])]
                steps[search].append([(beam.tokens, beam.total) for beam in new])
        beams, tokenizer = [search.finished for search in searches], self.tokenizer
        return Generation(
            tokens=[[list(beam.tokens) for beam in row] for row in beams],
            texts=[[tokenizer.decode(beam.tokens) for beam in row] for row in beams] if tokenizer else None,
            log_probs=[[list(beam.log_probs) for beam in row] for row in beams],
            scores=[[search.score(beam) for beam in search.finished] for search in searches],
            finish_reasons=[[beam.reason for beam in row] for row in beams],
            history=list(steps.values()) if history else None,
        )

    @takes_encoding_as_keywords
    def stream(
        self, prompts: Prompts, max_new_tokens: Any = 32, *, microbatches: int | None = None, **options: Any
    ) -> Iterator[Token]:
        """As `generate`, but yields each token when it is chosen. All ranks must take the same number of them."""
        searches, growth = self._start(prompts, options | {"max_new_tokens": max_new_tokens}, microbatches)
        if any(isinstance(search, BeamSearch) for search in searches):
            raise ValueError("beam search cannot stream, because it changes its mind: use generate")

        def tokens() -> Iterator[Token]:
            rows, shown = {search: row for row, search in enumerate(searches)}, dict.fromkeys(searches, 0)
            for search in growth:
                (beam,) = search.live or search.finished
                text = self.tokenizer.decode(beam.tokens) if self.tokenizer else ""
                text = text if beam.reason else text.rstrip("\ufffd")
                added, shown[search] = text[shown[search] :], len(text)
                yield Token(rows[search], beam.tokens[-1], added, beam.log_probs[-1], beam.reason or None)

        return tokens()

    def _start(
        self, prompts: Prompts, options: dict[str, Any], microbatches: Any
    ) -> tuple[list[Search], Iterator[Search]]:
        if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
            raise ValueError(f"microbatches is a whole number from 1 up, or None; got {microbatches!r}")
        asked = requests(prompts, options, self.config, self.tokenizer)
        searches = [(BeamSearch if r.options.num_beams > 1 else Search)(r, self.tokenizer) for r in asked]
        if not (going := [search for search in searches if not search.done]):
            return searches, iter(())
        terms = [(request.prompt, request.options._replace(seed=0)) for request in asked], microbatches
        cache = self._cache([search.need for search in going], terms)
        # Each microbatch reads the weights again, so a split pays only once arithmetic takes longer than reading.
        worthwhile = len(cache.table) // (128 if self._model.kernels.device.type == "cuda" else 8)
        count = min(
            microbatches or max(1, min(self.mesh["pp"].size, worthwhile)), len(going), MOST_MICROBATCHES
        )
        return searches, loop.generate(self._model, cache, going, count)

    def _cache(self, needs: list[Need], terms: object, result_bytes: int = 0) -> Cache:
        """Allocate a cache, once all ranks have shown that they were asked the same and have room for it."""
        kernels, everyone = self._model.kernels, self.mesh["pp", "tp"]
        needed = cache_bytes(self.config, self.share, needs, kernels.dtype)
        needed += step_bytes(self.config, self.share, needs) + result_bytes
        needed = min(needed, 2**62)
        request = zlib.crc32(repr(terms).encode())
        mine = torch.tensor([[request, needed, free_bytes(kernels.device)]], device=kernels.device)
        asked, *room = comm.all_gather(mine, everyone, sizes=[1] * everyone.size).T.tolist()
        if odd := [rank for rank, code in zip(everyone.ranks, asked) if code != asked[0]]:
            raise ValueError(
                f"{world.name_ranks(odd)} got other prompts or options than rank 0: give every rank the same"
            )
        for needed, free in zip(*room):
            check_room(needed, free)
        check_rows(needs)
        return Cache(self.config, self.share, needs, kernels.dtype, kernels.device)

    def __repr__(self) -> str:
        layers, heads, *_ = self.share
        return f"<Decoder: layers {layers[0]}-{layers[-1]} and heads {heads[0]}-{heads[-1]}, on {self.mesh}>"
