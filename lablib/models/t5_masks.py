"""Attention masks for an encoder and a decoder, in Megatron's sense: **True means hidden**.

transformers and torch's fused attention mean the opposite by True. Masks are never built from token ids,
because T5's decoder starts with the id that also pads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .machinery.t5_checks import check_form, check_lengths, check_mask_fits, check_padding_masks

Mask = Tensor | tuple[Tensor, Tensor]  # a pair is the queries' padding and the keys'


class T5Masks(NamedTuple):
    """T5's three masks, indexed by [row, head, query, key]. `stage(..., **masks._asdict())` passes them on.

    For a batch of b, with S encoder tokens and D decoder tokens:

    form        encoder        decoder        cross
    "dense"     [b, 1, S, S]   [b, 1, D, D]   [b, 1, D, S]
    "unfused"   [b, 1, S, S]   None           [b, 1, D, S]
    "compact"   [b, 1, 1, S]   None           [b, 1, 1, D] and [b, 1, 1, S]

    With no decoder mask the decoder still hides the future, and so any padding on the right.
    """

    encoder_attn_mask: Tensor
    decoder_attn_mask: Tensor | None
    encoder_decoder_attn_mask: Mask

    @staticmethod
    def from_lengths(
        encoder: Sequence[int] | Tensor, decoder: Sequence[int] | Tensor, *, form: str = "dense"
    ) -> "T5Masks":
        """From each row's number of real tokens, for rows that are padded on the right to the longest."""
        source_lengths = torch.as_tensor(encoder)
        target_lengths = torch.as_tensor(decoder)
        check_lengths(source_lengths, target_lengths)
        return T5Masks.from_transformers(
            _real_tokens(source_lengths), _real_tokens(target_lengths), form=form
        )

    @staticmethod
    def from_transformers(
        attention_mask: Tensor, decoder_attention_mask: Tensor, *, form: str = "dense"
    ) -> "T5Masks":
        """From [b, S] and [b, D] masks in which 1 marks a real token."""
        check_padding_masks(attention_mask, decoder_attention_mask)
        check_form(form, decoder_attention_mask)
        source_keys = padded_keys(attention_mask)  # [b, 1, 1, S]
        target_keys = padded_keys(decoder_attention_mask)  # [b, 1, 1, D]
        if form == "compact":
            return T5Masks(source_keys, None, (target_keys, source_keys))

        # A pair of tokens is hidden if either the query or the key is padding.
        source_queries = source_keys.mT  # [b, 1, S, 1]
        target_queries = target_keys.mT  # [b, 1, D, 1]
        encoder = source_queries | source_keys
        cross = target_queries | source_keys
        if form == "unfused":
            return T5Masks(encoder, None, cross)

        length = target_keys.shape[-1]
        decoder = target_queries | target_keys | future(length, target_keys.device)
        return T5Masks(encoder, decoder, cross)

    def to_transformers(self) -> tuple[Tensor, Tensor]:
        """Return `attention_mask` and `decoder_attention_mask`, in which 1 marks a real token."""
        # A token is padding if, as a key, it is hidden from every query; or if, as a query, it may see no key.
        source_padding = self.encoder_attn_mask.all(dim=-2)[:, 0]
        cross = self.encoder_decoder_attn_mask
        if self.decoder_attn_mask is not None:
            target_padding = self.decoder_attn_mask.all(dim=-1)[:, 0]
        elif isinstance(cross, tuple):
            target_keys = cross[0]
            target_padding = target_keys[:, 0, 0]
        else:
            target_padding = cross.all(dim=-1)[:, 0]
        return (~source_padding).long(), (~target_padding).long()


def additive(mask: Mask | None, queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor | None:
    """Turn a mask into what attention adds to its scores: 0 where a key is shown, and a huge negative number where not.

    `queries` and `keys` are [batch, length, hidden]. If `causal`, the future is hidden too.
    """
    shape = (len(queries), 1, queries.shape[1], keys.shape[1])
    hidden = None
    if mask is not None:
        hidden = _in_four_dimensions(mask)
        check_mask_fits(hidden, shape)
        hidden = hidden.to(queries.device)
    if causal:
        ahead = future(queries.shape[1], queries.device)
        hidden = ahead if hidden is None else hidden | ahead
    if hidden is None:
        return None

    # It is finite, so that a query with every key hidden gets an average of the values, and not NaN.
    very_negative = torch.finfo(queries.dtype).min / 2
    penalty = hidden.to(queries.dtype) * very_negative
    return penalty.expand(shape)


def future(length: int, device: torch.device) -> Tensor:
    """The causal mask, [length, length]: True where the key comes after the query."""
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def padded_keys(attention_mask: Tensor) -> Tensor:
    """From transformers' [batch, length] mask to one of [batch, 1, 1, length] that hides the padding."""
    is_padding = attention_mask == 0
    return is_padding[:, None, None, :]


def _real_tokens(lengths: Tensor) -> Tensor:
    """[batch, the longest length], True at the first `length` positions of each row."""
    positions = torch.arange(int(lengths.max()), device=lengths.device)
    return positions < lengths[:, None]


def _in_four_dimensions(mask: Mask) -> Tensor:
    if isinstance(mask, tuple | list):
        mask = mask[1]  # nobody reads a padded query's result, so only the keys' padding matters
    if mask.ndim == 3:
        return mask[:, None]  # the same for every head
    return mask
