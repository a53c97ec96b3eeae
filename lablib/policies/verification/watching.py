"""Watch one pass of a model: what each module takes and gives, forward and backward. Then leave no trace of it."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...sharding.placement import is_dtensor
from ...sharding.randomness import RandomStream
from ...transport import world
from ...transport.torch_internals import in_backward_pass


class Key(NamedTuple):
    """One tensor of a pass. `name` is a module's or a weight's in the whole model, and "" is the model itself."""

    kind: str  # "weight", "input", "output", "output gradient", "input gradient" or "gradient"
    name: str
    number: int = 0  # which call of a module, or which of the model's tensors


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif (
        hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "get_seq_length")
    ):  # no cache
        value = list(vars(value).values())
    return [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []


def snapshot(tensor: Any) -> Tensor:
    tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return tensor.detach().to_dense().clone()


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
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(self._after, name)))
            yield

    def note(self, key: Key, tensor: Tensor | None) -> None:
        self.seen.pop(key, None)
        self.seen[key] = None if tensor is None else snapshot(tensor)

    def _before(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if x is None or in_backward_pass():  # recomputed for the backward pass
            return None
        self.note(Key("input", name, self.calls[name]), x)
        alias = x.view_as(x)  # its gradient is this module's share alone, whoever else uses x
        self._await_gradient(Key("input gradient", name, self.calls[name]), alias)
        args = tuple(alias if value is x else value for value in args)
        return args, {key: alias if value is x else value for key, value in kwargs.items()}

    def _after(self, name: str, _: nn.Module, args: object, output: object) -> None:
        if in_backward_pass():
            return
        for y in tensors_in(output)[:1]:
            self.note(Key("output", name, self.calls[name]), y)
            if y.requires_grad:  # if not, the fault lies inside, and not with whoever comes after
                self._await_gradient(Key("output gradient", name, self.calls[name]), y)
        self.calls[name] += 1

    def _await_gradient(self, key: Key, tensor: Tensor) -> None:
        if torch.is_grad_enabled():
            self.seen[key] = None
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(self.note, key))


@contextmanager
def left_as_found(*models: nn.Module) -> Iterator[None]:
    """Inside, gradients start from nothing. After, all that a pass changes is as it was, random state included."""
    modules = [module for model in models for module in model.modules()]
    weights = {p: (p.grad, p.requires_grad) for model in models for p in model.parameters()}
    buffers = [(m, name, b, b.clone()) for m in modules for name, b in m.named_buffers(recurse=False)]
    modes = {module: module.training for module in modules}
    streams = {s: list(s.state) for m in modules for s in vars(m).values() if isinstance(s, RandomStream)}
    device = world.device()
    try:
        for weight in weights:
            weight.grad = None
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        for weight, (grad, trained) in weights.items():
            weight.grad = grad
            weight.requires_grad_(trained)
        for module, name, buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            setattr(module, name, buffer)
        for module, training in modes.items():
            module.training = training
        for stream, state in streams.items():
            stream.state = state


@contextmanager
def in_float64(*models: nn.Module) -> Iterator[None]:
    """Use it inside `left_as_found`, which puts the buffers back."""
    modules = [module for model in models for module in model.modules()]
    weights = {p: p.data for model in models for p in model.parameters() if p.is_floating_point()}
    if any(map(is_dtensor, weights)) or any(
        isinstance(m, nn.parallel.DistributedDataParallel) for m in modules
    ):
        raise RuntimeError("DDP and FSDP do not survive a change of dtype")
    try:
        for weight, data in weights.items():
            weight.data = data.double()
        for module in modules:
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, widened(buffer))
        yield
    finally:
        for weight, data in weights.items():
            weight.grad = None
            weight.data = data


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
