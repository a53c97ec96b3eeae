"""An action is one pass of one microbatch through one stage. Each needs the result of at most one other."""

from typing import NamedTuple


class Action(NamedTuple):
    """Kind "F" is a forward pass and "B" a backward pass. "W", the weights' half of a "B", is only simulated."""

    kind: str
    microbatch: int
    stage: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch}@{self.stage}"


def input_of(action: Action, stages: int) -> Action | None:
    """The action whose result this one needs, in a pipeline of so many stages."""
    kind, microbatch, stage = action
    if kind == "F" and stage == 0:
        return None  # it reads the batch
    if kind == "F":
        return Action("F", microbatch, stage - 1)  # activations flow forward
    if kind == "B" and stage == stages - 1:
        return Action("F", microbatch, stage)  # it starts from the loss
    if kind == "B":
        return Action("B", microbatch, stage + 1)  # gradients flow back
    return Action("B", microbatch, stage)  # a "W" follows its own "B"
