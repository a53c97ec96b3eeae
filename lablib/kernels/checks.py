"""Compiled kernels trust their arguments, so no tensor reaches one before its shape and dtype are checked here."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Only the rows of a matrix may have gaps between them."""
    dense = tensor.is_contiguous() or (tensor.ndim == 2 and tensor.stride(1) == 1)
    if tensor.shape != tuple(shape) or tensor.dtype != dtype or not dense:
        got = f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} with contiguous rows; got {got}")


def check_linear(
    x: Tensor,
    weight_shape: Sequence[int],
    out: Tensor,
    norm_vectors: Sequence[Tensor],
    residual: Tensor | None,
    activations: torch.dtype,
) -> None:
    outputs, inputs = weight_shape
    check("x", x, (len(out), inputs), activations)
    check("out", out, (len(x), outputs), activations)
    if residual is not None:
        check("residual", residual, (len(x), outputs), activations)
    for vector in norm_vectors:
        check("norm", vector, (inputs,), activations)


def check_attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    rotary_table: Tensor,
    out: Tensor,
    *,
    activations: torch.dtype,
    cache_dtype: torch.dtype,
) -> None:
    heads, _, head_size = keys.shape
    tokens = len(qkv)
    longest = len(rotary_table)
    pairs = min(rotary_table.shape[2], head_size // 2)
    check("qkv", qkv, (tokens, 3 * heads * head_size), activations)
    check("out", out, (tokens, heads * head_size), activations)
    check("table", table, (len(table), longest), torch.int32)
    check("the rotary table", rotary_table, (longest, 2, pairs), torch.float32)
    for cached in keys, values:
        check("the cache", cached, keys.shape, cache_dtype)
    for indices in rows, positions:
        check("rows and positions", indices, (tokens,), torch.int32)
