"""`verify` gives one batch to transformers' T5 and to its stages, which name their masks differently."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...policies.machinery.families import Keywords
from ..t5_masks import T5Masks, padded_keys

if TYPE_CHECKING:
    from transformers import T5ForConditionalGeneration


def t5_keywords(
    model: "T5ForConditionalGeneration", given: Mapping[str, Any], labels: Tensor | None
) -> Keywords:
    """`given` may hold transformers' masks, or the three of `T5Masks`."""
    whole = dict(given)
    if labels is not None and "decoder_input_ids" not in whole:
        whole["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    if all(name in whole for name in T5Masks._fields):
        masks = T5Masks(*[whole.pop(name) for name in T5Masks._fields])
        whole["attention_mask"], whole["decoder_attention_mask"] = masks.to_transformers()

    stages = dict(whole)
    if "attention_mask" in stages:
        source_padding = padded_keys(stages.pop("attention_mask"))
        stages["encoder_attn_mask"] = source_padding
        stages["encoder_decoder_attn_mask"] = source_padding
    if "decoder_attention_mask" in stages:
        stages["decoder_attn_mask"] = padded_keys(stages.pop("decoder_attention_mask"))
    return Keywords(whole, stages)
