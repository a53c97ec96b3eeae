"""One prompt's way to its continuations. One rank calls `propose`, and every rank then calls `advance`."""

import math
import os
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..kernels.reference import Kernels
from .options import Request
from .sampling import distribution, draw, ends_with, penalise
from .text import Tokenizer

Candidate = tuple[int, int, float, float]  # the parent beam, the token, its log-probability, and its merit


class Beam(NamedTuple):
    tokens: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    total: float = 0.0
    reason: str = ""  # why it ended: "eos", "stop" or "length"


class Search:
    """Greedy choice or sampling: one beam, and one candidate a step."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        (self.prompt, self.options), self.need, self._tokenizer = request, request.need, tokenizer
        self.candidates, self.length = 1, len(self.prompt)
        self.live, self.finished = ([Beam()], []) if self.need.new else ([], [Beam(reason="length")])

    @property
    def done(self) -> bool:
        return not self.live

    def score(self, beam: Beam) -> float:
        return beam.total

    def propose(self, logits: list[Tensor], kernels: Kernels) -> list[Candidate]:
        scores, tokens = logits[0], self.live[0].tokens
        penalise(scores, self.prompt, tokens, self.options)
        if self.options.do_sample:
            ids, log_probs = distribution(scores, self.options, kernels)
            chosen = draw(ids, log_probs, self.options.seed, len(tokens))
            return [(0, int(ids[chosen]), float(log_probs[chosen]), 0.0)]
        best, ids = kernels.top(scores, 1)
        return [(0, int(ids[0]), float(best[0]) - kernels.logsumexp(scores), 0.0)]

    def advance(self, candidates: list[Candidate]) -> list[int]:
        """Returns the parent of each beam that lives on."""
        beam = self._extend(*self._possible(candidates)[0][:3])
        self.live, self.finished = ([], [beam]) if beam.reason else ([beam], [])
        self.length += 1
        return [0]

    def _possible(self, candidates: list[Candidate]) -> list[Candidate]:
        if not (possible := [candidate for candidate in candidates if math.isfinite(candidate[2])]):
            raise ValueError(
                "no token can come next: either bad_words_ids bans them all, "
                "or the logits are not finite (in 16 bits they may overflow: try dtype=torch.float32)"
            )
        return possible

    def _extend(self, parent: int, token: int, log_prob: float) -> Beam:
        old = self.live[parent]
        tokens, reason = (*old.tokens, token), ""
        if token in self.options.eos_token_id:
            reason = "eos"
        elif any(self._just_wrote(stop, [*self.prompt, *tokens]) for stop in self.options.stop_sequences):
            reason = "stop"
        elif len(tokens) == self.options.max_new_tokens:
            reason = "length"
        return Beam(tokens, (*old.log_probs, log_prob), old.total + log_prob, reason)

    def _just_wrote(self, stop: str | tuple[int, ...], history: list[int]) -> bool:
        if not isinstance(stop, str):
            return ends_with(history, stop)
        assert self._tokenizer  # text can be cut into tokens in many ways, so compare it as text
        tail = history[-len(stop.encode()) - 4 :]
        before = self._tokenizer.decode(tail[:-1], skip_special_tokens=False)
        now = self._tokenizer.decode(tail, skip_special_tokens=False)
        return stop in now[max(0, len(os.path.commonprefix([before, now])) - len(stop) + 1) :]


class BeamSearch(Search):
    """Keeps the `num_beams` likeliest unfinished beams, and apart from them the best finished ones."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        super().__init__(request, tokenizer)
        # Enough that `num_beams` go on even if every beam's best tokens are end tokens.
        self.candidates = max(2, 1 + len(self.options.eos_token_id)) * self.options.num_beams

    def score(self, beam: Beam) -> float:
        return beam.total / max(len(beam.tokens), 1) ** self.options.length_penalty

    def propose(self, logits: list[Tensor], kernels: Kernels) -> list[Candidate]:
        options = self.options
        children = min(self.candidates, len(logits[0]))
        log_probs = np.empty((len(self.live), children))
        ids = np.empty((len(self.live), children), np.int64)
        for parent, beam in enumerate(self.live):
            scores = logits[parent] if options.temperature == 1 else logits[parent] / options.temperature
            scores -= kernels.logsumexp(scores)
            penalise(scores, self.prompt, beam.tokens, options)
            log_probs[parent], ids[parent] = kernels.top(scores, children)
        totals = np.array([[beam.total] for beam in self.live])
        merits = totals + log_probs - options.diversity_rate * np.arange(children)
        best = np.argsort(-merits, axis=None, kind="stable")[: self.candidates]
        columns = best // children, ids.flat[best], log_probs.flat[best], merits.flat[best]
        offers = list(zip(*(column.tolist() for column in columns)))
        return (offers + [(0, 0, -math.inf, -math.inf)] * self.candidates)[: self.candidates]

    def advance(self, candidates: list[Candidate]) -> list[int]:
        width = self.options.num_beams
        grown = [(offer[0], self._extend(*offer[:3])) for offer in self._possible(candidates)]
        ended = [beam for _, beam in grown[:width] if beam.reason]
        self.finished = sorted(self.finished + ended, key=self.score, reverse=True)[:width]
        going = [(parent, beam) for parent, beam in grown if not beam.reason][:width]
        self.live, self.length = [beam for _, beam in going], self.length + 1
        if self.live and len(self.finished) == width and self._hopeless():
            self.live = []
        return [parent for parent, _ in going]

    def _hopeless(self) -> bool:
        """Is there no hope that a live beam will beat a finished one? `early_stopping` says how sure to be."""
        options, best = self.options, max(self.live, key=lambda beam: beam.total)
        patient = options.early_stopping == "never" and options.length_penalty > 0
        length = options.max_new_tokens if patient else len(best.tokens)
        hope = best.total / length**options.length_penalty
        return options.early_stopping is True or hope <= self.score(self.finished[-1])
