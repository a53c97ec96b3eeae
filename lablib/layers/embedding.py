"""An embedding table, split by rows (the vocabulary) or by columns (the features).

Layouts in the margins are for a mesh with one axis, and for activations of shape [tokens, features].
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding import patterns
from ..sharding.lookup import embed_own_ids
from ..sharding.machinery.parameters import shard_parameter
from .blocks import build_whole, split_layout
from .machinery.modules import Options, ParallelEmbedding
from .machinery.takeover import Ends


class VocabParallelEmbedding(ParallelEmbedding):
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
        whole = build_whole(
            nn.Embedding, num_embeddings, embedding_dim, padding_idx, axis=axis, device=device, dtype=dtype
        )
        self._split(whole, axis)

    def _split(self, whole: nn.Embedding, axis: Axis) -> None:
        """Keep this rank's rows of the table. `from_embedding` comes here too."""
        self._start(whole, axis)
        self.layouts["weight"] = split_layout(whole.weight, 0, axis)
        self.weight = shard_parameter(whole.weight, self.layouts["weight"])  # [ids, features]: S0R
        if self.num_embeddings < axis.size:
            raise ValueError(
                f"{self.num_embeddings} ids cannot be split over {axis.size} ranks: use fewer ranks"
            )
        own_rows, _ = self.layouts["weight"].ranges()
        self.own_ids = own_rows[0]  # there is a range for each fused part, and a table has just one

    def forward(self, ids: Tensor) -> Tensor:
        y = embed_own_ids(ids, self.weight, self.own_ids, self.num_embeddings, self.padding_idx)  # RR+P0
        return patterns.allreduce_fwd_identity_bwd(y, self.axis)  # RR


class FeatureParallelEmbedding(ParallelEmbedding):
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
        whole = build_whole(
            nn.Embedding, num_embeddings, embedding_dim, padding_idx, axis=axis, device=device, dtype=dtype
        )
        self._split(whole, axis, gather_output=gather_output, heads=heads)

    def _split(
        self, whole: nn.Embedding, axis: Axis, *, gather_output: bool = False, heads: int | None = None
    ) -> None:
        """Keep this rank's columns of the table. `from_embedding` comes here too."""
        self._start(whole, axis)
        self.gather_output = gather_output
        self.layouts["weight"] = split_layout(whole.weight, 1, axis, heads=heads)
        self.weight = shard_parameter(whole.weight, self.layouts["weight"])  # [ids, features]: RS0

    def forward(self, ids: Tensor) -> Tensor:
        y = F.embedding(ids, self.weight, self.padding_idx)  # RS0
        if self.gather_output:
            widths = self.layouts["weight"].block_sizes(1)
            y = patterns.gather_fwd_split_bwd(y, self.axis, dim=-1, sizes=widths)  # RR
        return y

    @staticmethod
    def _ends(options: Options) -> Ends:
        return Ends(whole_input=True, whole_output=bool(options.get("gather_output", False)))
