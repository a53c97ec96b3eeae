"""A learner's function: whether it has been started, and at which of their lines it went wrong."""

import ast
import dis
import functools
import inspect
import linecache
import os
import textwrap
import traceback
from collections.abc import Callable, Iterator
from types import CodeType

from ..transport.sites import is_cell

Answer = Callable[..., object]
_IDLE = {"RESUME", "NOP", "RETURN_VALUE", "COPY_FREE_VARS", "MAKE_CELL"}
_LONGEST_ERROR = 600  # characters


def code_of(answer: Answer) -> CodeType | None:
    """Under any decorators."""
    while isinstance(answer, functools.partial):
        answer = answer.func
    return getattr(inspect.unwrap(answer), "__code__", None)


def is_blank(answer: Answer) -> bool:
    """Is its body only `...`, `pass`, a docstring or `raise NotImplementedError`?"""
    code = code_of(answer)
    if code is None:
        return False
    steps = _steps(code)
    is_empty = len(steps) == 1 and steps[0].opname.endswith("_CONST") and steps[0].argval is None
    return is_empty or _is_a_stub(code)


def holds_only_stubs(answer: Answer) -> bool:
    """Is it a frame around functions to fill in, with none of them started?"""
    code = code_of(answer)
    inner = list(_inner_functions(code)) if code else []
    return bool(inner) and all(_is_a_stub(function) for function in inner)


def _inner_functions(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if constant.co_flags & inspect.CO_OPTIMIZED:  # a class's body is code too, but lacks this flag
                yield constant
            yield from _inner_functions(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IDLE]


def _is_a_stub(code: CodeType) -> bool:
    first = _steps(code)[0]
    if first.opname != "LOAD_GLOBAL" or first.argval != "NotImplementedError":
        return False
    try:
        source = textwrap.dedent(inspect.getsource(code))
        function = ast.parse(source).body[0]
    except (OSError, SyntaxError):
        return True
    if not isinstance(function, ast.FunctionDef) or isinstance(function.body[-1], ast.Raise):
        return True
    # Code follows the `raise`. It is the learner's, unless a comment there says how to start on it.
    stop = next((node for node in function.body if isinstance(node, ast.Raise)), function)
    return "#" in source.splitlines()[stop.lineno - 1]


def is_the_learners(code: CodeType, answer: Answer) -> bool:
    own = code_of(answer)
    return is_cell(code.co_filename) or (own is not None and code.co_filename == own.co_filename)


def quote(code: CodeType, number: int) -> str:
    """As a trace names a line: 'cell, line 3: return x'."""
    label = "cell" if is_cell(code.co_filename) else os.path.basename(code.co_filename)
    source = linecache.getline(code.co_filename, number).strip()[:100]
    return f"{label}, line {number}" + (f": {source}" if source else "")


def at(line: str) -> str:
    """To follow a sentence."""
    return f"\n    {line}" if line else ""


def describe(error: BaseException, answer: Answer) -> str:
    """What the answer raised and where, without the frames of the checker or of any library."""
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if is_the_learners(frame.f_code, answer):
            line = quote(frame.f_code, number)
    text = str(error).strip()
    if isinstance(error, NotImplementedError) and (not text or "raise NotImplementedError" in line):
        return (
            f"is not finished: it still reaches a `raise NotImplementedError`. Replace that line.{at(line)}"
        )
    if len(text) > _LONGEST_ERROR:
        text = text[:_LONGEST_ERROR] + "..."
    problem = f"raises {type(error).__name__}: {text}".removesuffix(": ") + at(line)
    if type(error) is NameError:
        problem += "\n  Check the spelling, or define or import it in a plain cell, not in a %%ranks cell."
    return problem
