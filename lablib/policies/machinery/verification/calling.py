"""How each of the two models is called: with which arguments, and with which random numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....comm.machinery.gathers import all_gather_json
from ....pipeline.actions import Action
from ....pipeline.pipeline import Pipeline
from ....pipeline.schedule import Schedule
from ....pipeline.stages import Stages
from ....sharding.randomness import generator_of
from ....transport import world
from ....transport.torch_internals import tree_map_only
from ..families import keywords_for
from .restoring import left_as_found
from .watching import Args, tensors_in


class Arguments(NamedTuple):
    args: Args
    kwargs: dict[str, Any]

    def fresh(self) -> tuple["Arguments", list[Tensor]]:
        """Copies, and the leaves that collect their gradients: for the first input, and any other that asks."""
        first = next(iter(tensors_in([self.args, self.kwargs])), None)
        leaves: list[Tensor] = []

        def copy(tensor: Tensor) -> Tensor:
            wants_a_gradient = tensor.requires_grad or (tensor is first and tensor.is_floating_point())
            if not wants_a_gradient:
                return tensor.clone()
            leaf = tensor.detach().requires_grad_()
            leaves.append(leaf)
            return leaf.clone()  # the model may write into its input, which autograd forbids for a leaf

        args, kwargs = tree_map_only(Tensor, copy, (self.args, dict(self.kwargs)))
        return Arguments(args, kwargs), leaves


def are_stages_of_transformers(split: nn.Module, whole: nn.Module) -> bool:
    """Such stages take the ids by position, compute no loss, and return only the model's first tensor."""
    return isinstance(split, Stages) and hasattr(whole, "config")


def arguments_for_both(split: nn.Module, whole: nn.Module, given: Arguments) -> tuple[Arguments, Arguments]:
    """Those for the split model, and those for the whole one."""
    if not are_stages_of_transformers(split, whole):
        return given, given
    kwargs = dict(given.kwargs)
    args = given.args or (kwargs.pop("input_ids"),)
    labels = kwargs.pop("labels", None)
    keywords = keywords_for(whole, kwargs, labels)
    return Arguments(args, keywords.stages), Arguments(args, keywords.whole)


def one_microbatch(stages: Stages, loss: Callable[..., Tensor]) -> Pipeline:
    """A pipeline that takes the whole batch forward through the stages, and then back."""
    rows = []
    for numbers in all_gather_json(stages.numbers, stages.mesh["pp"]):
        forwards = [Action("F", 0, stage) for stage in numbers]
        backwards = [Action("B", 0, stage) for stage in reversed(numbers)]
        rows.append(forwards + backwards)
    return Pipeline(stages, Schedule(rows), loss, reduction="sum")


def draws_random_numbers(model: nn.Module, arguments: Arguments) -> bool:
    generators = _generators()
    before = [generator.get_state() for generator in generators]
    (args, kwargs), _ = arguments.fresh()
    with left_as_found(model), torch.no_grad():
        model(*args, **kwargs)
        after = [generator.get_state() for generator in generators]
    return not all(torch.equal(old, new) for old, new in zip(before, after))


@contextmanager
def one_seed() -> Iterator[None]:
    """For a model that draws random numbers even in eval mode."""
    generators = _generators()
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(0)
    yield
    for generator, state in zip(generators, states):
        generator.set_state(state)


def _generators() -> list[torch.Generator]:
    return [generator_of(torch.device("cpu")), generator_of(world.device())]
