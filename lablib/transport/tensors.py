"""Which tensors can travel. Every call asks here before it picks a route, so that all routes take the same."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from .torch_internals import past_dispatch_modes

_ORDINARY = Tensor, nn.Parameter
# Names that torch reserves, with no way to copy such a tensor.
_PLACEHOLDERS = {getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
_REFUSED = _PLACEHOLDERS | _QUANTIZED
_STRIDED = torch.strided


def plain(x: Tensor) -> Tensor:
    """`x` as an ordinary dense tensor, or an error that says how to make it one."""
    if type(x) not in _ORDINARY:
        return _from_subclass(x)
    if x.layout is not _STRIDED or x.is_nested or x.dtype in _REFUSED:
        _check_dense(x)
    return x


def copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def concatenate(blocks: Sequence[Tensor], dim: int) -> Tensor:
    dtype = blocks[0].dtype
    if dtype is torch.float4_e2m1fn_x2:  # torch.cat lacks it
        return torch.cat([block.view(torch.uint8) for block in blocks], dim).view(dtype)
    return torch.cat(tuple(blocks), dim)


def only_views() -> AbstractContextManager[object]:
    """For code that makes views and nothing else. A bucket has many, and a dispatch mode, such as a trace's or a dry
    run's, would spend as long on each as on a kernel."""
    return nullcontext() if torch.compiler.is_compiling() else past_dispatch_modes()


def flattened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each detached, and with one dimension."""
    with torch.no_grad():
        whole = [x if x.is_contiguous() else x.contiguous() for x in tensors]
    if any(type(x) not in _ORDINARY for x in whole):  # a subclass may need the dispatcher
        return [x.detach().view(-1) for x in whole]
    with only_views():
        return [(x.detach() if x.requires_grad else x).ravel() for x in whole]


def resized(shape: Sequence[int], dim: int, length: int) -> torch.Size:
    return torch.Size([*shape[:dim], length, *shape[dim + 1 :]])


def _from_subclass(x: Tensor) -> Tensor:
    """Only the values travel. A subclass may keep them anywhere, so it is asked to copy them out."""
    name = type(x).__name__
    if not isinstance(x, Tensor):
        raise TypeError(f"ranks exchange tensors, not {name}: wrap the value in torch.tensor(...)")
    _check_dense(x)
    values = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    try:
        with torch.no_grad():
            values.copy_(x)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise TypeError(
            f"a {name} cannot be copied into a plain tensor, which is what ranks exchange. "
            "Pass the tensor that it holds: of a DTensor, .to_local() or .full_tensor()"
        ) from error
    return values


def _check_dense(x: Tensor) -> None:
    if x.is_nested:
        raise ValueError("a nested tensor cannot travel: pass x.to_padded_tensor(0), or each of x.unbind()")
    if x.layout is not _STRIDED:
        raise ValueError(f"a tensor of layout {x.layout} cannot travel: pass x.to_dense()")
    if x.dtype in _QUANTIZED:
        raise ValueError("a quantized tensor cannot travel: pass x.dequantize() or x.int_repr()")
    if x.dtype in _PLACEHOLDERS:
        raise ValueError(f"torch cannot copy a tensor of {x.dtype}: pass x.view(torch.uint8)")
