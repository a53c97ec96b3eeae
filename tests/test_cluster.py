"""Starting ranks, moving values, and leaving nothing behind."""

import gc
import os
import platform
import random
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import eventually, running

from lablib import Cluster, RankError, device, rank, world_size
from lablib.runtime import host
from lablib.runtime.announcement import on_cpu, on_gpus
from lablib.transport import world


def total():
    x = torch.ones(())
    dist.all_reduce(x)
    return x.item()


def test_run_takes_closures_and_classes_and_uses_the_main_thread(four):
    offset = 10

    class Box:
        def __init__(self, value):
            self.value = value

    def work(box, fn=0):
        assert threading.current_thread() is threading.main_thread()
        return Box(box.value + fn + offset + rank()), world_size(), device().type

    results = four.run(work, Box(100), fn=1)
    assert [(box.value, size, where) for box, size, where in results] == [
        (111 + r, 4, "cpu") for r in range(4)
    ]
    assert isinstance(results[0][0], Box)
    assert four.run(os.getpid) == four.pids


def test_values_are_copies_and_tied_tensors_stay_tied(two):
    x = torch.zeros(4)
    two["pair"] = x, x[2:]
    two.run(lambda: sys.modules["__main__"].pair[1].add_(rank() + 1))
    assert [whole.tolist() for whole, _ in two["pair"]] == [[0, 0, 1, 1], [0, 0, 2, 2]]
    assert x.sum() == 0 and not x.is_shared()
    assert two.run(lambda: torch.ones(2, requires_grad=True) * 2)[0].tolist() == [2, 2]


def test_a_class_that_does_not_know_its_module_travels_by_name(two):
    from safetensors import safe_open

    assert two.run(lambda: safe_open is sys.modules["safetensors"].safe_open) == [True, True]


def test_variables_of_one_rank(two):
    two["only", 1] = "here"
    assert two["only", 1] == "here"
    with pytest.raises(KeyError, match="no variable 'only' on rank 0"):
        two["only"]
    with pytest.raises(IndexError, match="no rank 2"):
        two["only", 2]


def test_ranks_follow_the_callers_path_and_folder(two, tmp_path, monkeypatch):
    (tmp_path / "made_later.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert two.run(lambda: (__import__("made_later").ANSWER, os.getcwd())) == [(42, str(tmp_path))] * 2


def test_what_cannot_travel_says_so(two):
    with pytest.raises(TypeError, match="cannot send this to the ranks"):
        two["lock"] = threading.Lock()
    with pytest.raises(TypeError, match="stays with its owner"):
        two.run(lambda: two.size)
    with pytest.raises(RankError, match="cannot leave the rank"):
        two.run(threading.Lock)
    with pytest.raises(TypeError, match="takes a function"):
        two.run(3)
    assert two.run(total) == [2, 2]


def test_a_fresh_cluster_beside_others(four):
    with Cluster(2, device="cpu") as cluster:
        draws = cluster.run(lambda: (torch.rand(()).item(), random.random(), np.random.rand()))
        assert all(a != b for a, b in zip(*draws))
        assert cluster.run(torch.get_num_threads) == [max(1, len(psutil.Process().cpu_affinity()) // 2)] * 2
        assert (cluster.run(total), four.run(total)) == ([2] * 2, [4] * 4)
        rank_0 = psutil.Process(cluster.pids[0])
        assert rank_0.ppid() != os.getpid()  # never forked from us, who may hold CUDA
        assert {connection.laddr.ip for connection in rank_0.net_connections()} == {"127.0.0.1"}
        everyone, folder = [*cluster.pids, rank_0.ppid()], cluster._crew._folder
    assert not running(everyone) and not folder.exists()
    with pytest.raises(
        RuntimeError, match=r"closed.*inside its `with` block; or start another with Cluster\(2\)"
    ):
        cluster.run(total)


def resident(pid=None):
    return psutil.Process(pid).memory_info().rss


def churn():
    """On a rank: the page faults of a large tensor once a larger one has been freed, and the bytes still resident."""
    torch.ones(20 << 20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(16 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, resident()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_a_rank_keeps_freed_memory_until_it_is_idle_or_memory_is_scarce():
    def with_free_memory(nbytes, work):
        with mock.patch.object(host, "free_memory", lambda: nbytes):
            return work()

    def shrinks_while_busy():
        _, kept = with_free_memory(2**50, churn)
        return with_free_memory(0, lambda: eventually(lambda: resident() < kept - (60 << 20)))

    # A fresh rank: in a shared one, the second tensor may land in a hole that an earlier test left and gave back.
    with Cluster(1, device="cpu") as cluster:
        if cluster.device != "cpu":
            pytest.skip("a GPU has an allocator of its own")
        ((faults, kept),) = cluster.run(with_free_memory, 2**50, churn)
        assert faults < 1000  # of 16,384 pages
        assert eventually(lambda: resident(cluster.pids[0]) < kept - (60 << 20))
        assert cluster.run(shrinks_while_busy) == [True]


@pytest.mark.full
def test_preloading():
    with Cluster(1, device="cpu", preload=["wave"]) as cluster:
        assert cluster.run(lambda: "wave" in sys.modules) == [True]
    with pytest.raises(RuntimeError, match="No module named 'no_such_module'"):
        Cluster(1, preload="no_such_module")


@pytest.mark.full
def test_closing_flushes_files_and_starting_again_frees_the_old_ranks(tmp_path):
    def leave_a_file_open():
        sys.modules["__main__"].log = log = open(tmp_path / "log", "w")  # noqa: SIM115
        log.write("kept")

    cluster = Cluster(1, device="cpu")
    cluster.run(leave_a_file_open)
    old = cluster.pids
    with Cluster(1, device="cpu") as cluster:
        gc.collect()
        assert not running(old)
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "from 1 up"),
        ({"size": "4"}, "from 1 up"),
        ({"size": 10**7}, "free memory"),
        ({"size": 2, "device": "tpu"}, "'auto', 'cpu' or 'cuda'"),
        ({"size": 2, "timeout": 0}, "positive"),
        ({"size": 2, "threads": 0}, "threads"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(options, words):
    with pytest.raises(ValueError, match=words):
        Cluster(**options)


@pytest.mark.parametrize(
    ("present", "asked", "environment", "used", "backend", "words"),
    [
        (0, "auto", "", 0, "gloo", "To use a GPU, install a CUDA build"),
        (1, "auto", "", 0, "gloo", "1 GPU left idle: to put the ranks there, set LABLIB_DEVICE=cuda"),
        (1, "auto", "cuda", 1, "gloo", "sharing 1 GPU (T4)"),
        (1, "cuda", "cpu", 1, "gloo", "through the host, over gloo. For the CPU, pass device='cpu'"),
        (
            4,
            "auto",
            "",
            2,
            "cpu:gloo,cuda:nccl",
            "on 2 GPUs (T4), talking over NCCL. For the CPU, set LABLIB",
        ),
        (4, "auto", "cpu", 0, "gloo", "4 GPUs left idle"),
    ],
)
def test_the_choice_of_device_for_two_ranks(monkeypatch, present, asked, environment, used, backend, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: present)
    monkeypatch.setenv("LABLIB_DEVICE", environment)
    assert world.choose_gpus(2, asked) == used
    assert world.backend_for(2, used) == backend
    monkeypatch.setattr(torch.version, "cuda", None)
    line = on_gpus(2, used, asked, ["T4", "T4"]) if used else on_cpu(2, 1, asked, True)
    assert words in line
    mask = re.search(r"regex: (ranks.*)", (Path(__file__).parents[1] / "labs" / "nbval.cfg").read_text())[1]
    assert re.sub(mask, "", line) == "2 "
    monkeypatch.setattr("lablib.runtime.announcement.in_notebook", lambda: True)
    assert ("`%env LABLIB_DEVICE=cpu`" in on_gpus(2, 1, asked, ["T4"])) == (asked == "auto")


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("LABLIB_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match="LABLIB_DEVICE='cuda', but torch .* sees no GPU"):
        Cluster(2)


@pytest.mark.parametrize("how", ["script", "-c"])
def test_an_unguarded_program_runs_once_and_cleans_up(tmp_path, how):
    code = (
        "import lablib\nprint('once')\nc = lablib.Cluster(2)\nprint(*c.run(lambda: lablib.rank()), *c.pids)"
    )
    (tmp_path / "script.py").write_text(code)
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, *(["script.py"] if how == "script" else ["-c", code])]
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    once, first, second, *pids = done.stdout.split()
    assert (once, first, second) == ("once", "0", "1") and done.stderr.startswith("2 ranks ready")
    assert not running(map(int, pids)) and not list((tmp_path / "tmp").iterdir())


OWNER = """
import os, subprocess, sys, time, torch, torch.distributed as dist, lablib
c = lablib.Cluster(3, device="cpu")
children = c.run(lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
def work():
    open(f"started{lablib.rank()}", "w").close()
    if lablib.rank() == 0:
        dist.all_reduce(torch.ones(1))
    elif lablib.rank() == 1:
        sum(range(10**13))  # never releases the GIL
print(*c.pids, *children, c.run(os.getppid)[0], flush=True)
c.run(work) if sys.argv[1] == "busy" else time.sleep(600)
"""


@pytest.mark.parametrize("state", ["idle", "busy"])
def test_nothing_outlives_a_killed_owner(tmp_path, state):
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, state], cwd=tmp_path, env=env, stdout=subprocess.PIPE
    ) as owner:
        try:
            pids = list(map(int, owner.stdout.readline().split()))
            assert len(running(pids)) == 7
            assert state == "idle" or eventually(lambda: len(list(tmp_path.glob("started*"))) == 3)
        finally:
            owner.send_signal(signal.SIGKILL)
    assert eventually(lambda: not running(pids) and not list((tmp_path / "tmp").iterdir()))


LOOK_AT_A_MOVING_STACK = """
import gc, threading, time
from lablib.transport.sites import main_frame, user_lines

at_the_bottom = threading.Event()

def dive(depth):
    if depth:
        return dive(depth - 1)
    at_the_bottom.set()
    time.sleep(0.005)
    at_the_bottom.clear()

def look():
    for _ in range(20):
        at_the_bottom.wait()
        user_lines(main_frame())
    print("looked")

def slow_finalizer(*_):
    if threading.current_thread() is looker:
        time.sleep(0.002)

looker = threading.Thread(target=look)
gc.freeze()
gc.callbacks.append(slow_finalizer)
gc.set_threshold(1)
looker.start()
while looker.is_alive():
    dive(400)
    time.sleep(0.01)
"""


def test_a_rank_survives_a_look_at_its_stack_during_a_collection():
    assert subprocess.check_output([sys.executable, "-c", LOOK_AT_A_MOVING_STACK], text=True) == "looked\n"
