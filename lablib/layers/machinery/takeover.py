"""A parallel layer that takes a module's place keeps all that the module did, or says why it cannot."""

import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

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


def stock_class(module: nn.Module, kind: type) -> type:
    """The class that does just what `kind` does. transformers has two more ways to write a linear layer."""
    same = ("Conv1D", "FalconLinear") if kind is nn.Linear else ()
    return next((cls for cls in type(module).__mro__ if cls.__name__ in same), kind)


def check_takeover(module: nn.Module, kind: type, *, split: bool, whole_in: bool, whole_out: bool) -> None:
    """Raise if some of the module's own code would meet a block where it expects a whole tensor.

    split: the weights will be split. whole_in, whole_out: what the replacement takes and gives.
    """
    name = type(module).__name__
    for key in "weight", "bias":
        tensor = getattr(module, key, None)
        if tensor is not None and (key not in parameter_dict(module) or nn.parameter.is_lazy(tensor)):
            raise ValueError(
                f"its {key} is computed (by a parametrization, pruning or a lazy layer) and not stored. "
                "Make it a plain parameter first, or leave the layer whole."
            )
    if "forward" in vars(module):
        raise ValueError("its forward method has been replaced on the object; undo that, or leave it whole")
    if not split:
        return
    advice = "Leave the layer whole, or write a Rule for it."
    own = list(_own_functions(module, stock_class(module, kind)))
    if any(map(_reads_weights, own)):
        raise ValueError(f"{name}'s own code reads its weight, of which a rank would have a block. {advice}")
    for function in (f for f in own if f.__name__ in ("forward", "__call__")):
        if "super" not in function.__code__.co_names or not (whole_in and whole_out):
            raise ValueError(
                f"{name} has a forward method of its own, which would be lost or see blocks. {advice}"
            )

    see_the_output = module_hooks(module, ["forward", "backward_pre", "backward"])
    hooks = module_hooks(module).values()
    on_weights = any(has_gradient_hook(p) or has_accumulation_hook(p) for p in _unplaced(module))
    sees_blocks = (hooks and not whole_in) or (see_the_output and not whole_out)
    if sees_blocks or on_weights or any(map(_reads_weights, hooks)):
        raise ValueError(
            "it has a hook, which would see a block where it saw a whole tensor. If the hook can work on "
            "a block, register it after the split."
        )


def _unplaced(module: nn.Module) -> Iterator[nn.Parameter]:
    """A parameter with a placement has hooks of ours."""
    return (p for p in module.parameters(recurse=False) if "_lablib_placement" not in vars(p))


def _own_functions(module: nn.Module, stock: type) -> Iterator[Callable[..., Any]]:
    """Those of a subclass that a call can reach."""
    subclasses = [cls for cls in type(module).__mro__ if cls not in stock.__mro__]
    names = ["forward", "__call__"]
    for name in names:
        for member in (vars(cls).get(name) for cls in subclasses):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                function = inspect.unwrap(function)
                names += [called for called in function.__code__.co_names if called not in names]
                yield function


def _reads_weights(function: Any) -> bool:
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
    return object.__new__(ours if theirs is stock else _beneath(ours, theirs, stock))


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
        if isinstance(value, functools.partial) and value.args and value.args[0] is new:
            value = functools.partial(value.func, module, *value.args[1:])
        if key not in _BOOKKEEPING:
            vars(module)[key] = value
