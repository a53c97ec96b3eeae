"""The one executor. It walks this rank's row of any schedule."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .actions import Action
from .machinery.messages import Messages, Tensors
from .microbatches import Microbatch
from .simulation import Span
from .stages import Stages


@dataclass
class Executor:
    """This rank's part in one batch. With no `loss`, it collects the last stage's outputs instead."""

    stages: Stages
    last_stage: int
    microbatches: Sequence[Microbatch]
    messages: Messages
    loss: Callable[[object, Microbatch], Tensor] | None
    predictions: dict[int, object] = field(default_factory=dict)
    # What each forward pass received and gave, by microbatch and stage, until its backward pass.
    activations: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)

    def run(self, row: Sequence[Action]) -> list[Span]:
        spans = []
        for action in row:
            received = self.messages.receive(action)
            start = time.time()
            if action.kind == "F":
                result = self.forward(action, received)
            else:  # "B": it does the work of a "W" too, so the row has none
                result = self.backward(action, received)
            spans.append(Span(action, start, time.time()))
            self.messages.send(action, result)  # except on NCCL, this does not wait for the receiver
        self.messages.finish_sends()
        return spans

    def forward(self, action: Action, received: Tensors) -> Tensors:
        """From the previous stage's outputs to this one's."""
        microbatch = self.microbatches[action.microbatch]
        if action.stage == 0:
            inputs = microbatch.inputs
        else:
            # The backward pass will leave its gradients on `received`. Autograd forbids in-place writes to
            # such a leaf, and a stage may make some, so it gets a clone.
            inputs = tuple(None if tensor is None else tensor.clone() for tensor in received)
            if self.stages._rereads_inputs:  # as Llama's do, to work out masks and positions
                inputs += microbatch.inputs
        output = self.stages(action.stage, *inputs, **microbatch.shared)

        if action.stage == self.last_stage:
            if self.loss is None:
                self.predictions[action.microbatch] = output
                return []
            output = self.loss(output, microbatch)
            # The number goes back to every stage, with the gradients.
            self.messages.losses[action.microbatch] = output.detach()

        outputs = _as_tensors(output, action.stage)
        if torch.is_grad_enabled():
            self.activations[action.microbatch, action.stage] = (
                _needing_grad(received),
                _needing_grad(outputs),
            )
        return outputs

    def backward(self, action: Action, grads: Tensors) -> Tensors:
        """From the gradients of this stage's outputs to those of its inputs. The weights' gradients add up."""
        received, outputs = self.activations.pop((action.microbatch, action.stage))
        if action.stage == self.last_stage:
            grads = [torch.ones_like(loss) for loss in outputs]  # d loss / d loss

        # An output that the next stage did not use has None for a gradient.
        used = [output for output, grad in zip(outputs, grads) if grad is not None]
        if used:
            torch.autograd.backward(used, [grad for grad in grads if grad is not None])
        return [tensor.grad for tensor in received]


def _needing_grad(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def _as_tensors(output: object, stage: int) -> Tensors:
    tensors = []
    for item in output if isinstance(output, tuple | list) else [output]:
        if item is not None and not isinstance(item, Tensor):
            raise TypeError(
                f"stage {stage} must return a tensor or a tuple of tensors, not {type(output).__name__}"
            )
        tensors.append(item)
    return tensors
