"""The two ways to split y = x Wᵀ + b. A column layer feeds a row layer with no message in between.

The names are those of the maths, where a column of Wᵀ makes one output feature. torch stores W, as
[out, in], so a column layer keeps rows of `weight`. Layouts in the margins are for a mesh with one axis,
and for activations of shape [tokens, features].

The base class is plumbing. Read its `_matrix` as this rank's block of W, `_out_dim` as 0 and `_in_dim` as 1.
They have names because GPT-2 stores its weights transposed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding import patterns
from ..sharding.layout import in_part_order
from ..sharding.machinery.parameters import shard_parameter, sum_gradient_over
from ..sharding.placement import whole_layout
from .blocks import Parts, build_whole, split_layout
from .machinery.modules import Options, ParallelLinear
from .machinery.takeover import Ends


class ColumnParallelLinear(ParallelLinear):
    """Each rank computes some of the output features, from the whole input.

    gather_output: join the outputs, so that every rank gets all of them.
    heads: the outputs form this many attention heads, and each head stays on one rank.
    parts: the outputs are several layers' joined end to end, such as q, k and v. Give their number or their
        widths. Each is split on its own.
    sequence_dim: each rank has only some of the tokens, along this dimension, so they are gathered first.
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
        whole = build_whole(nn.Linear, in_features, out_features, bias, axis=axis, device=device, dtype=dtype)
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
        """Keep this rank's output features of `whole`. `from_linear` calls this with an existing nn.Linear."""
        self._start(whole, axis)  # runs nn.Module.__init__, and sets self.axis
        self.gather_output = gather_output
        self.sequence_dim = sequence_dim

        self.layouts["weight"] = split_layout(whole.weight, self._out_dim, axis, heads=heads, parts=parts)
        self.weight = shard_parameter(whole.weight, self.layouts["weight"])  # [out, in]: S0R
        if whole.bias is None:
            self.bias = None
        else:
            self.layouts["bias"] = split_layout(whole.bias, 0, axis, heads=heads, parts=parts)
            self.bias = shard_parameter(whole.bias, self.layouts["bias"])  # [out]: S0
        for name in self.layouts:
            sum_gradient_over(
                self, name, axis
            )  # only if several ranks hold one block, as of a key-value head

    def forward(self, x: Tensor) -> Tensor:
        if self.sequence_dim is None:
            x = patterns.identity_fwd_allreduce_bwd(x, self.axis)  # RR
        else:
            x = patterns.gather_fwd_reducescatter_bwd(x, self.axis, dim=self.sequence_dim)  # S0R becomes RR
        y = F.linear(x, self._matrix, self.bias)  # RS0
        if self.gather_output:
            y = self._gather(y)  # RR
        return y

    def _gather(self, y: Tensor) -> Tensor:
        """Join the ranks' output features, in the order in which the whole layer would give them."""
        layout = self.layouts["weight"]
        y = patterns.gather_fwd_split_bwd(y, self.axis, dim=-1, sizes=layout.block_sizes(self._out_dim))
        return in_part_order(y, -1, layout.cuts(self._out_dim))  # q0 k0 q1 k1 becomes q0 q1 k0 k1

    @staticmethod
    def _ends(options: Options) -> Ends:
        """Plumbing: `from_linear` keeps a layer's hooks only if they will still see whole tensors."""
        return Ends(
            whole_input=options.get("sequence_dim") is None,
            whole_output=bool(options.get("gather_output", False)),
        )


class RowParallelLinear(ParallelLinear):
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
        whole = build_whole(nn.Linear, in_features, out_features, bias, axis=axis, device=device, dtype=dtype)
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
        """Keep this rank's input features of the weight, and all of the bias. `from_linear` comes here too."""
        self._start(whole, axis)  # runs nn.Module.__init__, and sets self.axis
        self.input_is_split = input_is_split
        self.sequence_dim = sequence_dim

        self.layouts["weight"] = split_layout(whole.weight, self._in_dim, axis, heads=heads)
        self.weight = shard_parameter(whole.weight, self.layouts["weight"])  # [out, in]: RS0
        if whole.bias is None:
            self.bias = None
        else:
            self.layouts["bias"] = whole_layout(whole.bias, axis.mesh)
            self.bias = shard_parameter(whole.bias, self.layouts["bias"])  # [out]: R
            if sequence_dim is not None:
                sum_gradient_over(self, "bias", axis)  # each rank adds it to only some tokens

    def forward(self, x: Tensor) -> Tensor:
        self._check_width(x, self.input_is_split)
        if not self.input_is_split:
            widths = self.layouts["weight"].block_sizes(self._in_dim)
            x = patterns.split_fwd_gather_bwd(x, self.axis, dim=-1, sizes=widths)  # RR becomes RS0
        y = F.linear(x, self._matrix)  # RS0 gives RR+P0
        if self.sequence_dim is None:
            y = patterns.allreduce_fwd_identity_bwd(y, self.axis)  # RR
        else:
            y = patterns.reducescatter_fwd_gather_bwd(y, self.axis, dim=self.sequence_dim)  # S0R
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)  # after the sum, so that it counts once
        return y

    @staticmethod
    def _ends(options: Options) -> Ends:
        return Ends(
            whole_input=not options.get("input_is_split", True),
            whole_output=options.get("sequence_dim") is None,
        )
