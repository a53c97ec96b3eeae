"""Tensors that stand for values which another stage computes. Whatever is made from one is absent too."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...transport.torch_internals import tree_leaves, tree_map_only

_TAKE_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # from their second argument
_READ_VALUES = {
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}


class Absent(Tensor):
    """It has the right shape, dtype and device, so code that asks only for those, as a causal mask's does, works."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        on_a_real_tensor = bool(args) and isinstance(args[0], Tensor) and not isinstance(args[0], Absent)
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if name in _READ_VALUES or (writes and on_a_real_tensor):
            raise ValueError(
                f"the model's forward method calls {name} with values that another stage computes. Move that "
                "into one of its layers, or make Stages by hand."
            )
        plain_args, plain_kwargs = tree_map_only(Absent, _plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        uses_only_the_form = name.startswith("new_") or name.endswith("_like")
        if uses_only_the_form or (name in _TAKE_A_FORM and on_a_real_tensor):
            return result
        return tree_map_only(Tensor, absent, result) if _has_tensors(result) else result


def absent(tensor: Tensor) -> Absent:
    return _plain(tensor).detach().as_subclass(Absent)


def has_absent(value: object) -> bool:
    return any(isinstance(leaf, Absent) for leaf in tree_leaves(value))


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)
