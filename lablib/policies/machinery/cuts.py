"""The plumbing of cutting a model into stages: what is checked first, and how modules are taken out."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, SupportsIndex

from torch import nn

from ...pipeline.stages import Stages
from ...transport.torch_internals import child_dict, module_hooks, set_child_dict


class StagesOfOneModel(Stages):
    """All of a rank's stages are parts of one model, so the parameters keep their names."""

    def _hold(self, modules: Mapping[int, nn.Module]) -> nn.Module:
        return modules[self.numbers[0]]


def check_balance(balance: object, sizes: object) -> None:
    if balance not in ("layers", "cost"):
        raise ValueError(f'balance is "layers" or "cost", not {balance!r}')
    if balance == "cost" and sizes is not None:
        raise ValueError('balance="cost" chooses the sizes: leave out one of the two')


def check_cut(model: nn.Module, names: Iterable[str]) -> None:
    """A module that is cut into stages is no longer called once, as a whole. So it must do nothing of its own.

    names: the modules whose forward methods the stages take apart, or stand in for.
    """
    for name in names:
        module = model.get_submodule(name)
        who = name or f"the {type(module).__name__}"
        forward = vars(module).get("forward", type(module).forward)
        if not _is_a_librarys(forward):
            raise ValueError(
                f"{who} has a forward method of its own, which stages would skip or repeat. Put that work "
                "into one of its layers, or make Stages by hand."
            )
        check_no_hook(model, name)


def check_no_hook(model: nn.Module, name: str) -> None:
    module = model.get_submodule(name)
    if not all(map(_is_a_librarys, module_hooks(module).values())):
        who = name or f"the {type(module).__name__}"
        raise ValueError(f"{who} has a hook, which stages would skip or repeat. Put it on one of its layers.")


def _is_a_librarys(function: object) -> bool:
    unwrapped = getattr(function, "func", function)  # from a functools.partial
    origin = getattr(unwrapped, "__module__", None) or ""
    return origin.startswith(("torch.nn.modules.", "transformers.", "lablib."))


def checked_sizes(given: Iterable[Any], layers: int, stages: int, *, before: int, after: int) -> list[int]:
    """The layers in each stage. The first also holds `before` other modules, and the last `after`."""
    sizes = list(given)
    are_counts = all(isinstance(size, SupportsIndex) and int(size) >= 0 for size in sizes)
    if are_counts and len(sizes) == stages and sum(sizes) == layers:
        modules = [int(size) for size in sizes]
        modules[0] += before
        modules[-1] += after
        if min(modules) > 0:
            return [int(size) for size in sizes]
    raise ValueError(f"{layers} layers cannot make {stages} stages of sizes {sizes}")


def swap_module(model: nn.Module, name: str, new: nn.Module) -> nn.Module:
    """Put `new` in the model under this name, and return the module that was there."""
    old = model.get_submodule(name)
    parent, _, child = name.rpartition(".")
    child_dict(model.get_submodule(parent))[child] = new
    return old


@contextmanager
def swapped(model: nn.Module, stand_ins: Mapping[str, nn.Module]) -> Iterator[None]:
    """Inside, each of these takes the place of the module with its name."""
    originals = {name: swap_module(model, name, stand_in) for name, stand_in in stand_ins.items()}
    try:
        yield
    finally:
        for name, original in originals.items():
            swap_module(model, name, original)


def keep_only(module: nn.Module, names: Sequence[str]) -> nn.Module:
    """A shallow copy of the module that has only these descendants. The name "" is the module itself."""
    if "" in names:
        return module
    view = copy.copy(module)
    for bound in "forward", "generate", "_lablib_record":  # these would keep the original alive
        vars(view).pop(bound, None)
    children = {}
    for child_name, child in child_dict(module).items():
        below = _names_below(child_name, names)
        if below:
            children[child_name] = keep_only(child, below)
    set_child_dict(view, children)
    return view


def _names_below(child: str, names: Sequence[str]) -> list[str]:
    """Those of the names that lead into this child, as the child knows them."""
    below = []
    for name in names:
        first, _, rest = name.partition(".")
        if first == child:
            below.append(rest)
    return below


def drop_all_but(model: nn.Module, names: Sequence[str]) -> None:
    """As `keep_only`, but in place, so that the other modules' weights are freed."""
    set_child_dict(model, child_dict(keep_only(model, names)))


def tied_across_ranks(
    model: nn.Module, held: Sequence[Iterable[nn.Parameter]], placement: Sequence[int], me: int
) -> dict[str, nn.Parameter]:
    """This rank's weights that a stage on another rank holds too. `held` has the weights of each stage."""
    holders: dict[nn.Parameter, set[int]] = {}
    for weights, rank in zip(held, placement):
        for weight in weights:
            holders.setdefault(weight, set()).add(rank)
    tied = {}
    for name, weight in model.named_parameters():
        ranks = holders.get(weight, set())
        if me in ranks and len(ranks) > 1:
            tied[name] = weight
    return tied


def weights_of(model: nn.Module, names: Sequence[str]) -> list[nn.Parameter]:
    return [weight for name in names for weight in model.get_submodule(name).parameters()]
