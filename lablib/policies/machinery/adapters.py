"""The wrappers that peft puts around a model and its layers. They are known by their looks, so peft is not imported."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from ..rules import Rule
from .cuts import swapped

_LORA_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding"}


class Wrapper(NamedTuple):
    """What stands in a layer's place. Names are within it."""

    module: nn.Module
    layers: list[str]  # the layer itself, and then any copies of it
    adapters: list[str]  # those that have a linear A and B


Adapting = Callable[[Wrapper, Rule], Mapping[str, Rule]]
_adapting: list[Adapting] = []


def register_adapting(function: Adapting) -> None:
    """`function(wrapper, rule)` gives the rules inside a wrapper around a layer that has `rule`."""
    _adapting.append(function)


def is_peft_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "PeftModel" and _is_of_peft(cls) for cls in type(model).__mro__)


def without_peft(model: Any) -> Any:
    """The model that `get_peft_model` was given. Any other is returned as it is."""
    return model.get_base_model() if is_peft_model(model) else model


def has_adapters(model: nn.Module) -> bool:
    return any(_is_of_peft(type(module)) for module in model.modules())


def rules_around_adapters(
    model: nn.Module, rules_of: Callable[[nn.Module], Mapping[str, Rule]]
) -> dict[str, Rule]:
    """`rules_of(inner)` gives each module's rule by name, for the model as it was before peft came."""
    inner = without_peft(model)
    prefix = next(f"{name}." for name, module in model.named_modules() if module is inner).lstrip(".")
    _check_methods(model)
    wrappers = dict(_wrappers_in(inner))
    with _unwrapped(inner, wrappers):
        plain = rules_of(inner)
    rules = {}
    for name, rule in plain.items():
        around = next((outer for outer in wrappers if name.startswith(f"{outer}.")), None)
        if around is not None:  # peft trains a copy of a whole block
            for layer in wrappers[around].layers:
                rules[f"{prefix}{around}.{layer}{name.removeprefix(around)}"] = rule
        elif name in wrappers:
            inside = _adapting[-1](wrappers[name], rule)
            rules |= {f"{prefix}{name}.{child}": each for child, each in inside.items()}
        else:
            rules[prefix + name] = rule
    return rules


def _check_methods(model: nn.Module) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if type(config).__name__ != "LoraConfig":
            raise ValueError(
                f'of peft\'s methods only LoRA can be split over "tp", not a {type(config).__name__}'
            )


def _wrappers_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Wrapper]]:
    for name, child in module.named_children():
        if _is_of_peft(type(child)):
            yield prefix + name, _read(prefix + name, child)
        else:
            yield from _wrappers_in(child, f"{prefix}{name}.")


def _read(name: str, module: Any) -> Wrapper:
    kind = type(module)
    if kind.__name__ == "ModulesToSaveWrapper":
        return Wrapper(
            module, ["original_module", *(f"modules_to_save.{key}" for key in module.modules_to_save)], []
        )
    if f"{kind.__module__}.{kind.__name__}" not in _LORA_LAYERS:
        raise ValueError(f'{name} is a {kind.__name__} of peft, and only plain LoRA can be split over "tp"')
    for variant in module.lora_variant.values():  # DoRA, for one, takes the norm of a whole row of W
        raise ValueError(f'{name} has a {type(variant).__name__}, and only plain LoRA can be split over "tp"')
    if module.merged:
        raise ValueError(
            f"{name} has its adapter merged in: call unmerge_adapter() or merge_and_unload() first"
        )
    return Wrapper(module, ["base_layer"], list(module.lora_A))


@contextmanager
def _unwrapped(model: nn.Module, wrappers: Mapping[str, Wrapper]) -> Iterator[None]:
    with swapped(model, {name: each.module.get_submodule(each.layers[0]) for name, each in wrappers.items()}):
        yield


def _is_of_peft(cls: type) -> bool:
    return cls.__module__.startswith("peft.")
