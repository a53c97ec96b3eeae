"""Launches of the Numba kernels, as plain addresses, so that a whole step is one call from Python.

That is the CPU's version of a CUDA graph. A kernel is `kernel(arguments, part, previous, thread)`: `arguments` points
at a named tuple, and `previous` is the last part of this launch that the thread ran, or -1. It returns 1 to refuse.
"""

import fcntl
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numba
import numpy as np
import torch
from numba import types
from numba.core import event
from torch import Tensor

from ..runtime.notices import notice
from . import cpu_threads
from .reference import Launch

MOST_WORK = 2**31  # multiplications in one call from Python, which can be interrupted only between calls
_ELEMENTS = {
    torch.float32: types.float32,
    torch.float16: types.uint16,
    torch.bfloat16: types.int16,
    torch.int8: types.int8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}


class Arguments:
    """A named tuple of tensors, numbers and None, laid out in memory as Numba would: 8 bytes for each field.

    The fields in `strided` are compiled for any strides, so that a view does not need machine code of its own.
    """

    def __init__(self, values: Any, strided: Sequence[str]) -> None:
        words: list[int] = []
        kinds: list[Any] = []
        for name, value in zip(values._fields, values):
            kind: Any = type(value)
            if isinstance(value, Tensor):
                if not value.is_cpu:
                    raise ValueError(f"{name} must be on the CPU for the numba kernels; got {value.device}")
                size, strides = value.element_size(), value.stride()
                # An array: two owners (it has none), its size, an element's size, its address, shape and strides.
                words += [0, 0, value.numel(), size, value.data_ptr(), *value.shape]
                words += [size * stride for stride in strides]
                kind = value.dtype, len(strides), "A" if name in strided or not value.is_contiguous() else "C"
            elif kind is float:
                words += struct.unpack("q", struct.pack("d", value))
            else:
                words.append(value or 0)
            kinds.append(kind)
        self.kinds: Any = type(values), *kinds
        self._alive = values, array("q", words)
        self.address = self._alive[1].buffer_info()[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a launch holds addresses in this process, so it cannot be copied")


class Call(NamedTuple):
    kernel: Any
    arguments: Arguments
    parts: int
    refusal: str = ""  # what it means if the kernel returns 1


class Program:
    """A launch that runs `calls` in order, on `threads` threads. `work` is about how many multiplications they do."""

    def __init__(self, calls: Sequence[Call], threads: int, work: int) -> None:
        self.calls, self.threads, self.work = calls, threads, work
        self.rows = [(_address(c.kernel, c.arguments.kinds), c.arguments.address, c.parts) for c in calls]
        self._run = _runner()
        self._tables: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self) -> None:
        if self._tables is None:  # most programs are only ever joined to others
            self._tables = np.array(self.rows, np.int64), np.zeros((len(self.rows), 8), np.int64)
        numba.set_num_threads(self.threads)
        failed = self._run(*self._tables, self.threads)
        if failed >= 0:
            raise IndexError(self.calls[failed].refusal)


def joined(launches: Sequence[Launch]) -> Iterator[Launch]:
    """The same launches, but with programs that follow each other made one."""
    calls: list[Call] = []
    threads = work = 0
    for launch in launches:
        fits = isinstance(launch, Program) and launch.threads == threads and work + launch.work <= MOST_WORK
        if calls and not fits:
            yield Program(calls, threads, work)
            calls, work = [], 0
        if isinstance(launch, Program):
            calls += launch.calls
            threads, work = launch.threads, work + launch.work
        else:
            yield launch
    if calls:
        yield Program(calls, threads, work)


@cache
def _address(kernel: Any, kinds: tuple[Any, ...]) -> int:
    """Where the kernel's machine code for these kinds of arguments is. It follows C's calling convention."""
    fields = [
        types.Array(_ELEMENTS[kind[0]], *kind[1:]) if isinstance(kind, tuple) else numba.typeof(kind())
        for kind in kinds[1:]
    ]
    signature = types.CPointer(types.NamedTuple(fields, kinds[0])), types.int64, types.int64, types.int64
    with _compiling(kernel):
        kernel.compile(signature)
    compiled = kernel.overloads[signature]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


@cache
def _runner() -> Any:
    with _compiling(cpu_threads.threads):
        return cpu_threads.threads.compile((types.int64[:, ::1], types.int64[:, ::1], types.int64))


@contextmanager
def _compiling(kernel: Any) -> Iterator[None]:
    with open(__file__) as lock, event.install_listener("numba:compile", _Announcer(kernel)):
        with suppress(OSError):  # one rank compiles, and the others then find its work in Numba's cache
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Announcer(event.Listener):
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._shown = ExitStack()

    def on_start(self, what: Any) -> None:
        if what.data["dispatcher"] is self._kernel:
            line = f"Compiling the {self._kernel.__name__} kernel for this processor: some seconds, just this once."
            self._shown.enter_context(notice(line))

    def on_end(self, what: Any) -> None:
        if what.data["dispatcher"] is self._kernel:
            self._shown.close()
