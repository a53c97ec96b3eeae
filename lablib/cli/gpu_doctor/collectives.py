"""Every collective on the devices, against its definition on the CPU."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ... import comm
from ...comm import Axis, Mesh
from ...transport import world
from .machine import Machine, Wrong, compare

# NCCL chooses its protocol by a message's size.
_MESSAGES = [(torch.float32, 3), (torch.bfloat16, 3), (torch.int64, 3), (torch.float32, 1 << 16)]


def collectives(machine: Machine) -> Iterator[str]:
    # NCCL refuses ranks that share a GPU, but can still be tried with one.
    for size in sorted({len(machine.cards), machine.size}):
        cluster = machine.ranks(size)
        cluster.run(_on_each_rank, len(machine.cards))
        yield f"{machine.describe(cluster)}: every call is exact"


def _on_each_rank(cards: int) -> None:
    size = world.world_size()
    if world.device() != torch.device("cuda", world.rank() % cards):
        raise Wrong(f"rank {world.rank()} is on {world.device()}")
    if size <= cards and "nccl" not in dist.get_backend():
        raise Wrong(f"the ranks talk over {dist.get_backend()}")
    ones = torch.ones(4, device=world.device())
    dist.all_reduce(ones)  # torch's own call, which reaches the backend even on a single rank
    compare("torch's all_reduce", ones, torch.full((4,), size))

    axes = [Mesh(size)[0]]
    if size >= 4 and size % 2 == 0:  # a group of some ranks has a communicator of its own
        axes.append(Mesh((2, size // 2))[1])
    for axis in axes:
        for dtype, columns in _MESSAGES:
            _every_call(axis, dtype, columns)


def _every_call(axis: Axis, dtype: torch.dtype, columns: int) -> None:
    me = axis.index
    xs = [_message(rank, (axis.size, columns), dtype) for rank in axis.ranks]
    x = xs[me].to(world.device())
    total = torch.stack(xs).sum(0)

    def check(call: str, found: Tensor, expected: Tensor) -> None:
        compare(
            f"{call} of {x.nbytes:,} bytes of {dtype} among {world.name_ranks(axis.ranks)}", found, expected
        )

    check("all_reduce", comm.all_reduce(x, axis), total)
    check("all_gather", comm.all_gather(x, axis), torch.cat(xs))
    check("reduce_scatter", comm.reduce_scatter(x, axis), total[me : me + 1])
    check("all_to_all", comm.all_to_all(x, axis), torch.stack([theirs[me] for theirs in xs]))
    check("broadcast", comm.broadcast(x, axis, src=axis.size - 1), xs[-1])
    for shift in range(1, axis.size):  # every pair, both ways
        src = (me - shift) % axis.size
        check("send_recv", comm.send_recv(x, axis, dst=(me + shift) % axis.size, src=src), xs[src])
    if me > 0:
        check("recv", comm.recv(x, axis, me - 1), xs[me - 1])
    if me < axis.size - 1:
        comm.send(x, axis, me + 1)
    comm.barrier(axis)


def _message(rank: int, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Small whole numbers, whose sums are exact in any order, even in bfloat16."""
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)
