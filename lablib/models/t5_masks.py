"""Attention masks for an encoder and a decoder, in Megatron's sense: **True means hidden**.

transformers and torch's fused attention mean the opposite by True. Masks are never built from token ids,
because T5's decoder starts with the id that also pads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class T5Masks(NamedTuple):
    """For a batch of b, with S encoder tokens and D decoder tokens. `stage(..., **masks._asdict())` passes them on.

    form        encoder        decoder        cross
    "dense"     [b, 1, S, S]   [b, 1, D, D]   [b, 1, D, S]
    "unfused"   [b, 1, S, S]   None           [b, 1, D, S]
    "compact"   [b, 1, 1, S]   None           [b, 1, 1, D] and [b, 1, 1, S]      None: causal is implied
    """

    encoder_attn_mask: Tensor
    decoder_attn_mask: Tensor | None
    encoder_decoder_attn_mask: Tensor | tuple[Tensor, Tensor]

    @staticmethod
    def from_lengths(
        encoder: Sequence[int] | Tensor, decoder: Sequence[int] | Tensor, *, form: str = "dense"
    ) -> "T5Masks":
        """For rows that are padded on the right, to the longest."""
        rows = [torch.as_tensor(lengths) for lengths in (encoder, decoder)]
        if any(n.ndim != 1 or not len(n) or len(n) != len(rows[0]) or n.min() < 0 for n in rows):
            raise ValueError("for each side, give one length, from 0 up, for each row of the batch")
        source, target = (torch.arange(int(n.max()), device=n.device) < n[:, None] for n in rows)
        return T5Masks.from_transformers(source, target, form=form)

    @staticmethod
    def from_transformers(
        attention_mask: Tensor, decoder_attention_mask: Tensor, *, form: str = "dense"
    ) -> "T5Masks":
        """From [b, S] and [b, D] masks in which 1 marks a real token."""
        given = attention_mask, decoder_attention_mask
        if any(m.ndim != 2 or len(m) != len(given[0]) or ((m != 0) & (m != 1)).any() for m in given):
            raise ValueError(
                "each mask is [batch, length], with 1 for a real token and 0 for padding; not token ids"
            )
        source, target = ((mask == 0)[:, None, None, :] for mask in given)
        if form in ("compact", "unfused"):
            if (target[..., :-1] & ~target[..., 1:]).any():
                raise ValueError(
                    f"form={form!r} has no decoder mask, so the decoder must be padded on the right"
                )
        elif form != "dense":
            raise ValueError(f"form is 'dense', 'unfused' or 'compact', not {form!r}")
        if form == "compact":
            return T5Masks(source, None, (target, source))
        own = target | target.mT | future(target.shape[-1], target.device) if form == "dense" else None
        return T5Masks(source | source.mT, own, target.mT | source)

    def to_transformers(self) -> tuple[Tensor, Tensor]:
        """`attention_mask` and `decoder_attention_mask`, in which 1 marks a real token."""
        cross = self.encoder_decoder_attn_mask
        if self.decoder_attn_mask is not None:
            target = self.decoder_attn_mask.all(-1)[:, 0]
        else:
            target = cross[0][:, 0, 0] if isinstance(cross, tuple) else cross.all(-1)[:, 0]
        return (~self.encoder_attn_mask.all(-2)[:, 0]).long(), (~target).long()


def future(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def additive(mask: Any, queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor | None:
    """What to add to the scores. It is finite, so a row that hides everything gives an average, not NaN."""
    if isinstance(mask, tuple | list):
        mask = mask[1]  # of a pair, only the keys' padding changes a result
    wanted = len(queries), 1, queries.shape[1], keys.shape[1]
    if mask is not None:
        mask = mask[:, None] if mask.ndim == 3 else mask
        fits = mask.ndim == 4 and all(n in (1, m) for n, m in zip(mask.shape, wanted))
        if mask.dtype != torch.bool or not fits:
            raise ValueError(
                f"a mask is boolean, True where hidden, and must fit {wanted}; got {mask.dtype} {tuple(mask.shape)}. "
                "Convert transformers' masks with T5Masks.from_transformers."
            )
        mask = mask.to(queries.device)
    if causal:
        ahead = future(wanted[2], queries.device)[None, None]
        mask = ahead if mask is None else mask | ahead
    if mask is None:
        return None
    return (mask.to(queries.dtype) * (torch.finfo(queries.dtype).min / 2)).expand(wanted)
