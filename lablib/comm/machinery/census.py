"""Which tensors are alive in this process, and what each is for."""

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...transport import world
from ...transport.torch_internals import (
    active_fake_mode,
    buffer_dict,
    child_dict,
    dispatch_modes,
    is_fake,
    parameter_dict,
    tree_leaves,
)

KINDS = "weights", "gradients", "optimizer", "activations", "temporary"  # what fits several is the first


class Use(NamedTuple):
    tensor: Tensor
    kind: str
    module: str
    weight: Tensor | None = None  # whose gradient or state it is


class Census:
    """It holds all that it has found, so drop it soon."""

    def __init__(self) -> None:
        if gc.isenabled():
            gc.collect()  # or what is counted would depend on when Python last collected
        found = _instances_of((Tensor, nn.Module, Optimizer))
        self._is_ours = _owner_test()
        self.tensors = [thing for thing in found if issubclass(type(thing), Tensor)]
        self.optimizers = [thing for thing in found if issubclass(type(thing), Optimizer)]
        modules = [thing for thing in found if issubclass(type(thing), nn.Module)]
        self.modules = name_modules([module for module in modules if "_modules" in vars(module)])

    def uses(self) -> Iterator[Use]:
        """A tensor may come more than once."""
        uses = [*uses_in(self.modules.items(), self.optimizers)]
        for tensor in filter(self._is_ours, self.tensors):
            if isinstance(tensor, nn.Parameter):
                uses += _with_gradient(tensor, "")
            else:
                uses.append(Use(tensor, "temporary" if tensor.grad_fn is None else "activations", ""))
        return (use for use in uses if self._is_ours(use.tensor))


def _instances_of(bases: tuple[type, ...]) -> list[Any]:
    """There may be millions of objects, so the loops are C's. `isinstance` would wake lazy modules and proxies."""
    everything = gc.get_objects()
    types = list(map(type, everything))
    wanted = {kind for kind in set(types) if issubclass(kind, bases)}
    found = list(itertools.compress(everything, map(wanted.__contains__, types)))
    everything.clear()
    return found


def _owner_test() -> Callable[[Tensor], bool]:
    """A dry run shares its process. Its own tensors are those that its dispatch mode `owns`, or else the fake ones."""
    for mode in dispatch_modes():
        if hasattr(mode, "owns"):
            return mode.owns
    if world.pretended.get() or active_fake_mode():
        return is_fake
    return lambda tensor: not is_fake(tensor)


def name_modules(modules: list[nn.Module]) -> dict[nn.Module, str]:
    """As the largest model that has each of them names it."""
    children = {id(child) for module in modules for child in child_dict(module).values()}
    models = [list(module.named_modules()) for module in modules if id(module) not in children]
    return {module: name for model in sorted(models, key=len) for name, module in model}


def uses_in(modules: Iterable[tuple[nn.Module, str]], optimizers: Iterable[Optimizer]) -> Iterator[Use]:
    names: dict[int, str] = {}
    for module, name in modules:
        for weight in (*parameter_dict(module).values(), *buffer_dict(module).values()):
            if weight is not None:
                names[id(weight)] = name
                yield from _with_gradient(weight, name)
    for optimizer in optimizers:
        for group in vars(optimizer).get("param_groups", ()):
            for weight in group["params"]:
                yield from _with_gradient(weight, names.get(id(weight), ""))
        for weight, state in vars(optimizer).get("state", {}).items():
            for value in state.values() if isinstance(state, dict) else [state]:
                for leaf in [value] if isinstance(value, Tensor) else tree_leaves(value):
                    if isinstance(leaf, Tensor):
                        yield Use(leaf, "optimizer", names.get(id(weight), ""), weight)


def _with_gradient(weight: Tensor, module: str) -> Iterator[Use]:
    yield Use(weight, "weights", module)
    if weight.is_leaf and weight.grad is not None:
        yield Use(weight.grad, "gradients", module, weight)
