"""An embedding table, split by rows (the vocabulary) or by columns (the features)."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding import patterns
from ..sharding.lookup import embed_own_ids
from .base import ParallelModule, fresh, split_layout


class _ParallelEmbedding(ParallelModule):
    weight: nn.Parameter
    _kind = nn.Embedding

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, axis: Axis, **options: Any) -> Self:
        """This rank's share of `embedding`, with the constructor's options. Every rank passes the same weights."""
        return cls._from(embedding, axis, options)

    @classmethod
    def _check(cls, whole: nn.Module, axis: Axis, options: dict[str, Any]) -> None:
        if whole.max_norm is not None or whole.scale_grad_by_freq or whole.sparse:
            raise ValueError(
                "a split embedding supports padding_idx, but not max_norm, scale_grad_by_freq or sparse"
            )
        super()._check(whole, axis, options)

    def reset_parameters(self) -> None:
        """Draw the whole table as torch does, and keep this rank's block."""
        sizes = self.num_embeddings, self.embedding_dim
        self._keep_blocks_of(nn.Embedding(*sizes, self.padding_idx, device="cpu", dtype=self.weight.dtype))

    def _keep(self, whole: nn.Embedding, axis: Axis, dim: int, heads: int | None = None) -> None:
        ParallelModule.__init__(self, axis)
        self.num_embeddings, self.embedding_dim = whole.weight.shape
        self.padding_idx = whole.padding_idx
        self._keep_shard("weight", whole.weight, split_layout(whole.weight, dim, axis, heads=heads))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings} x {self.embedding_dim}, weight {self.layouts['weight'].spec}"


class VocabParallelEmbedding(_ParallelEmbedding):
    """Each rank holds the rows of some ids. It gives zeros for the others, and the ranks add up."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        axis: Axis,
        *,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        whole = fresh(
            nn.Embedding, num_embeddings, embedding_dim, padding_idx, axis=axis, device=device, dtype=dtype
        )
        self._split(whole, axis)

    def _split(self, whole: nn.Embedding, axis: Axis) -> None:
        self._keep(whole, axis, 0)
        if self.num_embeddings < axis.size:
            raise ValueError(
                f"{self.num_embeddings} ids cannot be split over {axis.size} ranks: use fewer ranks"
            )
        ((self.own_ids,), _) = self.layouts["weight"].ranges()

    def forward(self, ids: Tensor) -> Tensor:
        y = embed_own_ids(ids, self.weight, self.own_ids, self.num_embeddings, self.padding_idx)  # RR+P0
        return patterns.allreduce_fwd_identity_bwd(y, self.axis)  # RR


class FeatureParallelEmbedding(_ParallelEmbedding):
    """Each rank holds some of the features of every id.

    gather_output: join the features, so that every rank gets all of them.
    heads: the features form this many heads, which must not be cut.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        axis: Axis,
        *,
        padding_idx: int | None = None,
        gather_output: bool = False,
        heads: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        whole = fresh(
            nn.Embedding, num_embeddings, embedding_dim, padding_idx, axis=axis, device=device, dtype=dtype
        )
        self._split(whole, axis, gather_output=gather_output, heads=heads)

    def _split(
        self, whole: nn.Embedding, axis: Axis, *, gather_output: bool = False, heads: int | None = None
    ) -> None:
        self._keep(whole, axis, 1, heads)
        self.gather_output = gather_output

    @staticmethod
    def _whole_ends(options: dict[str, Any]) -> tuple[bool, bool]:
        return True, options.get("gather_output", False)

    def forward(self, ids: Tensor) -> Tensor:
        y = F.embedding(ids, self.weight, self.padding_idx)  # RS0
        if not self.gather_output:
            return y
        widths = self.layouts["weight"].block_sizes(1)
        return patterns.gather_fwd_split_bwd(y, self.axis, dim=-1, sizes=widths)  # RR
