"""A model on the meta device, which costs no memory: its lists of layers, and which layers are alike."""

import copy
import functools
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ...policies.machinery.chains import Chain, chain_around
from ...transport.transformers_internals import attention_of, set_attention
from .limits import limit_built_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Stack(NamedTuple):
    """A list of layers, with the modules around it. An encoder-decoder has two."""

    name: str  # of the list
    chain: Chain
    examples: list[int]  # for each layer, the number of one like it among the first `kept`
    kept: int


@dataclass(frozen=True, eq=False)
class Outline:
    model: Any
    dtype: torch.dtype  # in which the weights are held. The model is in `working_dtype(dtype)`
    stacks: list[Stack]

    def shortened(self) -> Any:
        """A copy of the model with only the layers that stand for the rest."""
        dropped = [
            layer for stack in self.stacks for layer in self.model.get_submodule(stack.name)[stack.kept :]
        ]
        model = copy.deepcopy(self.model, {id(layer): nn.Identity() for layer in dropped})
        for stack in self.stacks:
            del model.get_submodule(stack.name)[stack.kept :]
        return model

    @property
    def layers(self) -> int:
        return sum(len(stack.examples) for stack in self.stacks)

    @functools.cached_property
    def experts(self) -> int:
        """In a layer. It is 0 for a dense model."""
        counts = [len(weight) for name, weight in self.model.named_parameters() if has_experts(name, weight)]
        return max(counts, default=0)

    @functools.cached_property
    def example_of(self) -> dict[nn.Parameter, str]:
        """For each weight, the name of its like in the shortened model."""
        names = {weight: name for name, weight in self.model.named_parameters()}
        for stack in self.stacks:
            for layer, example in zip(stack.chain.layers, stack.examples):
                for name, weight in self.model.get_submodule(layer).named_parameters():
                    if names[weight] == f"{layer}.{name}":  # else it is tied to an earlier one
                        names[weight] = f"{stack.name}.{example}.{name}"
        return names


def has_experts(name: str, weight: nn.Parameter) -> bool:
    """transformers stacks a layer's experts into one weight."""
    return weight.ndim == 3 and "experts" in name


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """torch has no layers that compute in one byte, so such weights are widened as they are used."""
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16


def outline_of(config: "PreTrainedConfig", dtype: torch.dtype) -> Outline:
    """It is built once for each config, unless that changes."""
    return _build(settings_of(config), dtype)


@dataclass(frozen=True)
class Settings:
    """A config as a key for a cache."""

    kind: type
    text: str
    config: Any = field(compare=False)


def settings_of(config: "PreTrainedConfig") -> Settings:
    return Settings(type(config), json.dumps(vars(config), default=repr, skipkeys=True), config)


def auto_class_for(config: "PreTrainedConfig") -> Any:
    """The class that gives it a language model's head, or None."""
    import transformers

    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        has_one = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForSeq2SeqLM if has_one else None
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


@functools.lru_cache(maxsize=16)
def _build(settings: Settings, dtype: torch.dtype) -> Outline:
    config = copy.deepcopy(settings.config)
    limit_built_layers(config.get_text_config())
    if attention_of(config) not in (None, "eager"):  # a dry run has one fused attention, to stand for all
        set_attention(config, "sdpa")
    with torch.device("meta"):
        model = auto_class_for(config).from_config(
            config, dtype=working_dtype(dtype), trust_remote_code=False
        )
    model.eval()  # so that it has no dropout
    sides = [model.get_encoder(), model.get_decoder()] if config.is_encoder_decoder else [model]
    return Outline(model, dtype, [_stack(model, side) for side in sides])


def _stack(model: Any, side: nn.Module) -> Stack:
    config = model.config.get_text_config()
    layers = _list_of_layers(side, getattr(config, "num_hidden_layers", 0))
    name = next(name for name, module in model.named_modules() if module is layers)

    # Such as `layer_types`, which says which layers get a sliding window's mask.
    lists = [
        value for value in vars(config).values() if isinstance(value, list) and len(value) == len(layers)
    ]
    kinds = [repr([[values[n] for values in lists], _build_of(layer)]) for n, layer in enumerate(layers)]
    # The first layer and the last may do what no other does, so each stands only for itself.
    examples = [0] + [kinds.index(kind, 1) for kind in kinds[1:]]
    kept = min(max(examples) + 2, len(layers))
    if kinds[kept - 1] == kinds[-1]:
        examples[-1] = kept - 1
    return Stack(name, chain_around(model, name), examples, kept)


def _list_of_layers(model: nn.Module, count: int) -> nn.ModuleList:
    """Of the lists with `count` entries, the one with the most weights. A few models count in another way."""
    lists = {
        module: (len(module) == count, sum(weight.numel() for weight in module.parameters()))
        for module in model.modules()
        if isinstance(module, nn.ModuleList) and len(module) > 0
    }
    if not lists:
        raise ValueError(f"the planner finds no list of layers in a {type(model).__name__}")
    return max(lists, key=lists.__getitem__)


def _build_of(layer: nn.Module) -> list[object]:
    """Its classes, shapes and switches. Other numbers are left out, since one of them is its own."""
    build: list[object] = [(name, weight.shape) for name, weight in layer.named_parameters()]
    for module in layer.modules():
        switches = {
            name: value for name, value in vars(module).items() if isinstance(value, str | bool | None)
        }
        build.append((type(module), switches))
    return build
