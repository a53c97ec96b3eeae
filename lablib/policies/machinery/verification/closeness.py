"""When are two tensors the same but for rounding?"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ....sharding.layout import Layout
from ....transport import world

# The error that is allowed, as a share of the tensor's size. transformers does its norms and its softmax in float32
# even in a float64 model, so that one cannot be much tighter.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
BEYOND_ROUNDING = 0.25  # in no dtype is a larger error excused
_SMALLEST_MASK = 9000  # old models hide a score by adding -10,000


class Pair(NamedTuple):
    """One of this rank's tensors, and the whole model's of which it should be a block."""

    ours: Tensor | None  # None for a gradient that never came
    whole: Tensor
    layout: Layout | None = None  # if it is known
    floor: float = 0.0  # the least scale to assume: a gradient that should be zero is all rounding
    ceiling: float = math.inf  # larger numbers are masks, such as -1e9, and would hide any error

    @property
    def is_replicated(self) -> bool:
        return self.layout is not None and not self.layout.spec.axes

    def matches(self, tolerance: float) -> bool:
        assert self.layout is not None
        if self.ours is None:
            return not self.whole.any()
        if self.layout.shape != self.whole.shape:
            return False
        return self.close(self.ours, self.layout.shard(self.whole), tolerance)

    def close(self, got: Tensor, want: Tensor, tolerance: float) -> bool:
        """Are two blocks close, on the scale of the whole tensor? Both the typical and the worst error count."""
        if got.shape != want.shape:
            return False
        got = got.to(want.device)
        if want.numel() == 0 or (got.dtype == want.dtype and torch.equal(got, want)):  # as most weights are
            return True
        if not (self.whole.is_floating_point() or self.whole.is_complex()):
            tolerance = 0
        got = as_real(got)
        want = as_real(want)

        # These tensors are as large as the model's, so we work in place.
        error = (got - want).abs_()
        if error.max().isnan():
            error.masked_fill_(got == want, 0)  # two equal infinities are no error
        sizes = as_real(self.whole).abs()
        if self.ceiling < math.inf:
            matching_masks = (want.abs() > self.ceiling) & (error <= tolerance * want.abs())
            error.masked_fill_(matching_masks, 0)
            sizes.masked_fill_(sizes > self.ceiling, 0)
        sizes.nan_to_num_(0, 0, 0)

        allowed_typically = tolerance * max(_root_mean_square(sizes), self.floor)
        allowed_at_worst = 4 * tolerance * max(sizes.max().item(), self.floor)
        return _root_mean_square(error) <= allowed_typically and error.max().item() <= allowed_at_worst


def tolerance_for(tensors: Iterable[Tensor]) -> float:
    """That of the coarsest arithmetic in use."""
    dtypes = {tensor.dtype for tensor in tensors}
    device = world.device().type
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    if device == "cuda" and torch.float32 in dtypes and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes | {torch.float64})


def ceiling_for(activation: Tensor) -> float:
    sizes = as_real(activation).abs()
    ordinary = sizes[sizes < _SMALLEST_MASK]
    return max(_SMALLEST_MASK, 100 * _typical_size(ordinary))


def floors_for(gradients: Mapping[str, Tensor | None]) -> dict[str, float]:
    """The bias of attention's keys has no gradient but for rounding, in proportion to the gradients around it."""
    sizes = {name: _typical_size(gradient) for name, gradient in gradients.items() if gradient is not None}
    largest = max(sizes.values(), default=0)
    largest_in: dict[str, float] = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        largest_in[module] = max(size, largest_in.get(module, 0))
    floors = {}
    for name in sizes:
        module = name.rpartition(".")[0]
        floors[name] = max(largest_in[module] / 20, largest / 1000, 1e-9)
    return floors


def as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.real + tensor.imag
    return tensor.double()


def _typical_size(tensor: Tensor) -> float:
    """The root mean square, with NaN and infinity counted as zero."""
    if tensor.numel() == 0:
        return 0.0
    tensor = as_real(tensor)
    size = _root_mean_square(tensor)
    return size if math.isfinite(size) else _root_mean_square(tensor.nan_to_num(0, 0, 0))


def _root_mean_square(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item() / math.sqrt(tensor.numel())
