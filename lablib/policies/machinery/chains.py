"""A model as a chain of layers: finding its modules, dealing them out, and calling it as a stage does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...layers.machinery.modules import ParallelModule
from ...sharding.layout import even_sizes
from ...transport.torch_internals import child_dict
from ..balance import balanced_sizes, cost_of
from .cuts import check_no_hook, checked_sizes
from .plans import is_of_transformers

Sizes = Sequence[int] | Sequence[Sequence[int]]  # the layers in each stage; with two sides, a list for each


@dataclass(frozen=True)
class Chain:
    """Modules by name. `before` and `after` have only those with weights. One in no list stays on every stage."""

    before: list[str]  # these go to the first stage, as an embedding does
    layers: list[str]  # these are dealt out
    after: list[str]  # these go to the last stage, as a head does
    results: int | None = None  # the length of the tuple that a layer returns, or None for a bare tensor

    def modules_of(self, stage: int, ranges: Sequence[range]) -> list[str]:
        before = self.before if stage == 0 else []
        after = self.after if stage == len(ranges) - 1 else []
        return before + [self.layers[number] for number in ranges[stage]] + after

    def other_weights(self, model: nn.Module) -> list[nn.Parameter]:
        listed = tuple(f"{name}." for name in self.before + self.layers + self.after)
        weights = model.named_parameters(remove_duplicate=False)
        return [weight for name, weight in weights if not name.startswith(listed)]

    def call(self, model: Any, inputs: Sequence[object], shared: Mapping[str, object]) -> object:
        """A model of transformers keeps no cache and computes no loss, and gives only its first tensor."""
        if not inputs:
            raise ValueError("every stage of this model reads the inputs: pass the same batch on every rank")
        if not is_of_transformers(model):
            return model(*inputs, **shared)
        if "labels" in shared:
            raise ValueError("only the loss of a Pipeline needs the labels: pass them as target=")
        if shared.get("output_router_logits", getattr(model.config, "output_router_logits", False)):
            raise ValueError(
                "the routers' balancing loss needs the layers of all stages: set output_router_logits to False"
            )
        no_cache = {"use_cache": False} if hasattr(model.config.get_text_config(), "use_cache") else {}
        return model(*inputs, **no_cache | dict(shared))[0]


def chain_around(model: nn.Module, layers: str | Sequence[str]) -> Chain:
    """`layers` names the layers, or the list that holds them. What the model defines before them runs before them."""
    names = _layer_names(model, layers)
    before = _siblings(model, names[0], earlier=True)
    after = _siblings(model, names[-1], earlier=False)
    return chain_of(model, before, names, after)


def chain_of(model: nn.Module, before: Sequence[str], layers: Sequence[str], after: Sequence[str]) -> Chain:
    """Of `before` and `after`, it takes the modules that are worth moving, and that a stand-in can replace."""

    def can_move(name: str) -> bool:
        module = model.get_submodule(name)
        has_weights = next(module.parameters(), None) is not None
        is_called = type(module).forward is not nn.Module.forward
        communicates = any(isinstance(part, ParallelModule) for part in module.modules())
        holds_a_layer = any(f"{layer}.".startswith(f"{name}.") for layer in layers)
        return has_weights and is_called and not communicates and not holds_a_layer

    return Chain(list(filter(can_move, before)), list(layers), list(filter(can_move, after)))


def _layer_names(model: nn.Module, layers: str | Sequence[str]) -> list[str]:
    given = [layers] if isinstance(layers, str) else layers
    if not (isinstance(given, list | tuple) and given and all(isinstance(name, str) for name in given)):
        raise TypeError(f"layers= takes names, such as 'blocks' or ['first', 'second'], not {layers!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    names = []
    for name in given:
        if not name or name not in modules:
            raise ValueError(f"the model has no module {name!r}; compare with model.named_modules()")
        is_a_list = isinstance(modules[name], nn.ModuleList | nn.ModuleDict | nn.Sequential)
        names += [f"{name}.{child}" for child in child_dict(modules[name])] if is_a_list else [name]
    inside_another = any(name.startswith(f"{other}.") for name in names for other in names)
    if not names or len(set(names)) < len(names) or inside_another:
        raise ValueError(
            f"layers={layers!r} must name at least one layer, each once, and none inside another"
        )
    return names


def _siblings(model: nn.Module, name: str, *, earlier: bool) -> list[str]:
    """The modules on one side of this one, and of each module around it, in the order of their definition."""
    found = []
    while name:
        parent, _, child = name.rpartition(".")
        children = [
            key for key, module in child_dict(model.get_submodule(parent)).items() if module is not None
        ]
        place = children.index(child)
        side = children[:place] if earlier else children[place + 1 :]
        found += [f"{parent}.{sibling}".lstrip(".") for sibling in side]
        name = parent
    return found


def check_what_stays(model: nn.Module, chain: Chain) -> None:
    """Every stage calls the modules in no list, with stand-in values. Those around the layers end only on the last."""
    listed = tuple(f"{name}." for name in chain.before + chain.layers + chain.after)
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and not f"{name}.".startswith(listed):
            raise ValueError(
                f"{name} keeps running statistics, and belongs to no one stage: put it into a layer"
            )
    around = {
        ".".join(name.split(".")[:depth]) for name in chain.layers for depth in range(name.count(".") + 1)
    }
    for name in sorted(around):
        check_no_hook(model, name)


def stage_sizes(
    model: nn.Module, parts: Sequence[Sequence[str]], stages: int, given: Sizes | None, balance: str
) -> list[int]:
    """The number of layers in each stage. `parts` has the names before the layers, of them, and after them."""
    before, layers, after = ([model.get_submodule(name) for name in names] for names in parts)
    if given is None and balance == "cost":
        config = getattr(model, "config", None)
        costs = [cost_of([layer], config) for layer in layers]
        given = balanced_sizes(costs, stages, before=cost_of(before, config), after=cost_of(after, config))
    wanted = even_sizes(len(layers), stages) if given is None else given
    return checked_sizes(wanted, len(layers), stages, before=len(before), after=len(after))


def layer_ranges(
    model: nn.Module, chain: Chain, stages: int, given: Sizes | None, balance: str
) -> list[range]:
    """The numbers of each stage's layers."""
    ranges = []
    start = 0
    for size in stage_sizes(model, [chain.before, chain.layers, chain.after], stages, given, balance):
        ranges.append(range(start, start + size))
        start += size
    return ranges
