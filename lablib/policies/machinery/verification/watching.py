"""Watch one pass of a model: what each module takes and gives, forward and backward."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....sharding.placement import is_dtensor
from ....transport.torch_internals import in_backward_pass
from ..absent import has_absent

Args = tuple[object, ...]
Kwargs = dict[str, object]


class Key(NamedTuple):
    """One tensor of a pass. `name` is a module's or a weight's in the whole model, and "" is the model itself."""

    kind: str  # "weight", "input", "output", "output gradient", "input gradient" or "gradient"
    name: str
    number: int = 0  # which call of a module, or which of the model's tensors
    position: int = 0  # which of a module's inputs or outputs

    @property
    def is_model_output(self) -> bool:
        return self.kind == "output" and self.name == ""

    @property
    def is_model_input_gradient(self) -> bool:
        return self.kind == "input gradient" and self.name == ""

    def in_enclosing_modules(self) -> list["Key"]:
        """The same tensor of each module around this one, short of the model. A weight's gradient has none."""
        if self.kind == "gradient":
            return []
        parts = self.name.split(".")
        return [self._replace(name=".".join(parts[:depth]), position=0) for depth in range(1, len(parts))]


class Watch:
    """`seen` fills in the order in which things happen. A gradient that was due, and never came, is None."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.seen: dict[Key, Tensor | None] = {}
        self.calls: Counter[str] = Counter()
        self._watched = modules

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._watched.items():
                before = functools.partial(self._before, name)
                after = functools.partial(self._after, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            yield

    def note(self, key: Key, tensor: Tensor | None) -> None:
        self.seen.pop(key, None)  # so that it moves to the end
        self.seen[key] = None if tensor is None else snapshot(tensor)

    def _before(self, name: str, _: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """Note the first tensor that the module is given, and the gradients of all."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not tensors or has_absent(tensors) or in_backward_pass():  # there, the module is being recomputed
            return None
        self.note(Key("input", name, self.calls[name]), tensors[0])
        watched = [tensors[0], *(x for x in tensors[1:] if x.is_floating_point())]
        # An alias's gradient is this module's share alone, whoever else uses the tensor.
        aliases = {id(x): x.view_as(x) for x in watched}
        for position, alias in enumerate(aliases.values()):
            self._await_gradient(Key("input gradient", name, self.calls[name], position), alias)
        args = tuple(aliases.get(id(value), value) for value in args)
        kwargs = {key: aliases.get(id(value), value) for key, value in kwargs.items()}
        return args, kwargs

    def _after(self, name: str, _: nn.Module, args: object, output: object) -> None:
        """Note the tensors that the module returns, and the gradient of the first."""
        tensors = tensors_in(output)
        if has_absent(tensors) or in_backward_pass():
            return
        for position, y in enumerate(tensors):
            self.note(Key("output", name, self.calls[name], position), y)
        if (
            tensors and tensors[0].requires_grad
        ):  # if not, the fault lies inside, and not with whoever comes after
            self._await_gradient(Key("output gradient", name, self.calls[name]), tensors[0])
        self.calls[name] += 1

    def _await_gradient(self, key: Key, tensor: Tensor) -> None:
        if torch.is_grad_enabled():
            self.seen[key] = None
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(self.note, key))


def tensors_in(value: object) -> list[Tensor]:
    """All the tensors in a nest of lists, tuples, mappings and plain objects. A key-value cache is left out."""
    if isinstance(value, Tensor):
        return [value]
    is_a_cache = hasattr(value, "get_seq_length")
    if isinstance(value, Mapping):
        items = list(value.values())
    elif hasattr(value, "__dict__") and not callable(value) and not is_a_cache:
        items = list(vars(value).values())
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        return []
    return [tensor for item in items for tensor in tensors_in(item)]


def snapshot(tensor: Tensor) -> Tensor:
    """A plain copy of its values now."""
    if is_dtensor(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.detach().to_dense().clone()
