"""The reference kernels: what each fused kernel computes, in plain torch. The fast ones are tested against these."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import check_attention, check_linear

Launch = Callable[[], object]  # a kernel with its arguments, ready to run
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}  # for compiled kernels


class Norm(NamedTuple):
    """The weights of a layer norm."""

    gain: Tensor
    shift: Tensor
    eps: float


class Linear(NamedTuple):
    """The weights of a linear layer."""

    shape: tuple[int, ...]  # [out, in]
    weight: Tensor  # as `Kernels.pack` arranged it
    bias: Tensor | None
    scales: Tensor | None = None  # for int8 weights


def linear(
    x: Tensor, w: Linear, norm: Norm | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """A matrix product, with the norm that comes before it and the activation and residual that come after."""
    if norm is not None:
        x = F.layer_norm(x, x.shape[1:], norm.gain, norm.shift, norm.eps)
    y = F.linear(x, w.weight, w.bias)
    y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def attention(
    qkv: Tensor,  # [tokens, heads * 3 * head_size]
    keys: Tensor,  # [heads, slots, head_size]
    values: Tensor,  # [heads, slots, head_size]
    table: Tensor,  # [row, position] -> slot
    rows: Tensor,  # [tokens]
    positions: Tensor,  # [tokens]
    rotary_table: Tensor,
) -> Tensor:
    """Write each token's key and value to the cache, and let its query attend to its row so far."""
    heads, _, head_size = keys.shape
    q, k, v = qkv.view(-1, heads, 3, head_size).permute(2, 1, 0, 3)  # each [heads, tokens, head_size]
    q = rotate(q, rotary_table[positions])
    k = rotate(k, rotary_table[positions])
    keys[:, table[rows, positions]] = k.to(keys.dtype)
    values[:, table[rows, positions]] = v.to(values.dtype)
    outputs = []
    for row, tokens in _tokens_of_each_row(rows):  # `tokens` is a slice
        length = int(positions[tokens].max()) + 1
        slots = table[row, :length]
        past_k = keys.index_select(1, slots).to(q.dtype)
        past_v = values.index_select(1, slots).to(q.dtype)
        causal = torch.arange(length, device=q.device) <= positions[tokens, None]  # [tokens, length]
        output = F.scaled_dot_product_attention(q[None, :, tokens], past_k[None], past_v[None], causal)
        outputs.append(output[0])  # [heads, tokens, head_size]: `None` made a batch of one
    return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)  # [tokens, heads * head_size]


def rotate(x: Tensor, rotary_table: Tensor) -> Tensor:
    """Rotary encoding: features i and i + half are a point in a plane, which is rotated by its token's angle.

    `x` is [..., tokens, head_size], and `rotary_table` has an entry for each of those tokens.
    """
    cos, sin = rotary_table.unbind(1)
    half = cos.shape[1]
    a = x[..., :half]
    b = x[..., half : 2 * half]
    unrotated = x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], -1).to(x.dtype)


def make_rotary_table(length: int, features: int, base: float, device: torch.device) -> Tensor:
    """The cosine and sine of the angle of each pair of features at each position: [length, 2, features / 2]."""
    pairs = torch.arange(0, features, 2, dtype=torch.float32, device="cpu")
    frequencies = 1 / base ** (pairs / features)
    angles = torch.arange(length, device="cpu")[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1).to(device)


def _tokens_of_each_row(rows: Tensor) -> list[tuple[int, slice]]:
    """A row's tokens lie side by side, so rows [4, 4, 4, 7] give (4, slice(0, 3)) and (7, slice(3, 4))."""
    row_of = rows.tolist()
    found = []
    start = 0
    for stop in range(1, len(row_of) + 1):
        if stop == len(row_of) or row_of[stop] != row_of[start]:
            found.append((row_of[start], slice(start, stop)))
            start = stop
    return found


class Kernels:
    """Binds the reference kernels to their buffers, which makes launches. The fast kernels are subclasses."""

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the cache
        self.activations = dtype  # of the buffers between the kernels

    def narrowed(self, weight: Tensor) -> Tensor:
        """A weight stays as it was stored, unless 16 bits were asked for."""
        return weight if self.dtype == torch.float32 else weight.to(self.dtype)

    def pack(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Store an [out, in] matrix and its bias in the form that these kernels read fastest."""
        if bias is not None:
            bias = bias.to(self.device, self.activations)
        return Linear(tuple(weight.shape), weight.to(self.device, self.dtype), bias)

    def unpack(self, w: Linear) -> tuple[Tensor, Tensor | None]:
        """The [out, in] matrix and the bias that `w` holds, in float32."""
        bias = None if w.bias is None else w.bias.float()
        return w.weight.float(), bias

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
        """A launch that writes what the reference kernel `linear` gives into `out`."""
        norm_vectors = () if norm is None else (norm.gain, norm.shift)
        check_linear(x, w.shape, out, norm_vectors, residual, self.activations)
        return self._linear(x, w, out, norm, activation, residual)

    def attention(
        self,
        qkv: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        rows: Tensor,
        positions: Tensor,
        rotary_table: Tensor,
        out: Tensor,
    ) -> Launch:
        """A launch that writes what the reference kernel `attention` gives into `out`."""
        tensors = (qkv, keys, values, table, rows, positions, rotary_table, out)
        check_attention(*tensors, activations=self.activations, cache_dtype=self.dtype)
        return self._attention(*tensors)

    def top(self, scores: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The `k` best of a row of scores, best first, and their indices."""
        best, indices = scores.topk(k) if k > 1 else scores.max(0, keepdim=True)
        return best.cpu().numpy(), indices.cpu().numpy()

    def logsumexp(self, scores: Tensor) -> float:
        """What to subtract from a row of scores to make them log-probabilities."""
        return float(scores.logsumexp(0))

    def capture(self, launches: Sequence[Launch], communicates: bool) -> Launch:
        """One launch that runs all of `launches`. `communicates` says whether any of them is a collective."""

        def run() -> None:
            for launch in launches:
                launch()

        return run

    # The fast kernels replace these two, and so are given only tensors that have been checked.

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
        *inputs, out = tensors
        return lambda: out.copy_(attention(*inputs))
