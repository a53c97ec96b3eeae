"""An embedding lookup in some of a table's rows."""

import torch.nn.functional as F
from torch import Tensor

from .machinery.ids import refuse_unknown_ids


def embed_own_ids(ids: Tensor, rows: Tensor, own: range, vocabulary: int, padding_idx: int | None) -> Tensor:
    """Look `ids` up in `rows`, which are the table's rows for the ids in `own`.

    Any other id gives zeros, so the ranks' results add up to the lookup in the whole table.
    """
    padding_row = None
    if padding_idx is not None and padding_idx in own:
        padding_row = padding_idx - own.start

    elsewhere = (ids < own.start) | (ids >= own.stop)
    local_ids = (ids - own.start).masked_fill(elsewhere, 0)  # any row will do: they are zeroed below
    found = F.embedding(local_ids, rows, padding_row)
    found = found.masked_fill(elsewhere.unsqueeze(-1), 0)
    return refuse_unknown_ids(found, ids, vocabulary)
