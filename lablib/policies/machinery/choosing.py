"""Which policy a model gets when the caller names none."""

from torch import nn

from ...comm import Axis
from ..policy import Policy, find_policy
from .checks import is_split_by_hand


def default_policy(model: nn.Module, axis: Axis, gather_logits: bool) -> Policy | None:
    """A config's plan is used only where it is needed, so that it never stands in the way of data parallelism."""
    needs_one = (axis.size > 1 or not gather_logits) and not is_split_by_hand(model)
    return find_policy(model, by_plan=needs_one)
