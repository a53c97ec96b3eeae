"""Shared memory, the backend and an axis of size one take the same tensors, and give the same results."""

import pytest
import torch
import torch.distributed as dist
from dtype_checks import every_kind_of_tensor
from test_mistakes import fails

from lablib import Mesh, comm, rank, trace
from lablib.transport import shared


def axis():
    return Mesh(2)[0]


@pytest.mark.parametrize(("size", "short_cut"), [(1, True), (2, True), (2, False), (3, True), (3, False)])
def test_every_route_takes_every_kind_of_tensor(clusters, size, short_cut):
    def run():
        with comm.shared_memory(short_cut):
            every_kind_of_tensor()

    clusters(size).run(run)


@pytest.mark.parametrize("later", [False, True])
def test_large_blocks_of_columns_are_gathered_whatever_their_widths(clusters, later):
    def run():
        whole = torch.arange(3.0 * shared.LIMIT).view(-1, 3).requires_grad_()
        x = whole.split([2, 0, 1], 1)[rank()]
        result = comm.all_gather(x, Mesh(3)[0], dim=1, sizes=[2, 0, 1], async_op=later)
        result = result.wait() if later else result
        return torch.equal(result, whole) and result.is_contiguous() and not result.requires_grad

    assert clusters(3).run(run) == [True] * 3


def test_a_large_message_keeps_every_bit_and_is_traced_as_written(two):
    def run():
        x = torch.arange(shared.LIMIT).to(torch.int16)  # as float16, many of these are NaNs
        with trace() as t:
            assert torch.equal(comm.all_gather(x, axis()), x.repeat(2))
            assert torch.equal(comm.all_reduce(x, axis()), x + x)
            assert torch.equal(comm.send_recv(x, axis(), dst=1 - rank(), src=1 - rank()), x)
        return [(e.op, e.payload, e.nbytes, e.shared_memory) for e in t.events]

    ops = "all_gather", "all_reduce", "send", "recv"
    assert two.run(run)[0] == [(op, f"int16[{shared.LIMIT}]", 2 * shared.LIMIT, False) for op in ops]


@pytest.mark.parametrize("dtype", [torch.int16, torch.complex64, torch.bool])
def test_the_other_end_of_a_message_may_be_torchs(two, dtype):
    def run():
        x = torch.full([3], 1 - rank()).to(dtype)
        dist.recv(x, 0) if rank() else comm.send(x, axis(), 1)
        return x.tolist()

    assert two.run(run)[1] == [1, 1, 1]


CALLS = {
    "broadcast": lambda x: comm.broadcast(x, axis()),
    "max": lambda x: comm.all_reduce(x, axis(), op="max"),
    "ring": lambda x: comm.send_recv(x, axis(), dst=1 - rank(), src=1 - rank()),
}


@pytest.mark.parametrize("name", CALLS)
def test_two_dtypes_that_travel_alike_are_told_apart(two, name):
    dtypes = torch.int16, torch.float16
    message = str(fails(two, lambda: CALLS[name](torch.ones(2, 3, dtype=dtypes[rank()]))))
    assert "disagree in dtype" in message and "int16[2, 3]" in message and "float16[2, 3]" in message


def test_two_shapes_that_flatten_alike_are_told_apart(two):
    message = str(fails(two, lambda: CALLS["max"](torch.ones((2, 3) if rank() else (3, 2)))))
    assert "disagree in shape" in message


def test_a_subclass_that_holds_no_plain_values_is_refused(two):
    def run():
        from torch.distributed.tensor import distribute_tensor

        x = distribute_tensor(torch.ones(4), Mesh(2).to_device_mesh())
        for along in axis(), Mesh()[0]:
            with pytest.raises(TypeError, match="to_local"):
                comm.all_reduce(x, along)

    two.run(run)
