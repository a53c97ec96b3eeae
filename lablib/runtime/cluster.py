"""`Cluster`: ranks that stay alive, and keep their variables, from one call or cell to the next."""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self, TypeVar

import torch

from ..comm.links import alpha_and_beta, is_amount
from ..transport import shared, world
from . import host, worker
from .announcement import limited_to, on_cpu, on_gpus
from .crew import Crew
from .notebook import CellRun, in_notebook, running_cell

T = TypeVar("T")
_MAX_THREADS = 1024
_MAX_TIMEOUT = 7e9  # seconds. torch counts its deadlines in 64-bit nanoseconds
_MAX_BETA = 1.0
_started: list[weakref.ref["Cluster"]] = []
_kept: list["Cluster"] = []  # the newest is kept alive, so that a bare `Cluster(4)` serves the cells after it


class Cluster:
    """`size` processes on this machine, joined in one `torch.distributed` world.

    device: "auto" gives each rank a GPU if there are enough, and otherwise uses the CPU; the
        environment variable LABLIB_DEVICE overrides it. "cuda" shares GPUs if it must. Or "cpu".
    timeout: how many seconds a rank waits for a slow peer. A deadlock is reported at once.
    threads: CPU threads per rank. By default the cores are divided among the ranks.
    preload: modules to import once, before the ranks are forked, instead of once on each.
    quiet: do not say which device was chosen.
    memory: bytes. A rank whose tensors would take more raises torch.OutOfMemoryError.
    link: a name in comm.LINKS, or (alpha, beta). Every message takes at least the time that it would need there.

    In a notebook, it closes the clusters that earlier runs of the same cell made.
    """

    _is_temporary = False

    def __init__(
        self,
        size: int,
        *,
        device: str = "auto",
        timeout: float = 600,
        threads: int | None = None,
        preload: Sequence[str] = (),
        quiet: bool = False,
        memory: float | None = None,
        link: str | tuple[float, float] | None = None,
    ) -> None:
        _check(size, timeout, threads)
        limits = _bytes_of(memory), _slow_link(link)
        self._is_limited = any(limits)
        gpus = world.choose_gpus(size, device)
        self._origin = None if self._is_temporary else running_cell()
        _close_earlier_runs(self._origin)
        host.check_room_for(size)
        host.check_room_on_gpus(size, gpus)
        threads = threads or max(1, host.cores() // size)
        modules = [preload] if isinstance(preload, str) else list(preload)
        fault = None
        try:
            self._crew = Crew(size, gpus, threads, timeout, modules, *limits)
        except world.GPUFault as error:
            origin, wanted = world.setting(device)
            if wanted == "cuda":
                raise RuntimeError(f"{origin}='cuda', but {error} {world.mend_it(error)}") from None
            fault = world.GPUFault(*error.args)  # without the traceback, which holds this frame
            gpus = 0
            self._crew = Crew(size, gpus, threads, timeout, modules, *limits)
        self.size = size
        self.device = "cuda" if gpus else "cpu"
        weakref.finalize(self, self._crew.close)
        _started[:] = [ref for ref in _started if ref()] + [weakref.ref(self)]
        if not self._is_temporary:
            _kept[:] = [self]
        if fault or not quiet:
            if gpus:
                words = on_gpus(size, gpus, device, self.run(_gpu_name))
            else:
                words = on_cpu(size, threads, device, self.run(shared.has_mail)[0], fault)
            words += limited_to(*limits)
            print(words, file=sys.stdout if in_notebook() else sys.stderr)

    @property
    def pids(self) -> list[int]:
        """The ranks' process ids."""
        return [remote.pid for remote in self._crew.ranks]

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results in rank order."""
        if not callable(fn):
            raise TypeError(
                f"run takes a function, not a {type(fn).__name__}: cluster.run(f, x), not run(f(x))"
            )
        try:
            return self._crew.call(range(self.size), fn, *args, **kwargs)
        finally:
            del self  # or a traceback that the notebook remembers would keep these ranks alive

    def __setitem__(self, key: str | tuple[str, int], value: Any) -> None:
        """`cluster["x"] = v` gives every rank a copy of v; `cluster["x", 2] = v` gives it to rank 2."""
        name, ranks = self._locate(key)
        self._crew.call(ranks, worker.set_variable, name, value)

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        """`cluster["x"]` is a list of every rank's x; `cluster["x", 2]` is rank 2's."""
        name, ranks = self._locate(key)
        found = self._crew.call(ranks, worker.get_variable, name)
        lacking = [rank for rank, values in zip(ranks, found) if not values]
        if lacking:
            holders = self._crew.holders(name)
            if holders:
                hint = f"; fetch one rank's with cluster[{name!r}, {holders[0]}]"
            elif in_notebook():
                hint = "; check its spelling, or first run the %%ranks cell that makes it"
            else:
                hint = ""
            raise KeyError(f"there is no variable {name!r} on {world.name_ranks(lacking)}{hint}")
        return found[0][0] if isinstance(key, tuple) else [values[0] for values in found]

    def _locate(self, key: str | tuple[str, int]) -> tuple[str, Sequence[int]]:
        name, ranks = (key[0], [key[1]]) if isinstance(key, tuple) else (key, range(self.size))
        if not (isinstance(name, str) and name.isidentifier()):
            raise TypeError(f"index a cluster by a variable's name, as in cluster['x'], not by {key!r}")
        return name, ranks

    def close(self) -> None:
        """End the ranks and remove their files."""
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Cluster of {self.size} ranks{', closed' if self._crew.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Cluster stays with its owner; on a rank, use lablib.rank() and lablib.world_size()"
        )


class _Temporary(Cluster):
    """lablib's own, for one occasion. It displaces none of the notebook's, named or not."""

    _is_temporary = True


def open_clusters() -> list[Cluster]:
    """Newest first."""
    clusters = [ref() for ref in reversed(_started)]
    return [cluster for cluster in clusters if cluster and not cluster._crew.closed]


def current_cluster(size: int | None = None) -> Cluster | None:
    """The newest cluster that is still open, or the newest of that size."""
    return next((cluster for cluster in open_clusters() if size in (None, cluster.size)), None)


@contextmanager
def cluster_of(size: int) -> Iterator[Cluster]:
    """An open cluster of this size with no `memory` or `link` if there is one, and otherwise one for the occasion.

    Either way `device()` is the CPU on its ranks meanwhile. There a wrong index is an error with a line, while on
    a GPU it would cost the ranks their variables.
    """
    unlimited = (cluster for cluster in open_clusters() if not cluster._is_limited)
    running = next((cluster for cluster in unlimited if cluster.size == size), None)
    if running is None:
        with _Temporary(size, device="cpu", quiet=True) as temporary:
            yield temporary
        return
    before = running._crew.on_cpu
    running._crew.on_cpu = True
    try:
        yield running
    finally:
        running._crew.on_cpu = before


def _gpu_name() -> str:
    return torch.cuda.get_device_name(world.device())


def _close_earlier_runs(now: CellRun | None) -> None:
    for cluster in open_clusters():
        then = cluster._origin
        if now and then and then.cell == now.cell and then.run != now.run:
            cluster._crew.superseded = True
            cluster.close()


def _bytes_of(memory: Any) -> int | None:
    if memory is None:
        return None
    if not is_amount(memory) or memory < 1:
        raise ValueError(f"memory is a number of bytes for each rank, such as 300e6, not {memory!r}")
    return int(memory)


def _slow_link(link: Any) -> tuple[float, float] | None:
    if link is None:
        return None
    alpha, beta = alpha_and_beta(link)
    if beta > _MAX_BETA:
        raise ValueError(
            f"a link's beta is in seconds for a byte, and {beta:g} is more than {_MAX_BETA:g}. "
            "For a rate in bytes a second, pass 1 / rate"
        )
    return alpha, beta


def _check(size: int, timeout: float, threads: int | None) -> None:
    for name, count in ("size", size), ("threads", 1 if threads is None else threads):
        if type(count) is not int or count < 1:
            raise ValueError(f"a cluster's {name} is a whole number from 1 up, not {count!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
    if timeout > _MAX_TIMEOUT:
        raise ValueError(
            f"timeout is at most {_MAX_TIMEOUT:g} s, which is as good as for ever; got {timeout}"
        )
    most = max(_MAX_THREADS, host.cores())
    if (threads or 1) > most:
        raise ValueError(f"a rank has at most {most} threads, not {threads}; leave it out to share the cores")
