"""What changes around a split output head: the loss, and generation."""

import functools
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import comm
from ..comm import Axis
from ..layers.linear import ColumnParallelLinear
from ..layers.loss import vocab_parallel_cross_entropy
from ..sharding.randomness import generator_of
from ..transport.transformers_internals import leave_static_cache_unsized


def adapt_generate(model: Any, axis: Axis) -> None:
    vars(model)["generate"] = functools.partial(_generate_together, model, axis, vars(model).get("generate"))
    if axis.size > 1:
        leave_static_cache_unsized(model)


def adapt_head(model: Any, axis: Axis) -> None:
    """Leave the logits split, and have `labels=` use the loss that never joins them."""
    model.lm_head.gather_output = False
    if model.config.is_encoder_decoder:  # T5 has its loss built in, with no way to swap it
        forward = functools.partial(_seq2seq_forward, model, axis)
        model.forward = functools.update_wrapper(forward, model.forward)
    else:
        model.loss_function = functools.partial(_next_token_loss, axis)


def _seq2seq_forward(model: Any, axis: Axis, /, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
    if labels is None:
        return type(model).forward(model, *args, **kwargs)
    given = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
    if given.get("decoder_input_ids") is None and given.get("decoder_inputs_embeds") is None:
        kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    output = type(model).forward(model, *args, **kwargs)
    loss = vocab_parallel_cross_entropy(output[0], labels, axis)
    return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)


def _next_token_loss(
    axis: Axis,
    logits: Tensor,
    labels: Tensor,
    num_items_in_batch: Any = None,
    shift_labels: Any = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    loss = functools.partial(vocab_parallel_cross_entropy, logits, targets, axis, ignore_index=ignore_index)
    return loss() if num_items_in_batch is None else loss(reduction="sum") / num_items_in_batch


def _generate_together(model: Any, axis: Axis, replaced: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ranks that share a model must pick the same tokens: from whole logits, with the first one's random state."""
    config = (
        kwargs.get("generation_config") or (args[1] if len(args) > 1 else None) or model.generation_config
    )
    sampling = kwargs.get("do_sample", config.do_sample or model.generation_config.do_sample)
    source = generator_of(model.device)
    own = source.get_state()
    if sampling:
        source.set_state(comm.broadcast(own.to(model.device), axis).cpu())
    head = getattr(model, "lm_head", None)
    leaves_logits_split = isinstance(head, ColumnParallelLinear) and not head.gather_output
    if leaves_logits_split:
        model.lm_head.gather_output = True
    try:
        return replaced(*args, **kwargs) if replaced else type(model).generate(model, *args, **kwargs)
    finally:
        if leaves_logits_split:
            model.lm_head.gather_output = False
        if sampling and axis.index:
            source.set_state(own)
