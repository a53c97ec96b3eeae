"""The short cut through shared memory: the same answers and the same lessons as gloo, and nothing left over."""

import contextlib
import errno
import os
import random
import sys
import time

import checks
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import randn
from test_mistakes import fails, healthy

from lablib import Cluster, Mesh, RankError, comm, rank, trace, world_size
from lablib.transport import segment, shared, tap
from lablib.transport.channel import Channel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared-memory path")
LARGE = shared.LIMIT // 4 + 1  # float32 elements


def axis():
    return Mesh(world_size())[0]


def paths(work):
    with trace() as t:
        work()
    return [event.shared_memory for event in t.events]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_gloo_alone_gives_the_same_answers(clusters, size):
    def run():
        with comm.shared_memory(False):
            return paths(checks.collectives)

    for taken in clusters(size).run(run):
        assert taken and not any(taken)


def test_small_calls_take_the_short_cut_and_large_ones_do_not(two):
    def everything(n):
        x = torch.arange(float(n)) + rank()
        both = torch.stack([x - rank(), x - rank() + 1])
        assert torch.equal(comm.all_reduce(x, axis()), both.sum(0))
        assert torch.equal(comm.all_gather(x, axis()), both.flatten())
        assert torch.equal(comm.reduce_scatter(x, axis()), both.sum(0).chunk(2)[rank()])
        assert torch.equal(comm.all_to_all(x, axis()), both.chunk(2, 1)[rank()].flatten())
        assert torch.equal(comm.broadcast(x, axis(), src=1), both[1])
        assert torch.equal(comm.send_recv(x, axis(), dst=1 - rank(), src=1 - rank()), both[1 - rank()])
        assert torch.equal(comm.recv(x, axis(), 0), both[0]) if rank() else not comm.send(x, axis(), 1)

    assert two.run(paths, lambda: everything(LARGE - 1)) == [[True] * 8] * 2
    assert two.run(paths, lambda: everything(LARGE + 1)) == [[False] * 8] * 2
    one_is_large = two.run(lambda: comm.all_gather(torch.full([LARGE if rank() else 1], 1.0), axis()).sum())
    assert one_is_large == [LARGE + 1] * 2


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64]
)
def test_every_rank_gets_the_same_bits(four, dtype):
    terms = [(randn(1001, seed=r) * 10**r).to(dtype) for r in range(4)]
    for total in four.run(lambda: comm.all_reduce(terms[rank()], axis())):
        assert torch.equal(total, terms[0] + terms[1] + terms[2] + terms[3])


def test_a_long_random_program_with_uneven_paces(four):
    def run():
        mesh, plan, pace, kept = Mesh((2, 2)), random.Random(0), random.Random(rank()), []
        for step in range(1500):
            along, n = mesh[plan.choice([0, 1, (0, 1), (1, 0)])], plan.choice([0, 1, 2000, step])
            xs = [torch.arange(n) + step * r for r in along.ranks]
            x, me, size = xs[along.index], along.index, along.size
            time.sleep(0.002 * (pace.random() < 0.02))
            with torch.inference_mode(step % 2 == 0):
                match plan.randrange(4):
                    case 0:
                        kept.append((comm.all_reduce(x, along), sum(xs)))
                    case 1:
                        kept.append((comm.all_gather(x, along), torch.cat(xs)))
                    case 2:
                        kept.append((comm.broadcast(x, along, src=step % size), xs[step % size]))
                    case 3:
                        got = comm.send_recv(x, along, dst=(me + 1) % size, src=(me - 1) % size)
                        kept.append((got, xs[me - 1]))
        return all(torch.equal(*pair) for pair in kept)  # only now: later calls must not change a result

    assert four.run(run) == [True] * 4


def test_our_sends_and_torchs_pair_up_in_order(two):
    def run():
        style, values, pending = random.Random(rank()), [torch.tensor(i) for i in range(200)], []
        got = [torch.tensor(-1) for _ in values]
        for value, box in zip(values, got):
            how = style.choice(["ours", "ours", "plain", "async"])
            if how == "ours":
                box.copy_(comm.recv(box, axis(), 0)) if rank() else comm.send(value, axis(), 1)
            else:
                pending.append(dist.irecv(box, 0) if rank() else dist.isend(value, 1))
            while how == "plain" and pending:
                pending.pop(0).wait()
        for handle in pending:
            handle.wait()
        if rank():  # half of each kind against a send_recv
            got.append(comm.send_recv(torch.tensor(200), axis(), dst=0, src=0))
        else:
            dist.recv(box := torch.tensor(-1), 1)
            comm.send(box, axis(), 1)
        dist.recv(torch.ones(1)) if rank() else comm.send(torch.ones(1), axis(), 1)
        dist.destroy_process_group()  # a recv from any rank has closed the route; start afresh
        return [int(value) for value in got]

    assert two.run(run)[1] == list(range(201))


@pytest.mark.parametrize("late", [False, True])
def test_a_channel_never_waits_however_far_its_receiver_lags(two, late):
    def run():
        tensors = [torch.arange(n) for n in [1, 5, 500] + [3] * 20 + [LARGE, 2]]
        channel = Channel(axis(), 0, 1, torch.device("cpu"))
        handles = [] if rank() else [handle for x in tensors for handle in channel.send([x])]
        if late:
            with tap.untraced():
                dist.barrier()
        for x in tensors if rank() else ():
            assert torch.equal(channel.recv(more=x is not tensors[-1])[0][0], x)
        for handle in handles:
            handle.wait()
        Channel(axis(), 0, 1, torch.device("cpu"))._grow([])  # forget the large packet

    for taken in two.run(paths, run):
        assert taken[0] and not taken[-1]


def test_a_message_that_was_left_in_a_ring_is_dropped(two):
    def message(value, fail):
        channel = Channel(axis(), 0, 1, torch.device("cpu"))
        handles = [] if rank() else channel.send([], value)
        assert not fail
        return channel.recv(more=False)[1] if rank() else handles[0].wait()

    fails(two, lambda: message(1.0, True), RankError)
    assert two.run(message, 2.0, False)[1] == 2.0


def ones(n=2):
    return torch.ones(n)


MISTAKES = {
    "skipped": (lambda: rank() or comm.all_reduce(ones(), axis()), "rank 1 never made"),
    "both send": (lambda: comm.send(ones(), axis(), 1 - rank()), "sends first"),
    "order": (lambda: comm.recv(ones(), axis(), 0) if rank() else comm.barrier(axis()), "different orders"),
    "small and large": (lambda: comm.all_reduce(ones(LARGE if rank() else 2), axis()), "disagree in shape"),
    "root": (lambda: comm.broadcast(ones(), axis(), src=rank()), "disagree in root"),
    "not ours": (lambda: dist.all_reduce(ones()) if rank() else comm.all_reduce(ones(), axis()), "not a mix"),
    "short send": (
        lambda: comm.recv(ones(3), axis(), 0) if rank() else comm.send(ones(), axis(), 1),
        "disagree in shape",
    ),
    "large send": (
        lambda: comm.recv(ones(), axis(), 0) if rank() else comm.send(ones(LARGE), axis(), 1),
        "disagree in shape",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_explained_and_the_short_cut_comes_back(two, name):
    mistake, words = MISTAKES[name]
    assert healthy(two)  # so that the mistake is made in shared memory, not while that is being set up
    message = str(fails(two, mistake))
    assert words in message and "test_shared.py, line" in message
    assert two.run(paths, lambda: comm.barrier(axis())) == [[True]] * 2


def test_a_rank_that_is_slow_to_wake_is_no_deadlock(two):
    def run():
        comm.barrier(axis())
        if rank():
            time.sleep(0.6)
            return comm.all_reduce(ones(), axis())
        sleep, started = segment._sleep_on, time.monotonic()

        def oversleep(semaphore, seconds):
            time.sleep(1.0 * (time.monotonic() > started + 0.4))  # the peer comes and goes meanwhile
            return sleep(semaphore, seconds)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(segment, "_sleep_on", oversleep)
            return comm.all_reduce(ones(), axis())

    assert [total.tolist() for total in two.run(run)] == [[2, 2]] * 2


def test_ranks_spin_for_long_only_if_each_has_a_core(four):
    def spins(cores):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
            return segment.open_segment(range(4), lambda _: 0)._spin == segment._SPIN

    assert four.run(spins, 3) == [False] * 4 and four.run(spins, 4) == [True] * 4


def test_the_memory_has_no_name_and_recoveries_free_it(two):
    def mapped():
        maps = psutil.Process(two.pids[0]).memory_maps(grouped=False)
        return [entry.path for entry in maps if entry.path.startswith(segment.FOLDER)]

    fails(two, MISTAKES["skipped"][0])
    before = mapped()
    fails(two, MISTAKES["skipped"][0])
    assert before and len(mapped()) == len(before) and not any(map(os.path.exists, before + mapped()))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("who", [0, 1])
@pytest.mark.parametrize("trouble", ["full", "missing", "turned off"])
def test_if_one_rank_cannot_share_memory_all_use_gloo(two, trouble, who):
    def run():
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as after:
            after.callback(dist.destroy_process_group)  # the cluster then connects afresh
            if rank() == who:
                {
                    "full": lambda: patch.setattr(os, "posix_fallocate", no_space),
                    "missing": lambda: patch.setattr(segment, "FOLDER", "/no/such/folder"),
                    "turned off": lambda: patch.setenv("LABLIB_SHARED_MEMORY", "0"),
                }[trouble]()
            shared._State.world = None  # as if the world were new
            shared.open_mail()
            return paths(checks.collectives)

    for taken in two.run(run):
        assert taken and not any(taken)


def test_the_cluster_says_whether_it_shares_memory(monkeypatch, capsys):
    monkeypatch.setenv("LABLIB_SHARED_MEMORY", "0")
    with Cluster(2, device="cpu") as cluster:
        assert "over gloo." in capsys.readouterr().err and healthy(cluster)
    monkeypatch.setenv("LABLIB_SHARED_MEMORY", "maybe")
    with pytest.raises(ValueError, match="use 0"):
        segment._wanted()
