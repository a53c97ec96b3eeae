"""T5 in pipeline stages, by Megatron's contract, over transformers' own blocks."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Mesh
from ..layers.linear import ColumnParallelLinear
from ..layers.loss import vocab_parallel_cross_entropy
from ..policies.machinery.cuts import check_cut
from ..sharding import patterns
from ..transport.torch_internals import child_dict, set_child_dict
from .t5_masks import additive

_ATTENTION = "block.0.layer.0.SelfAttention"  # a side's one table of position biases lives here


class T5Stage(nn.Module):
    """Some blocks of a transformers T5, whole or already split by `parallelize`. It shares their weights and names.

    encoder_layers, decoder_layers: the blocks to hold. By default, all of each side that is added.
    pre_process: embed the ids. Otherwise the stack reads what `set_input_tensor` was given.
    post_process: apply the side's final norm and, in the decoder, the head.
    parallel_output: leave the logits split by vocabulary.
    Hidden states go in and out as [sequence, batch, hidden].
    """

    def __init__(
        self,
        model: Any,
        *,
        add_encoder: bool = True,
        add_decoder: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        encoder_layers: Iterable[int] | None = None,
        decoder_layers: Iterable[int] | None = None,
        parallel_output: bool = True,
    ) -> None:
        super().__init__()
        if getattr(getattr(model, "config", None), "model_type", None) != "t5":
            raise TypeError(f"a T5Stage is made from a transformers T5, not a {type(model).__name__}")
        check_t5(model)
        self.add_encoder, self.add_decoder = add_encoder, add_decoder and hasattr(model, "decoder")
        self.pre_process, self.post_process, self.parallel_output = pre_process, post_process, parallel_output
        if not (self.add_encoder or self.add_decoder):
            raise ValueError("a stage needs an encoder or a decoder: set add_encoder or add_decoder")
        self.layers: dict[str, list[int]] = {}
        self.paths = ["shared"] * pre_process + ["lm_head"] * (post_process and self.add_decoder)
        if self.add_encoder:
            self._add("encoder", len(model.encoder.block), encoder_layers)
        if self.add_decoder:
            self._add("decoder", len(model.decoder.block), decoder_layers)
        kept: Any = child_dict(keep_only(model, self.paths))
        self.shared, self.encoder = kept.get("shared"), kept.get("encoder")
        self.decoder, self.lm_head = kept.get("decoder"), kept.get("lm_head")
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.input_tensor = None
        self.encoder_hidden_state: Tensor | None = None
        self._scale = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1.0
        self.training = model.training

    def _add(self, side: str, blocks: int, given: Iterable[int] | None) -> None:
        self.layers[side] = list(range(blocks) if given is None else given)
        if not set(self.layers[side]) <= set(range(blocks)):
            raise ValueError(f"the {side} has blocks 0 to {blocks - 1}, not {self.layers[side]}")
        own = [*(f"block.{i}" for i in self.layers[side]), f"{_ATTENTION}.relative_attention_bias", "dropout"]
        own += ["embed_tokens"] * self.pre_process + ["final_layer_norm"] * self.post_process
        self.paths += [f"{side}.{path}" for path in own]

    def set_input_tensor(self, tensors: Tensor | Sequence[Tensor | None] | None) -> None:
        """With an encoder: [x]. Decoder only: [encoder output], or [x, encoder output] after the first stage."""
        tensors = list(tensors) if isinstance(tensors, Sequence) else [tensors]
        if self.add_encoder and len(tensors) == 1:
            self.encoder.input_tensor = tensors[0]
        elif not self.add_encoder and len(tensors) in (1, 2):
            self.decoder.input_tensor, self.encoder_hidden_state = [None, *tensors][-2:]
        else:
            wanted = (
                "one tensor" if self.add_encoder else "[encoder output] or [hidden states, encoder output]"
            )
            raise ValueError(f"this stage takes {wanted}, not {len(tensors)}")

    def forward(
        self,
        encoder_input_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_attn_mask: Any = None,
        decoder_attn_mask: Any = None,
        encoder_decoder_attn_mask: Any = None,
        lm_labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        output_encoder_hidden_only: bool = False,
    ) -> Any:
        """The encoder's output, the decoder's hidden states, logits [batch, sequence, ...], or each token's loss."""
        memory = encoder_hidden_states
        if memory is None and self.add_encoder:
            memory = self._side("encoder", encoder_input_ids, encoder_attn_mask)
        memory = self.encoder_hidden_state if memory is None else memory
        if not self.add_decoder or output_encoder_hidden_only:
            return memory
        if memory is None:
            raise ValueError("the decoder needs the encoder's output: call set_input_tensor first")
        hidden = self._side(
            "decoder", decoder_input_ids, decoder_attn_mask, memory, encoder_decoder_attn_mask
        )
        return hidden if self.lm_head is None else self._head(hidden.transpose(0, 1) * self._scale, lm_labels)

    def _side(
        self, side: str, ids: Tensor | None, mask: Any, memory: Tensor | None = None, cross: Any = None
    ) -> Tensor:
        stack = getattr(self, side)
        if (given := ids if self.pre_process else stack.input_tensor) is None:
            raise ValueError(
                f"this stage needs {f'{side}_input_ids' if self.pre_process else 'set_input_tensor first'}"
            )
        x = stack.dropout(stack.embed_tokens(given)) if self.pre_process else given.transpose(0, 1)
        # Each stage works the bias out from its own copy of the table, so only hidden states need travel.
        bias = stack.get_submodule(_ATTENTION).compute_bias(x.shape[1], x.shape[1])
        mask = additive(mask, x, x, causal=side == "decoder")
        if memory is not None:
            memory = memory.transpose(0, 1)
            cross = additive(cross, x, memory)
        for i in self.layers[side]:
            x = stack.get_submodule(f"block.{i}")(x, mask, bias, memory, cross)[0]
        return (stack.dropout(stack.final_layer_norm(x)) if self.post_process else x).transpose(0, 1)

    def _head(self, x: Tensor, labels: Tensor | None) -> Tensor:
        head, split = self.lm_head, isinstance(self.lm_head, ColumnParallelLinear)
        axis = head.axis if split else Mesh()[0]
        logits = F.linear(patterns.identity_fwd_allreduce_bwd(x, axis), head.weight) if split else head(x)
        if labels is not None:
            return vocab_parallel_cross_entropy(logits, labels, axis, reduction="none")
        return head._gather(logits) if split and not self.parallel_output else logits


def check_t5(model: nn.Module) -> None:
    """A stage calls the blocks itself, and works with the head's weight."""
    check_cut(model, ["", *(name for name in ("encoder", "decoder", "lm_head") if hasattr(model, name))])


def keep_only(module: Any, paths: Sequence[str]) -> Any:
    """A shallow copy that has only these descendants."""
    if "" in paths:
        return module
    view = copy.copy(module)
    for bound in "forward", "generate", "_lablib_record":  # these would keep the original alive
        vars(view).pop(bound, None)
    set_child_dict(view, {})
    for name, child in child_dict(module).items():
        if below := [path[len(name) + 1 :] for path in paths if f"{path}.".startswith(f"{name}.")]:
            child_dict(view)[name] = keep_only(child, below)
    return view


def place_t5_layers(encoder: int, decoder: int, stages: int) -> tuple[list[int], list[int]]:
    """The blocks in each stage of each side. No stage mixes the sides, and both get about equal blocks per stage."""
    if encoder < 1 or not 1 <= stages <= encoder + decoder:
        raise ValueError(f"{encoder} + {decoder} blocks cannot make {stages} stages")
    if stages == 1:
        return [encoder], [decoder] * bool(decoder)
    splits = [e for e in range(1, stages) if e <= encoder and stages - e <= decoder]
    first = min(splits, key=lambda e: abs(encoder / e - decoder / (stages - e))) if decoder else stages
    return _spread(encoder, first), _spread(decoder, stages - first)


def _spread(blocks: int, stages: int) -> list[int]:
    """The odd blocks go to the middle stages, since the outer ones also hold an embedding or a head."""
    each, odd = divmod(blocks, stages or 1)
    return [each + (0 <= stage - (stages // 2 - odd // 2) < odd) for stage in range(stages)]


def stage_options(model: Any, stages: int, sizes: Any) -> list[dict[str, Any]]:
    """The arguments of each stage's T5Stage."""
    blocks = len(model.encoder.block), len(model.decoder.block) if hasattr(model, "decoder") else 0
    if stages == 1 and sizes is None:
        return [{}]
    sides = place_t5_layers(*blocks, stages) if sizes is None else sizes
    fits = isinstance(sides, Sequence) and len(sides) == 2
    fits = fits and all(isinstance(side, Sequence) and min(side, default=0) >= 0 for side in sides)
    if not fits or tuple(map(sum, sides)) != blocks or sum(map(len, sides)) != stages:
        raise ValueError(
            f"for T5, sizes is (encoder's, decoder's): {stages} numbers in all, adding up to {blocks}"
        )
    options = []
    for side, counts in zip(("encoder", "decoder"), sides):
        for i, (start, stop) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
            flags = {"add_encoder": side == "encoder", "add_decoder": side == "decoder"}
            ends = {"pre_process": i == 0, "post_process": i == len(counts) - 1}
            options.append(flags | ends | {f"{side}_layers": range(start, stop)})
    return options
