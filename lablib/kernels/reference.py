"""What each fused kernel computes, in plain torch. The fast ones are tested against these."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Launch = Callable[[], object]  # a kernel with its arguments, ready to run
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(_ACTIVATIONS)}


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor
    eps: float


class Linear(NamedTuple):
    shape: tuple[int, ...]  # [out, in]
    weight: Tensor  # as `Kernels.pack` arranged it
    bias: Tensor | None
    scales: Tensor | None = None  # for int8 weights


def linear(
    x: Tensor, w: Linear, norm: Norm | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """A matrix product, with what comes just before and after it."""
    if norm is not None:
        x = F.layer_norm(x, x.shape[1:], *norm)
    y = _ACTIVATIONS[activation](F.linear(x, w.weight, w.bias))
    return y if residual is None else y + residual


def attention(
    qkv: Tensor, keys: Tensor, values: Tensor, table: Tensor, rows: Tensor, positions: Tensor, turns: Tensor
) -> Tensor:
    """Turn the queries and keys, write keys and values to the cache, and let each token attend to its row so far.

    qkv: [tokens, heads * 3 * d]. keys, values: [heads, cells, d]. table: [row, position] -> cell.
    """
    heads, _, d = keys.shape
    q, k, v = qkv.view(len(qkv), heads, 3, d).permute(2, 1, 0, 3)  # each [heads, tokens, d]
    q, k = rotate(q, turns[positions]), rotate(k, turns[positions])
    keys[:, table[rows, positions]], values[:, table[rows, positions]] = k.to(keys.dtype), v.to(keys.dtype)
    mixed, start = [], 0
    for row, run in itertools.groupby(rows.tolist()):
        own = slice(start, start := start + len(list(run)))
        cells = table[row, : int(positions[own].max()) + 1]
        visible = torch.arange(len(cells), device=q.device) <= positions[own, None]
        past = (cached.index_select(1, cells).to(q.dtype)[None] for cached in (keys, values))
        mixed.append(F.scaled_dot_product_attention(q[None, :, own], next(past), next(past), visible)[0])
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary encoding: features i and i + half are a point in a plane, turned by an angle that grows with position."""
    (cos, sin), half = turns.unbind(1), turns.shape[2]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)


class Kernels:
    """Binds operations to their buffers. The fast kernels subclass it."""

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.activations = device, dtype, dtype  # `dtype` is the cache's

    def narrowed(self, weight: Tensor) -> Tensor:
        """A weight stays as it was stored, unless 16 bits were asked for."""
        return weight if self.dtype == torch.float32 else weight.to(self.dtype)

    def pack(self, weight: Tensor, bias: Tensor | None) -> Linear:
        bias = None if bias is None else bias.to(self.device, self.activations)
        return Linear(tuple(weight.shape), weight.to(self.device, self.dtype), bias)

    def linear(
        self,
        x: Tensor,
        w: Linear,
        out: Tensor,
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Launch:
        check("x", x, (len(out), w.shape[1]), self.activations)
        for name, tensor in ("out", out), ("residual", out if residual is None else residual):
            check(name, tensor, (len(x), w.shape[0]), self.activations)
        for vector in norm[:2] if norm else ():
            check("norm", vector, w.shape[1:], self.activations)
        return self._linear(x, w, out, norm, activation, residual)

    def attention(
        self,
        qkv: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        rows: Tensor,
        positions: Tensor,
        turns: Tensor,
        out: Tensor,
    ) -> Launch:
        (heads, _, d), tokens = keys.shape, len(qkv)
        check("qkv", qkv, (tokens, 3 * heads * d), self.activations)
        check("out", out, (tokens, heads * d), self.activations)
        check("table", table, (len(table), len(turns)), torch.int32)
        check("turns", turns, (len(turns), 2, min(turns.shape[2], d // 2)), torch.float32)
        for cached, index in (keys, rows), (values, positions):
            check("the cache", cached, keys.shape, self.dtype)
            check("rows and positions", index, (tokens,), torch.int32)
        return self._attention(qkv, keys, values, table, rows, positions, turns, out)

    def top(self, scores: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The `k` best of a row of scores, best first, and their places."""
        best, places = scores.topk(k) if k > 1 else scores.max(0, keepdim=True)
        return best.cpu().numpy(), places.cpu().numpy()

    def logsumexp(self, scores: Tensor) -> float:
        return float(scores.logsumexp(0))

    def capture(self, launches: Sequence[Launch], communicates: bool) -> Launch:
        """One launch that does all of `launches`."""

        def run() -> None:
            for launch in launches:
                launch()

        return run

    def _linear(
        self,
        x: Tensor,
        w: Linear,
        out: Tensor,
        norm: Norm | None,
        activation: str | None,
        residual: Tensor | None,
    ) -> Launch:
        return lambda: out.copy_(linear(x, w, norm, activation, residual))

    def _attention(self, *tensors: Tensor) -> Launch:
        return lambda: tensors[-1].copy_(attention(*tensors[:-1]))


def check(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Compiled kernels trust their arguments, so nothing reaches one unchecked. Only rows of a matrix may have gaps."""
    dense = tensor.is_contiguous() or (tensor.ndim == 2 and tensor.stride(1) == 1)
    if tensor.shape != tuple(shape) or tensor.dtype != dtype or not dense:
        got = f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} with contiguous rows; got {got}")
