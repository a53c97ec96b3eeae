"""Make a learner's mistakes on purpose. After each, the same processes must hold the same variables, and add up."""

from collections.abc import Callable, Iterator

import torch

from ... import comm
from ...comm import Mesh
from ...runtime import worker
from ...runtime.cluster import Cluster
from ...runtime.errors import DeadlockError, RankError
from ...transport import world
from .machine import Machine, Wrong


def recovery(machine: Machine) -> Iterator[str]:
    cluster = machine.ranks(min(4, machine.size))  # each recovery connects all ranks anew, which is slow
    cluster.run(_keep_a_variable)
    for words, mistake in [
        ("a deadlock", _all_send),
        ("an all_reduce of different sizes", _sizes_differ),
        ("a send_recv of different sizes", _ring_sizes_differ),
    ]:
        _survive(cluster, words, mistake, DeadlockError)
        yield f"after {words}, all {cluster.size} ranks kept their processes and variables"
    # On a GPU this ruins the rank's CUDA context, and only a new process can have another.
    lost = _survive(cluster, "a bad index", _bad_index, RankError, may_lose=cluster.size - 1)
    outcome = f"{world.name_ranks(lost)} was replaced, as the error said" if lost else "no rank was replaced"
    yield f"after a bad index on one rank, {outcome}"


def _survive(
    cluster: Cluster,
    words: str,
    mistake: Callable[[], None],
    due: type[Exception],
    may_lose: int | None = None,
) -> list[int]:
    """Returns the ranks that were replaced."""
    before = cluster.pids
    try:
        cluster.run(mistake)
    except due as error:
        message = str(error)
    else:
        raise Wrong(f"{words} raised no error")

    lost = [rank for rank, pid in enumerate(cluster.pids) if pid != before[rank]]
    if set(lost) - {may_lose}:
        raise Wrong(f"{words} cost {world.name_ranks(lost)} their processes:\n{message}")
    if lost and "replaced" not in message:
        raise Wrong(f"after {words}, {world.name_ranks(lost)} was replaced, but the error did not say so")
    for rank in sorted(set(range(cluster.size)) - set(lost)):
        if cluster["kept", rank].tolist() != [rank] * 3:
            raise Wrong(f"{words} changed a variable on rank {rank}")
    sums = cluster.run(_sum_of_ranks)
    if sums != [sum(range(1, cluster.size + 1))] * cluster.size:
        raise Wrong(f"after {words}, an all_reduce of the numbers from 1 to {cluster.size} gave {sums}")
    return lost


def _keep_a_variable() -> None:
    worker.set_variable("kept", torch.full((3,), world.rank(), device=world.device()))


def _all_send() -> None:
    ring = Mesh(world.world_size())[0]
    comm.send(torch.ones(1 << 20, device=world.device()), ring, (ring.index + 1) % ring.size)


def _sizes_differ() -> None:
    comm.all_reduce(torch.ones(4 + world.rank(), device=world.device()), Mesh(world.world_size())[0])


def _ring_sizes_differ() -> None:
    ring = Mesh(world.world_size())[0]
    x = torch.ones(4 + ring.index, device=world.device())
    comm.send_recv(x, ring, dst=(ring.index + 1) % ring.size, src=(ring.index - 1) % ring.size)


def _bad_index() -> None:
    if world.rank() == world.world_size() - 1:
        table = torch.ones(4, device=world.device())
        table[torch.tensor([9], device=world.device())].item()


def _sum_of_ranks() -> float:
    own = torch.tensor(world.rank() + 1.0, device=world.device())
    return comm.all_reduce(own, Mesh(world.world_size())[0]).item()
