"""The two ways to split y = x Wᵀ + b. A column layer feeds a row layer with no message in between.

Layouts in the margins are for [tokens, features] on a mesh with one axis.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding import patterns
from ..sharding.layout import in_part_order
from ..sharding.machinery.parameters import owes_a_sum
from ..sharding.placement import whole_layout
from .base import ParallelModule, Parts, fresh, split_layout
from .machinery.takeover import stock_class


def is_transposed(linear: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as [in, out]. Its shards keep that form."""
    return stock_class(linear, nn.Linear).__name__ == "Conv1D"


class _ParallelLinear(ParallelModule):
    weight: nn.Parameter
    bias: nn.Parameter | None
    in_features: int
    out_features: int
    _kind = nn.Linear

    @classmethod
    def from_linear(cls, linear: nn.Linear, axis: Axis, **options: Any) -> Self:
        """This rank's share of `linear`, with the constructor's options. Every rank passes the same weights."""
        return cls._from(linear, axis, options)

    def _start(self, whole: nn.Linear, axis: Axis) -> None:
        ParallelModule.__init__(self, axis)
        self._transposed = is_transposed(whole)
        self.out_features, self.in_features = (whole.weight.T if self._transposed else whole.weight).shape

    def reset_parameters(self) -> None:
        """Draw the whole layer as torch does, and keep this rank's block."""
        whole = nn.Linear(
            self.in_features, self.out_features, self.bias is not None, "cpu", self.weight.dtype
        )
        self._keep_blocks_of(whole, self._transposed)

    @property
    def _matrix(self) -> Tensor:
        return self.weight.T if self._transposed else self.weight

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, weight {self.layouts['weight'].spec}"


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes some of the output features, from the whole input.

    gather_output: join the outputs, so that every rank gets all of them.
    heads: the outputs form this many heads, which must not be cut.
    parts: the outputs are several fused projections (3, or their widths); each is split on its own.
    sequence_dim: the input arrives split along this dimension (sequence parallelism), and is gathered.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        axis: Axis,
        *,
        bias: bool = True,
        gather_output: bool = False,
        heads: int | None = None,
        parts: Parts = 1,
        sequence_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        whole = fresh(nn.Linear, in_features, out_features, bias, axis=axis, device=device, dtype=dtype)
        self._split(
            whole, axis, gather_output=gather_output, heads=heads, parts=parts, sequence_dim=sequence_dim
        )

    def _split(
        self,
        whole: nn.Linear,
        axis: Axis,
        *,
        gather_output: bool = False,
        heads: int | None = None,
        parts: Parts = 1,
        sequence_dim: int | None = None,
    ) -> None:
        self._start(whole, axis)
        self.gather_output, self.sequence_dim = gather_output, sequence_dim
        outputs = 1 if self._transposed else 0
        self._keep_shard(
            "weight", whole.weight, split_layout(whole.weight, outputs, axis, heads=heads, parts=parts)
        )
        if whole.bias is None:
            self.bias = None
        else:
            self._keep_shard("bias", whole.bias, split_layout(whole.bias, 0, axis, heads=heads, parts=parts))

    @staticmethod
    def _whole_ends(options: dict[str, Any]) -> tuple[bool, bool]:
        return options.get("sequence_dim") is None, options.get("gather_output", False)

    def forward(self, x: Tensor) -> Tensor:
        if self.sequence_dim is None:
            x = patterns.identity_fwd_allreduce_bwd(x, self.axis)  # RR
        else:
            x = patterns.gather_fwd_reducescatter_bwd(x, self.axis, dim=self.sequence_dim)  # S0R becomes RR
        y = F.linear(x, self._matrix, self.bias)  # RS0
        return self._gather(y) if self.gather_output else y

    def _gather(self, y: Tensor) -> Tensor:
        layout, dim = self.layouts["weight"], int(self._transposed)
        y = patterns.gather_fwd_split_bwd(y, self.axis, dim=-1, sizes=layout.block_sizes(dim))
        return in_part_order(y, -1, layout.cuts(dim))


class RowParallelLinear(_ParallelLinear):
    """Each rank multiplies some of the input features, and the ranks add up their results.

    input_is_split: the input is this rank's block, as a column layer leaves it. If False, it is whole.
    heads: the inputs form this many heads, which must not be cut.
    sequence_dim: leave the output split along this dimension (sequence parallelism).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        axis: Axis,
        *,
        bias: bool = True,
        input_is_split: bool = True,
        heads: int | None = None,
        sequence_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        whole = fresh(nn.Linear, in_features, out_features, bias, axis=axis, device=device, dtype=dtype)
        self._split(whole, axis, input_is_split=input_is_split, heads=heads, sequence_dim=sequence_dim)

    def _split(
        self,
        whole: nn.Linear,
        axis: Axis,
        *,
        input_is_split: bool = True,
        heads: int | None = None,
        sequence_dim: int | None = None,
    ) -> None:
        self._start(whole, axis)
        self.input_is_split, self.sequence_dim = input_is_split, sequence_dim
        inputs = 0 if self._transposed else 1
        self._keep_shard("weight", whole.weight, split_layout(whole.weight, inputs, axis, heads=heads))
        if whole.bias is None:
            self.bias = None
            return
        self._keep_shard("bias", whole.bias, whole_layout(whole.bias, axis.mesh))
        if sequence_dim is not None:
            owes_a_sum(self, "bias", axis)  # each rank adds it to only some tokens

    @staticmethod
    def _whole_ends(options: dict[str, Any]) -> tuple[bool, bool]:
        return not options.get("input_is_split", True), options.get("sequence_dim") is None

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(self._own_features(x), self._matrix)  # x: RS0, y: RR+P0
        if self.sequence_dim is None:
            y = patterns.allreduce_fwd_identity_bwd(y, self.axis)  # RR
        else:
            y = patterns.reducescatter_fwd_gather_bwd(y, self.axis, dim=self.sequence_dim)  # S0R
        return y if self.bias is None else y + self.bias.to(y.dtype)  # after the sum, so it counts once

    def _own_features(self, x: Tensor) -> Tensor:
        expected = self._matrix.shape[1] if self.input_is_split else self.in_features
        if x.shape[-1] != expected:
            raise ValueError(
                f"this layer expects {expected} input features here, not {x.shape[-1]}. Of its {self.in_features}, "
                f"it takes this rank's {self._matrix.shape[1]} with input_is_split=True, and all with False."
            )
        if self.input_is_split:
            return x
        widths = self.layouts["weight"].block_sizes(1 - self._transposed)
        return patterns.split_fwd_gather_bwd(x, self.axis, dim=-1, sizes=widths)
