"""A parallel layer that takes a module's place keeps all that the module did, or says why it cannot."""

import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from ...sharding.placement import placement_of
from ...transport.torch_internals import (
    COMPILED_CALL,
    PARAMETERS,
    has_accumulation_hook,
    has_gradient_hook,
    module_hooks,
    parameter_dict,
)

_BOOKKEEPING = vars(nn.Module())  # what every module has: its parameters, children and hooks
_ABOUT_A_TENSOR = {"dtype", "device"}


class Ends(NamedTuple):
    """Whether a parallel layer takes a whole tensor, and whether it gives one.

    The hooks and the subclass of a module that it replaces can be kept only if they will see no blocks.
    """

    whole_input: bool
    whole_output: bool


def stock_class(module: nn.Module, kind: type) -> type:
    """The class that does just what `kind` does. transformers has two more ways to write a linear layer."""
    if kind is nn.Linear:
        for cls in type(module).__mro__:
            if cls.__name__ in ("Conv1D", "FalconLinear"):
                return cls
    return kind


def check_takeover(module: nn.Module, kind: type, ends: Ends, *, split: bool) -> None:
    """Raise if some of the module's own code would meet a block where it expects a whole tensor.

    split: the weights will really be split, over more than one rank.
    """
    for key in "weight", "bias":
        tensor = getattr(module, key, None)
        if tensor is not None and (key not in parameter_dict(module) or nn.parameter.is_lazy(tensor)):
            raise ValueError(
                f"its {key} is computed (by a parametrization, pruning or a lazy layer) and not stored. "
                "Make it a plain parameter first, or leave the layer whole."
            )
    if "forward" in vars(module):
        raise ValueError("its forward method has been replaced on the object; undo that, or leave it whole")
    if split:
        _check_subclass(module, kind, ends)
        _check_hooks(module, ends)


def _check_subclass(module: nn.Module, kind: type, ends: Ends) -> None:
    name = type(module).__name__
    advice = "Leave the layer whole, or write a Rule for it."
    own = list(_own_functions(module, stock_class(module, kind)))
    if any(map(_reads_weights, own)):
        raise ValueError(f"{name}'s own code reads its weight, of which a rank would have a block. {advice}")
    forwards = [function for function in own if function.__name__ in ("forward", "__call__")]
    for forward in forwards:
        calls_its_parent = "super" in forward.__code__.co_names
        if not (calls_its_parent and ends.whole_input and ends.whole_output):
            raise ValueError(
                f"{name} has a forward method of its own, which would be lost or see blocks. {advice}"
            )


def _check_hooks(module: nn.Module, ends: Ends) -> None:
    see_the_output = module_hooks(module, ["forward", "backward_pre", "backward"])
    hooks = module_hooks(module).values()
    on_weights = any(has_gradient_hook(p) or has_accumulation_hook(p) for p in _unplaced(module))
    sees_blocks = (hooks and not ends.whole_input) or (see_the_output and not ends.whole_output)
    if sees_blocks or on_weights or any(map(_reads_weights, hooks)):
        raise ValueError(
            "it has a hook, which would see a block where it saw a whole tensor. If the hook can work on "
            "a block, register it after the split."
        )


def _unplaced(module: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters whose hooks can only be the user's. One with a placement has hooks of ours."""
    return (p for p in module.parameters(recurse=False) if placement_of(p) is None)


def _own_functions(module: nn.Module, stock: type) -> Iterator[Callable[..., object]]:
    """The methods and properties that a subclass adds to `stock`, as far as a call of the module can reach them."""
    subclasses = [cls for cls in type(module).__mro__ if cls not in stock.__mro__]
    names = ["forward", "__call__"]
    for name in names:  # the list grows as we find what each function calls
        for cls in subclasses:
            member = vars(cls).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                function = inspect.unwrap(function)
                names += [called for called in function.__code__.co_names if called not in names]
                yield function


def _reads_weights(function: object) -> bool:
    function = getattr(function, "func", function)  # a functools.partial
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and _code_reads_weights(code)


def _code_reads_weights(code: CodeType) -> bool:
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_ATTR" and step.argval == "weight" and following.argval not in _ABOUT_A_TENSOR:
            return True
    return any(_code_reads_weights(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def blank(ours: type, theirs: type, stock: type) -> Any:
    """An empty layer of our class. In place of a subclass of `stock`, it also has that subclass's methods."""
    cls = ours if theirs is stock else _beneath(ours, theirs, stock)
    return object.__new__(cls)


@functools.cache
def _beneath(ours: type, theirs: type, stock: type) -> type:
    """`theirs`, with ours slipped in beneath it, so that its `super().forward(x)` is the parallel one."""

    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return blank, (ours, theirs, stock), vars(layer)  # pickle could not find this class by name

    bridge = type(ours.__name__, (ours, stock), {"__reduce_ex__": reduce, "__module__": ours.__module__})
    return type(f"Parallel{theirs.__name__}", (theirs, bridge), {"__module__": ours.__module__})


def inherit(layer: nn.Module, whole: nn.Module) -> None:
    """Give `layer` the hooks, buffers, children, other parameters and attributes of `whole`."""
    for key, value in vars(whole).items():
        if key == PARAMETERS:
            own = parameter_dict(layer)
            own.update({name: p for name, p in value.items() if name not in own})
        elif key in _BOOKKEEPING:
            vars(layer)[key] = copy.copy(value)
        elif key not in vars(layer) and key != COMPILED_CALL:
            vars(layer)[key] = value


def become(module: nn.Module, new: nn.Module) -> None:
    """Turn `module` into `new`, but for its parameters and hooks. Whoever holds the one now holds the other."""
    module.__class__ = type(new)
    for key, value in vars(new).items():
        is_bound_to_new = isinstance(value, functools.partial) and value.args and value.args[0] is new
        if is_bound_to_new:
            value = functools.partial(value.func, module, *value.args[1:])
        if key not in _BOOKKEEPING:
            vars(module)[key] = value
