"""Watch an answer as it runs: does it call what it was asked to write, and where does it return?

Calls are known by where the function was defined, so an alias or a helper in between hides nothing.
"""

import cProfile
import dis
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType

from torch.overrides import TorchFunctionMode

from .answers import Answer, at, code_of, is_the_learners, quote


def homes_of(names: Sequence[str]) -> tuple[str, ...]:
    """From "lablib.Layout" to "lablib.sharding.layout.Layout.", which begins the full name of each method."""
    return tuple(_full_name(pkgutil.resolve_name(name)) for name in names)


def _full_name(thing: object) -> str:
    if isinstance(thing, ModuleType):
        return f"{thing.__name__}."
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}."


class Watch:
    """It only takes notes: a rank that was stopped in the middle would leave its peers waiting."""

    def __init__(self, answer: Answer, forbidden: tuple[str, ...]) -> None:
        self.borrowed: str | None = None  # the refusal
        self.returned_at = ""  # only if the answer has several places to return from
        self._answer = answer
        self._forbidden = forbidden
        self._code = code_of(answer)
        steps = dis.get_instructions(self._code) if self._code else ()
        exits = {step.positions and step.positions.lineno for step in steps if "RETURN_" in step.opname}
        self._has_several_exits = len(exits) > 1

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if any(home.startswith("torch._") for home in self._forbidden):
                stack.enter_context(_CallFromPython())
            if self._forbidden or self._has_several_exits:  # watching slows every call
                stack.callback(_resume, sys.getprofile())
                sys.setprofile(self._note)
            yield

    def _note(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._note_call(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}.", frame)
        elif event == "c_call":
            self._note_call(_full_name(argument), frame)
        elif event == "return" and frame.f_code is self._code and self._has_several_exits:
            self.returned_at = quote(frame.f_code, frame.f_lineno)

    def _note_call(self, name: str, frame: FrameType | None) -> None:
        if self.borrowed or not name.startswith(self._forbidden):
            return
        while frame is not None and not is_the_learners(frame.f_code, self._answer):
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return  # an import runs a module's code, and borrows nothing
            frame = frame.f_back
        line = quote(frame.f_code, frame.f_lineno) if frame else ""
        words = [word for word in name.split(".") if word.isidentifier() and not word.startswith("_")]
        called = ".".join(words[-2:]) if words[-2:][0][0].isupper() else words[-1]
        self.borrowed = (
            f"it borrows {called}. In a real program that is the thing to do, "
            f"but here the point is to write that part yourself.{at(line)}"
        )


def _resume(profiler: Callable[..., object] | None) -> None:
    if isinstance(profiler, cProfile.Profile):  # under %prun
        profiler.enable()
    else:
        sys.setprofile(profiler)


class _CallFromPython(TorchFunctionMode):
    """Python reports no call from C to C, as when a `functools.partial` holds one of torch's functions."""

    def __torch_function__(
        self,
        function: Answer,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return function(*args, **(kwargs or {}))
