"""What T5's stages and masks check of their arguments."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...policies.machinery.cuts import check_cut


class Stack(Protocol):
    """What a stage uses of transformers' `T5Stack`, which is the encoder or the decoder."""

    embed_tokens: nn.Module
    final_layer_norm: nn.Module
    dropout: nn.Module
    input_tensor: Tensor | None  # the stage adds this one, where Megatron has it

    def get_submodule(self, target: str) -> Any: ...


def check_t5(model: nn.Module) -> None:
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) != "t5":
        raise TypeError(f"a T5Stage is made from a transformers T5, not a {type(model).__name__}")
    # A stage calls the blocks itself, and works with the head's weight, so it never calls these.
    bypassed = [name for name in ("encoder", "decoder", "lm_head") if hasattr(model, name)]
    check_cut(model, ["", *bypassed])


def count_blocks(model: nn.Module, side: str) -> int:
    if not hasattr(model, side):
        return 0
    return len(getattr(model, side).block)


def chosen_blocks(model: nn.Module, side: str, given: Iterable[int] | None) -> list[int]:
    """The numbers of the blocks that were asked for, or of all of them."""
    every_block = range(count_blocks(model, side))
    chosen = list(every_block if given is None else given)
    if not set(chosen) <= set(every_block):
        raise ValueError(f"the {side} has blocks 0 to {len(every_block) - 1}, not {chosen}")
    return chosen


def checked_sizes(sizes: object, blocks: tuple[int, int], stages: int) -> tuple[Sequence[int], Sequence[int]]:
    """The number of blocks in each of the encoder's stages, and in each of the decoder's."""
    if isinstance(sizes, Sequence) and len(sizes) == 2 and all(map(_is_a_list_of_counts, sizes)):
        encoder, decoder = sizes
        if (sum(encoder), sum(decoder)) == blocks and len(encoder) + len(decoder) == stages:
            return encoder, decoder
    raise ValueError(
        f"for T5, sizes is (encoder's, decoder's): {stages} numbers in all, adding up to {blocks}"
    )


def _is_a_list_of_counts(side: object) -> bool:
    return isinstance(side, Sequence) and min(side, default=0) >= 0


def check_lengths(source: Tensor, target: Tensor) -> None:
    for lengths in source, target:
        one_for_each_row = lengths.ndim == 1 and len(lengths) > 0 and len(lengths) == len(source)
        if not one_for_each_row or lengths.min() < 0:
            raise ValueError("for each side, give one length, from 0 up, for each row of the batch")


def check_padding_masks(source: Tensor, target: Tensor) -> None:
    for mask in source, target:
        has_the_shape = mask.ndim == 2 and len(mask) == len(source)
        if not has_the_shape or ((mask != 0) & (mask != 1)).any():
            raise ValueError(
                "each mask is [batch, length], with 1 for a real token and 0 for padding; not token ids"
            )


def check_form(form: str, decoder_attention_mask: Tensor) -> None:
    if form == "dense":
        return
    if form not in ("compact", "unfused"):
        raise ValueError(f"form is 'dense', 'unfused' or 'compact', not {form!r}")
    is_padding = decoder_attention_mask == 0
    padding_before_a_token = is_padding[:, :-1] & ~is_padding[:, 1:]
    if padding_before_a_token.any():
        raise ValueError(f"form={form!r} has no decoder mask, so the decoder must be padded on the right")


def check_mask_fits(mask: Tensor, shape: tuple[int, int, int, int]) -> None:
    broadcasts = mask.ndim == 4 and all(size in (1, wanted) for size, wanted in zip(mask.shape, shape))
    if mask.dtype != torch.bool or not broadcasts:
        raise ValueError(
            f"a mask is boolean, True where hidden, and must fit {shape}; got {mask.dtype} {tuple(mask.shape)}. "
            "Convert transformers' masks with T5Masks.from_transformers."
        )
