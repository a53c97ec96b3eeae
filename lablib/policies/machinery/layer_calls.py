"""A model's calls of its layers, as one stage sees them. Only the hidden state travels, so all else is checked."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...transport.torch_internals import in_backward_pass, parameter_dict
from .absent import absent, has_absent
from .chains import Chain
from .cuts import swapped
from .plans import is_of_transformers
from .stand_ins import Gate, ShapesOnly, empty_like_weights

Args = tuple[object, ...]
_PLAIN = Tensor | int | float | str | slice | torch.dtype | torch.device | None
_BY_HAND = "Only the hidden state goes from stage to stage: make Stages by hand."


class LayerCalls:
    """Of one forward pass."""

    def __init__(self, model: nn.Module, chain: Chain) -> None:
        self._model = model
        self._chain = chain
        self.last_layer = len(chain.layers) - 1
        self._next = 0
        self._has_gradients = torch.is_grad_enabled()

    @contextmanager
    def through(self, at_layer: Callable[..., object]) -> Iterator[None]:
        """Inside, the model calls `at_layer(number, layer, ...)` in place of each layer."""
        gates = {}
        for number, name in enumerate(self._chain.layers):
            layer = self._model.get_submodule(name)
            gates[name] = Gate(layer, functools.partial(at_layer, number, layer))
        with swapped(self._model, gates):
            yield

    def hidden_state(self, number: int, args: Args, kwargs: Mapping[str, object]) -> Tensor:
        """The layer's first argument. Raises if its others are not all that they would be in the whole model."""
        name = self._chain.layers[number]
        if number != self._next and not in_backward_pass():  # there, the layer is being recomputed
            raise ValueError(f"the model calls {name} out of turn, but stages run each layer once, in order")
        self._next = number + 1
        if self._has_gradients and not torch.is_grad_enabled():
            raise ValueError(
                f"the model calls {name} without gradients, which could not then cross stages. Checkpoint it "
                "with use_reentrant=False, or freeze it with requires_grad_(False)."
            )
        key = _hidden_key(args, kwargs)
        hidden = args[0] if args else kwargs.get(key)
        if not isinstance(hidden, Tensor):
            raise ValueError(f"the first argument of {name} is no tensor. {_BY_HAND}")
        others = [*args[1:], *(value for keyword, value in kwargs.items() if keyword != key)]
        if has_absent(others):
            raise ValueError(f"{name} takes a second tensor from the modules before it. {_BY_HAND}")
        for value in others:
            if not _is_plain(value):
                raise ValueError(
                    f"{name} takes a {type(value).__name__}, in which layers may leave things for each other. "
                    f"{_BY_HAND}"
                )
        return hidden

    def run(
        self, number: int, layer: nn.Module, hidden: Tensor, args: Args, kwargs: dict[str, object]
    ) -> object:
        self.checked_to_send(hidden)
        if args:
            result = layer(hidden, *args[1:], **kwargs)
        else:
            result = layer(**kwargs | {_hidden_key(args, kwargs): hidden})
        if isinstance(result, Tensor) != (self._chain.results is None):
            raise ValueError(
                f"{self._chain.layers[number]} returns a {type(result).__name__}, where stages expect the "
                f"hidden state alone. {_BY_HAND}"
            )
        return result

    def skip(self, hidden: Tensor) -> object:
        """What a layer of another stage returns."""
        return hidden if self._chain.results is None else (hidden,) * self._chain.results

    def hidden_result(self, result: Any) -> Tensor:
        return result if self._chain.results is None else result[0]

    def with_hidden_result(self, result: Any, hidden: Tensor) -> object:
        return hidden if self._chain.results is None else (hidden, *result[1:])

    def checked_to_send(self, hidden: Tensor) -> Tensor:
        if has_absent(hidden):
            raise self._uses_another_stage("the hidden state")
        return hidden

    def checked_output(self, output: object) -> object:
        if self._next <= self.last_layer:
            raise ValueError(
                f"the model never calls {self._chain.layers[self._next]}, so it is none of its layers"
            )
        fields = vars(output) if hasattr(output, "__dict__") and not isinstance(output, Tensor) else None
        if has_absent([output, fields]):
            raise self._uses_another_stage("the model's output")
        return output

    def _uses_another_stage(self, what: str) -> ValueError:
        chain = self._chain
        return ValueError(
            f"{what} needs more from other stages than what the layer before it gave. The first stage has "
            f"{chain.before}, and the last {chain.after}. Define modules in the order in which they run, keep "
            f"skip connections inside the layers, and give a tied head a module of its own. {_BY_HAND}"
        )


def _hidden_key(args: Args, kwargs: Mapping[str, object]) -> str:
    """The keyword by which the hidden state is passed, or "" if it comes by position."""
    if args:
        return ""
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs), "")


def _is_plain(value: object) -> bool:
    """An empty container is there to be filled."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, list | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return any(item is not None for item in items) and all(map(_is_plain, items))
    return isinstance(value, _PLAIN) or type(value).__name__ == "BlockMask"  # flex attention's mask


@contextmanager
def standing_in(model: nn.Module, stand_ins: Mapping[str, ShapesOnly]) -> Iterator[None]:
    """Inside, these modules give only shapes."""
    for name, stand_in in stand_ins.items():
        module = model.get_submodule(name)
        if module is not stand_in:  # outside the model, it has missed any change of dtype or device
            stand_in.like = empty_like_weights(module)
        stand_in.in_a_stage = True
    try:
        with swapped(model, stand_ins):
            yield
    finally:
        for stand_in in stand_ins.values():
            stand_in.in_a_stage = False


def rehearse(
    model: Any, chain: Chain, ends: Mapping[str, ShapesOnly], run_stage: Callable[..., object]
) -> Chain:
    """Run a language model as a stage with no layers, to refuse it while it is whole. Finds what its layers return.

    We know no input for any other model, so that one meets the same checks in its first step.
    """
    if not (is_of_transformers(model) and model.main_input_name == "input_ids"):
        return chain
    problems = []
    for results in None, 2, 3:
        candidate = dataclasses.replace(chain, results=results)
        try:
            _rehearse(model, candidate, ends, run_stage)
        except (ValueError, TypeError, IndexError, KeyError, AttributeError, RuntimeError) as error:
            problems.append(error)
        else:
            return candidate
    ours = [problem for problem in problems if "stages" in str(problem).lower()]
    raise ValueError(f"a {type(model).__name__} cannot be cut between its layers: {(ours or problems)[0]}")


def _rehearse(
    model: Any, chain: Chain, ends: Mapping[str, ShapesOnly], run_stage: Callable[..., object]
) -> None:
    device = empty_like_weights(model).device
    ids = torch.ones(1, 5, dtype=torch.long, device=device)
    received: list[Tensor] = []  # zeros in the shape of each layer's input

    def skip_and_measure(number: int, layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        hidden = calls.hidden_state(number, args, kwargs)
        received.append(torch.zeros_like(hidden))
        if hidden.shape != received[0].shape:
            raise IndexError("the hidden state changes its shape from layer to layer")
        return calls.skip(absent(hidden))

    def call() -> object:
        return chain.call(model, [ids], {"attention_mask": torch.ones_like(ids)})

    with _harmless(model, chain, device), standing_in(model, ends):
        calls = LayerCalls(model, chain)
        with calls.through(skip_and_measure):
            call()
        try:  # and again, as the last stage, for which the modules after the layers are real
            for name in chain.after:
                ends[name].gives = torch.clone
            count = len(chain.layers)
            run_stage(model, chain, range(count, count), received[-1], True, call)
        finally:
            for name in chain.after:
                ends[name].gives = absent


@contextmanager
def _harmless(model: nn.Module, chain: Chain, device: torch.device) -> Iterator[None]:
    """In eval mode, with the random state kept, and with zeros for any weight that is used before it is loaded."""
    modes = {module: module.training for module in model.modules()}
    unloaded = {weight for weight in chain.other_weights(model) if weight.is_meta}
    places = [
        (parameter_dict(module), name, weight)
        for module in modes
        for name, weight in module.named_parameters(recurse=False)
        if weight in unloaded
    ]
    try:
        model.eval()
        for table, name, weight in places:
            zeros = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
            dict.__setitem__(table, name, nn.Parameter(zeros, requires_grad=False))
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for table, name, weight in places:
            dict.__setitem__(table, name, weight)
        for module, training in modes.items():
            module.training = training
