"""GPT-NeoX, as the list of kernel launches that takes some tokens through this rank's part of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import comm
from ..comm import Mesh
from ..kernels.reference import Kernels, Launch
from .cache import Cache
from .config import Config, Share
from .weights import Layer, Weights


@dataclass(frozen=True)
class Model:
    config: Config
    mesh: Mesh
    share: Share
    kernels: Kernels
    weights: Weights


class Step:
    """Buffers for `tokens` tokens, and the launches that work on them. Build it once and run it many times.

    Tokens come packed, each with its row and position, so there is no padding. `wanted` lists those
    whose logits are needed: by default, all.
    """

    def __init__(self, model: Model, cache: Cache, tokens: int, wanted: Sequence[int] | None = None) -> None:
        self._model, self._cache, self._tp = model, cache, model.mesh["tp"]
        config, share, kernels = model.config, model.share, model.kernels
        new = partial(torch.empty, dtype=kernels.activations, device=kernels.device)
        mixed = len(share.heads) * config.head_size
        self.x, self._qkv = new(tokens, config.width), new(tokens, 3 * mixed)
        self._both = new(tokens, mixed + len(share.inner))  # attention's output beside the MLP's
        self._mixed, self._hidden = self._both[:, :mixed], self._both[:, mixed:]
        self._host = torch.zeros(4, tokens, dtype=torch.int32, device="cpu")
        self._inputs = self._host.to(kernels.device)  # on a CPU, the very same tensor
        self._ids, self._ours, self._rows, self._positions = self._inputs
        self.launches = [] if model.weights.embedding is None else [*self._embed(model.weights.embedding)]
        for layer, keys, values in zip(model.weights.layers, cache.keys, cache.values):
            self.launches += self._layer(layer, keys, values)
        count = tokens if wanted is None else len(wanted)
        self.logits = new(count if model.weights.head else 0, len(share.vocabulary))
        if model.weights.head and count:
            self.launches += self._head(wanted)
        self._run = kernels.capture(self.launches, communicates=self._tp.size > 1)

    def __call__(self, ids: Sequence[int], rows: Sequence[int], positions: Sequence[int]) -> None:
        """The first stage embeds `ids`. The others find their input in `x`."""
        words = self._model.share.vocabulary
        local = [token - words.start if token in words else 0 for token in ids]
        self._host.numpy()[:] = local, [token in words for token in ids], rows, positions
        if self._inputs is not self._host:
            self._inputs.copy_(self._host)
        self._run()

    def _layer(self, w: Layer, keys: Tensor, values: Tensor) -> Iterator[Launch]:
        ops, x, cache = self._model.kernels, self.x, self._cache
        residual = x if self._tp.index == 0 else None  # the ranks' outputs are summed, so just one adds it
        mlp = ops.linear(x, w.up, self._hidden, norm=w.norm2, activation=self._model.config.activation)
        yield ops.linear(x, w.qkv, self._qkv, norm=w.norm1)
        yield ops.attention(
            self._qkv, keys, values, cache.table, self._rows, self._positions, cache.turns, self._mixed
        )
        if w.down is None:  # x + attention(x) + mlp(x): one matrix does both projections
            yield mlp
            yield ops.linear(self._both, w.out, x, residual=residual)
            yield from self._sum_over_ranks()
        else:  # the MLP reads attention's result, so that has to be summed first
            yield ops.linear(self._mixed, w.out, x, residual=residual)
            yield from self._sum_over_ranks()
            yield mlp
            yield ops.linear(self._hidden, w.down, x, residual=residual)
            yield from self._sum_over_ranks()

    def _embed(self, embedding: Tensor) -> Iterator[Launch]:
        found = embedding.new_empty(self.x.shape)
        yield partial(torch.index_select, embedding, 0, self._ids, out=found)
        yield partial(self.x.copy_, found)
        if self._tp.size > 1:  # another rank has the rows that we lack
            yield partial(self.x.mul_, self._ours[:, None])
            yield from self._sum_over_ranks()

    def _head(self, wanted: Sequence[int] | None) -> Iterator[Launch]:
        assert self._model.weights.head
        x, (norm, head) = self.x, self._model.weights.head
        if wanted is not None:
            x = x.new_empty(len(wanted), x.shape[1])
            yield partial(torch.index_select, self.x, 0, torch.tensor(wanted, device=x.device), out=x)
        yield self._model.kernels.linear(x, head, self.logits, norm=norm)

    def _sum_over_ranks(self) -> Iterator[Launch]:
        x, tp = self.x, self._tp
        if tp.size > 1:
            yield lambda: x.copy_(comm.all_reduce(x, tp))
