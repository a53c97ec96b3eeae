"""Keep torch.compile out of code that talks to other ranks."""

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., object])


def eager(function: Function) -> Function:
    """As `torch.compiler.disable`, which would take seconds to import the compiler, and slow down every call."""
    vars(function)["_torchdynamo_disable"] = True  # a compiled caller ends its graph here
    skip_with_callees = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, skip_with_callees)
    return function
