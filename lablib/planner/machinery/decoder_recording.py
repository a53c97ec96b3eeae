"""The decoder's own list of launches for one token, with each kernel's work noted in place of being done."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import comm
from ...comm import Mesh, trace
from ...comm.machinery.recorder import note
from ...comm.ops import Message, Op, Operation
from ...decoder.cache import PagedCache
from ...decoder.config import Config
from ...decoder.machinery.config_files import JsonConfig, read_config_json
from ...decoder.model import Model
from ...decoder.request import CacheSize
from ...decoder.step import Step
from ...decoder.weights import Weights
from ...kernels.reference import Kernels, Launch, Linear, Norm
from ...runtime.dry_run import one_dry_rank
from ...sharding.layout import Layout, even_sizes
from ...transport.hollow import hollow
from ...transport.torch_internals import tree_leaves
from .outline import Settings
from .parts import Boundary, Part, cut_into_parts


class Feed(NamedTuple):
    """One pass: each of `rows` rows gets `new` tokens, and then has `length`."""

    rows: int
    new: int
    length: int


class _Kernel(NamedTuple):
    """A fused kernel's work for one token, and what it reads however many there are."""

    op: Operation
    weights: int = 0
    cache: int = 0  # bytes for each token in the cache. Then the flops are for each pair of tokens


@dataclass(frozen=True, eq=False)
class DecoderRecording:
    """Its parts are "embedding", "layer" and "head". All sizes are bytes on the first rank along "tp"."""

    one_token: dict[str, Part]
    weights: dict[str, int]
    tied: int  # what a stage saves if it has both ends
    cache: int  # for each token in a layer
    hidden: int  # for each token that goes to the next stage


@functools.lru_cache(maxsize=16)
def decoder_config(settings: Settings) -> JsonConfig:
    """As the decoder would read it from a checkpoint, refusals included."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        settings.config.to_json_file(path, use_diff=False)
        try:
            return read_config_json(path)
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), "this config")) from None


@functools.lru_cache(maxsize=256)
def record_decoder(read: JsonConfig, tp: int, dtype: torch.dtype) -> DecoderRecording:
    mesh = Mesh(tp=tp)
    config = dataclasses.replace(read.config, layers=1)
    with one_dry_rank(0, tp), torch.no_grad():
        kernels = _Noting(torch.device("cpu"), dtype)
        files: Any = _NoFiles(config, dtype)
        weights = Weights(files, mesh, kernels)
        assert weights.head is not None and weights.embedding is not None
        kernels.head = weights.head[1]
        model = Model(config, mesh, config.share(mesh), kernels, weights)
        cache = PagedCache(config, model.share, CacheSize(1, 1, 1), dtype, kernels.device)
        step = Step(model, cache, tokens=1)
        with trace(ops=True) as traced:
            step([0], [0], [0])
            comm.all_gather(step.logits, mesh["tp"], dim=1, sizes=even_sizes(config.vocabulary, tp))
    held = {"embedding": weights.embedding, "layer": weights.layers, "head": weights.head}
    return DecoderRecording(
        cut_into_parts(traced, mesh, first="embedding"),
        {name: _nbytes(tensors) for name, tensors in held.items()},
        tied=weights.embedding.nbytes if read.tied else 0,
        cache=cache.keys.nbytes + cache.values.nbytes,
        hidden=step.x.nbytes,
    )


@functools.lru_cache(maxsize=1024)
def parts_for(recording: DecoderRecording, feed: Feed) -> dict[str, Part]:
    """The recording, scaled from one token to a whole pass. Only each row's last token goes through the head."""
    tokens = {"embedding": feed.rows * feed.new, "layer": feed.rows * feed.new, "head": feed.rows}
    return {name: _scaled(part, tokens[name], feed) for name, part in recording.one_token.items()}


def _scaled(part: Part, tokens: int, feed: Feed) -> Part:
    pairs = (
        feed.rows * feed.new * (2 * feed.length - feed.new + 1) // 2
    )  # a token sees itself and those before
    ops: list[Op] = []
    for each in part.forward:
        if isinstance(each, Message):
            ops.append(each)
        elif isinstance(each, Operation | _Kernel):
            op, weights, cache = each if isinstance(each, _Kernel) else _Kernel(each)
            read = op.read * tokens + weights + cache * feed.rows * feed.length
            flops = op.flops * (pairs if cache else tokens)
            ops.append(op._replace(flops=flops, read=read, written=op.written * tokens))
    events = [dataclasses.replace(event, nbytes=event.nbytes * tokens) for event in part.events]
    return Part(part.mesh, events, ops)


class _NoFiles:
    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.config = config
        self._dtype = dtype

    def read(self, name: str, layout: Layout, rank: int) -> Tensor:
        return hollow(layout.local_shape(rank), self._dtype)

    def head_is_embedding(self) -> bool:
        return False


class _Noting(Kernels):
    head: Linear

    def embed(self, embedding: Tensor, ids: Tensor, out: Tensor) -> Launch:
        return self._launch("embedding", self._op("embed", 0, out, out))

    def _linear(
        self,
        x: Tensor,
        w: Linear,
        out: Tensor,
        norm: Norm | None,
        activation: str | None,
        residual: Tensor | None,
    ) -> Launch:
        op = self._op("linear", 2 * w.weight.numel(), [x, residual], out)
        return self._launch("head" if w is self.head else "layer", op, weights=_nbytes([w, norm]))

    def _attention(self, tensors: Sequence[Tensor], q_norm: Norm | None, k_norm: Norm | None) -> Launch:
        qkv, keys, values, *_, out = tensors
        op = self._op(
            "attention", 4 * out.numel(), qkv, [out, keys, values]
        )  # the scores, and the weighted sum
        return self._launch("layer", op, cache=_nbytes([keys, values]))

    def _op(self, name: str, flops: int, read: object, written: object) -> Operation:
        dtype = str(self.dtype).removeprefix("torch.")
        return Operation(name, flops, _nbytes(read), _nbytes(written), dtype, "", "", "forward")

    def _launch(self, part: str, op: Operation, weights: int = 0, cache: int = 0) -> Launch:
        def launch() -> None:
            note(Boundary(part))
            note(_Kernel(op, weights, cache))

        return launch


def _nbytes(tensors: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor))
