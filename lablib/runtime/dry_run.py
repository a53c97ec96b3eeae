"""`dry_run`: what `cluster.run` would do on a mesh of any size, with shapes for values, in this process."""

import functools
import gc
import inspect
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..comm import Axis, Mesh
from ..comm.tracing import Trace
from ..transport import pretend, world
from ..transport.cast import Cast, Part
from ..transport.groups import check_listable
from ..transport.hollow import NeedsValues, is_hollow
from ..transport.pretend_channel import CannotGuess
from ..transport.shapes_only import shapes_only
from ..transport.sites import is_users, user_lines
from ..transport.torch_internals import tree_leaves, tree_map, without_dispatch_modes
from .own_copies import own_copy

T = TypeVar("T")
MOST_ASKING = 16  # ranks that are played only because the function asks which they are
_MOST_TURNS = 200  # of one rank


@dataclass
class _Run:
    part: Part
    result: Any = None
    error: BaseException | None = None
    has_routed: bool = False


def dry_run(fn: Callable[..., T], mesh: Mesh, /, *args: Any, **kwargs: Any) -> list[T]:
    """Call `fn(*args, **kwargs)` as the ranks of `mesh` would, with shapes and no values, and return the results.

    Only ranks that differ are run, in rank order. Each trace in a result lists the others in `stands_for`.
    """
    _check_arguments(fn, mesh)
    cast = Cast(mesh.shape or (1,))
    cast.note(mesh["pp"], range(mesh["pp"].size))
    call = functools.partial(fn, *args, **kwargs)
    with _caller_set_aside():
        runs = _play_all(call, cast)
    in_order = [runs[rank] for rank in sorted(runs)]
    _raise_any_failure(in_order)
    if any(run.has_routed for run in in_order):
        warnings.warn(
            "a dry run has no scores, so it assumes that routing to experts is even. A real router may be less so.",
            stacklevel=2,
        )
    for line in list(cast.asked.values())[:1]:
        warnings.warn(
            f"{line}\nasks for its rank, but a dry run plays only {world.name_ranks(runs)} of these {mesh.size:,}. "
            "It assumes that the answer changes no rank's work.",
            stacklevel=2,
        )
    _say_who_stands_for_whom(runs, cast)
    return [run.result for run in in_order]


@contextmanager
def one_dry_rank(rank: int, size: int) -> Iterator[None]:
    """Inside, this thread is one rank of a dry run, and takes all the others to be like it."""
    as_that_rank = pretend.as_rank(rank, size)
    # A collection of these few objects alone would bring the next one of all forward, to stall a widget's move.
    collects = gc.isenabled()
    gc.disable()
    try:
        with _caller_set_aside(), without_dispatch_modes(), _as_a_new_process(), as_that_rank, _plain_cpu():
            yield
    finally:
        if collects:
            gc.enable()


@contextmanager
def _plain_cpu() -> Iterator[None]:
    """What is recorded here is remembered, so it must not depend on the caller's default device or autocast."""
    on_the_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with on_the_cpu, torch.autocast("cpu", enabled=False), shapes_only():
        yield


def _check_arguments(fn: object, mesh: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"dry_run takes a function, not a {type(fn).__name__}: dry_run(step, mesh), not dry_run(step(), mesh)"
        )
    if not isinstance(mesh, Mesh):
        raise TypeError(f"dry_run takes the function's mesh, such as Mesh(dp=8, tp=8); got {mesh!r}")
    check_listable(mesh.size, "ranks")
    if world.pretended.get():
        raise ValueError("a dry run cannot start another: call dry_run outside the function")


def _play_all(call: Callable[[], Any], cast: Cast) -> dict[int, _Run]:
    runs: dict[int, _Run] = {}
    for _ in range(_MOST_TURNS):
        cast.follow_questions(MOST_ASKING)
        waiting = cast.to_play()
        if not waiting:
            return runs
        for rank in waiting:
            runs[rank] = _play(call, cast, rank)
    raise ValueError(
        f"the shapes sent to {world.name_ranks(waiting)} change from one try to the next: "
        "a dry run needs a function that does the same each time"
    )


@contextmanager
def _caller_set_aside() -> Iterator[None]:
    """A trace looks through all of Python's objects for tensors. That is far quicker without the caller's."""
    if gc.get_freeze_count():  # we could not thaw ours alone
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _play(call: Callable[[], Any], cast: Cast, rank: int) -> _Run:
    with without_dispatch_modes(), _as_a_new_process(), pretend.as_rank(rank, cast.size, cast) as part:
        run = _Run(part)
        with _watching_the_user(cast), shapes_only() as mode:
            try:
                result = own_copy(call)()
            except (Exception, CannotGuess) as error:
                if isinstance(error, NeedsValues) or not part.unconfirmed():  # no guess is to blame
                    error.add_note(f"on rank {rank} of a dry run")
                    raise
                run.error = error
            else:
                run.result = tree_map(_for_the_caller, result)
            run.has_routed = mode.has_routed
    return run


@contextmanager
def _as_a_new_process() -> Iterator[None]:
    """Each rank starts from the caller's random state and default dtype, and leaves them as they were."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    dtype = torch.get_default_dtype()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_default_dtype(dtype)


@contextmanager
def _watching_the_user(cast: Cast) -> Iterator[None]:
    earlier = world.asking_rank.set(functools.partial(_note_question, cast))
    try:
        with register_module_parameter_registration_hook(_refuse_to_read_weights):
            yield
    finally:
        world.asking_rank.reset(earlier)


def _note_question(cast: Cast) -> None:
    """lablib's own code says how ranks differ. The user's asks by `rank()`, `axis.index` or `mesh.coords()`."""
    frame: Any = inspect.currentframe()
    inner = frame.f_back  # `rank` itself
    frame = inner.f_back
    while frame.f_globals.get("__name__") == Mesh.__module__:
        inner, frame = frame, frame.f_back
    if is_users(frame.f_code.co_filename):
        asked = inner.f_locals.get("self")
        cast.asked.setdefault(asked if isinstance(asked, Axis) else None, user_lines(frame)[0])


def _refuse_to_read_weights(*_: object) -> None:
    """transformers makes the model before it reads anything, and reads in threads of its own."""
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == ("transformers.modeling_utils", "from_pretrained") and world.pretended.get():
            raise ValueError(
                "from_pretrained would read the weights, which a dry run does without. Use "
                "load_sharded(name, mesh), or from_config(AutoConfig.from_pretrained(name))."
            )


def _for_the_caller(value: Any) -> Any:
    """Outside a dry run, a hollow tensor would pass for zeros. A meta tensor says that it has no values."""
    if isinstance(value, Tensor) and is_hollow(value):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        raise ValueError(
            f"a dry run's {type(value).__name__} has no values, so it cannot leave: return its shapes, or a trace"
        )
    return value


def _raise_any_failure(runs: list[_Run]) -> None:
    failed = [run for run in runs if isinstance(run.error, Exception)]
    for run in sorted(failed, key=lambda run: bool(run.part.unconfirmed())):
        assert run.error is not None
        run.error.add_note(f"on rank {run.part.rank} of a dry run")
        raise run.error
    for run in runs:
        if run.part.unconfirmed():
            raise ValueError(
                f"rank {run.part.rank} would wait for ever, for a message from "
                f"{world.name_ranks(run.part.unconfirmed())}: every rank must make the same calls"
            )


def _say_who_stands_for_whom(runs: dict[int, _Run], cast: Cast) -> None:
    others: dict[int, list[int]] = {rank: [] for rank in runs}
    for rank, player in enumerate(cast.player):
        if rank != player:
            others[player].append(rank)
    for rank, run in runs.items():
        for leaf in tree_leaves(run.result):
            if isinstance(leaf, Trace):
                leaf.stands_for = tuple(others[rank])
