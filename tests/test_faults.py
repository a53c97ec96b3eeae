"""The fault campaign: each fault ends in a clear error or a recovery, within the time that docs/faults.md states.

A case's seed picks the victim and the moment. `make test` runs a sample, and `make test-full` the rest.
"""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
import torch.distributed as dist
import workloads
from helpers import eventually, running, saved_neox
from mock_hub import mock_hub
from test_mistakes import healthy
from workloads import SIZE, rounds

from lablib import Cluster, Decoder, RankError, load_checkpoint, rank
from lablib.checkpoints import archive

LIMIT = 15  # seconds from a fault to the end of the recovery; after the timeout, for a rank that is stopped
SIGNALS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGSTOP,
    "pause": signal.SIGSTOP,
    "interrupt": signal.SIGINT,
}
WORK = list(workloads.ALL)


def seeds(count, quick=1):
    return [pytest.param(seed, marks=[pytest.mark.full] * (seed >= quick)) for seed in range(count)]


def cases(kinds, count, quick):
    """Every kind with `count` seeds. The first seed of those in `quick` is part of `make test`."""
    return [
        pytest.param(*kind, seed, marks=[pytest.mark.full] * (seed > 0 or kind not in quick))
        for seed in range(count)
        for kind in kinds
    ]


@pytest.fixture
def dice(request):
    return random.Random(request.node.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    saved_neox(folder := tmp_path_factory.mktemp("model"), eos_token_id=None)
    tokens = Decoder.from_pretrained(folder).generate(workloads.PROMPTS, workloads.NEW_TOKENS).tokens
    (folder / "answer").write_text(repr(tokens))
    return folder


@pytest.fixture
def folder(tmp_path, model):
    (tmp_path / "model").symlink_to(model)
    return tmp_path


@contextmanager
def nothing_left(scratch):
    """Clusters that start in here keep their files in `scratch`. Add their processes to the set that this yields."""
    scratch.mkdir(exist_ok=True)
    pids = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(scratch))
        patch.setattr(tempfile, "tempdir", None)
        yield pids
    assert eventually(lambda: not running(pids) and not list(scratch.glob("lablib-*")), LIMIT), running(pids)


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """One cluster takes all the blows, so that damage would add up."""
    with (
        nothing_left(tmp_path_factory.mktemp("scratch")) as pids,
        Cluster(SIZE, device="cpu", quiet=True, preload=["workloads", "numba"]) as cluster,
    ):
        pids.add((keeper := psutil.Process(cluster.pids[0]).parent()).pid)
        yield cluster, keeper, pids


@pytest.fixture
def cluster(campaign):
    cluster, keeper, pids = campaign
    yield cluster
    pids.update(cluster.pids)
    assert healthy(cluster) and sorted(child.pid for child in keeper.children()) == sorted(cluster.pids)
    assert len(os.listdir(cluster._crew._folder)) == 1


def started(folder):
    return len(list(folder.glob("started-*"))) == SIZE


@contextmanager
def struck(ready, delay, blow, record, limit=LIMIT):
    """Deal `blow` from another thread, `delay` after `ready()`. The block must end within `limit` of it."""
    times, over = [], threading.Event()

    def strike():
        while not ready() and not over.wait(0.002):
            pass
        if not over.wait(delay):
            times.append(time.monotonic())
            blow()

    (thread := threading.Thread(target=strike)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    record("seconds", taken := time.monotonic() - times[0])
    assert taken < limit


def interrupt_us():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def check_no_harm(folder, work):
    """No answer was wrong, and the checkpoint is whole and no older than the last save that returned."""
    assert not (folder / "wrong").exists()
    if work == "save" and (saved := [int(path.name[6:]) for path in folder.glob("saved-*")]):
        step = load_checkpoint(folder / "checkpoint", layer := torch.nn.Linear(64, 64, bias=False))
        assert step >= max(saved) and (layer.weight == step).all()


def carries_on(cluster, folder, work):
    check_no_harm(folder, work)
    for path in folder.glob("saved-*"):
        path.unlink()
    (folder / "enough").touch()
    assert cluster.run(rounds, work, folder) == ["finished"] * SIZE
    check_no_harm(folder, work)
    assert work != "save" or len(os.listdir(folder / "checkpoint")) == 2  # nothing of a broken save remains


RANK_FAULTS = [(how, work) for how in SIGNALS for work in WORK]


@pytest.mark.parametrize(("how", "work", "seed"), cases(RANK_FAULTS, 9, quick=RANK_FAULTS))
def test_a_rank_is_struck(cluster, folder, dice, monkeypatch, record_property, how, work, seed):
    victim, pids = dice.randrange(SIZE), cluster.pids

    def blow():
        os.kill(pids[victim], SIGNALS[how])
        if how == "stop":
            time.sleep(0.5)  # or a wait from before the stop could be what outlasts the short timeout
            monkeypatch.setattr(cluster._crew, "_timeout", 0.5)
        elif how == "pause":
            time.sleep(dice.uniform(0.1, 1))
            os.kill(pids[victim], signal.SIGCONT)
            (folder / "enough").touch()

    words = {"kill": "killed by SIGKILL", "stop": "stopped by a signal", "interrupt": "KeyboardInterrupt"}
    with struck(lambda: started(folder), dice.uniform(0, 0.1), blow, record_property):
        if how == "pause":
            assert cluster.run(rounds, work, folder) == ["finished"] * SIZE
        else:
            with pytest.raises(RankError, match=words[how]) as caught:
                cluster.run(rounds, work, folder)
            assert caught.value.rank == victim
    monkeypatch.undo()
    assert [r for r in range(SIZE) if cluster.pids[r] != pids[r]] == [victim] * (how == "kill")
    carries_on(cluster, folder, work)


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("work", WORK)
def test_the_kernel_is_interrupted(cluster, folder, dice, record_property, work, seed):
    pids = cluster.pids
    with struck(lambda: started(folder), dice.uniform(0, 0.1), interrupt_us, record_property):
        pytest.raises(KeyboardInterrupt, cluster.run, rounds, work, folder)
    assert cluster.pids == pids
    carries_on(cluster, folder, work)


KERNEL_FAULTS = [(how, work) for how in ("kill", "pause") for work in ["start-up", *WORK]]


@pytest.mark.parametrize(("how", "work", "seed"), cases(KERNEL_FAULTS, 1, quick=[("kill", "start-up")]))
def test_the_kernel_is_killed_or_paused(folder, dice, record_property, how, work, seed):
    code = f"import sys; sys.path[:] = {sys.path}; import workloads; workloads.kernel()"
    command = [sys.executable, "-c", code, work.replace("start-up", "collective"), folder]
    with nothing_left(folder / "scratch") as pids, psutil.Popen(command, stdout=subprocess.PIPE) as kernel:
        try:
            assert kernel.stdout.readline()
            assert work == "start-up" or eventually(lambda: started(folder), 120)
            time.sleep(dice.uniform(0, 2 if work == "start-up" else 0.1))
            kernel.suspend()
            pids.update(child.pid for child in kernel.children(recursive=True))
            if how == "pause":
                time.sleep(1)
                (folder / "enough").touch()
                kernel.resume()
                assert kernel.wait(120) == 0
        finally:
            with suppress(psutil.NoSuchProcess):
                kernel.kill()
        ended = time.monotonic()
    record_property("seconds", time.monotonic() - ended)
    check_no_harm(folder, work)


START_UP_FAULTS = [("rank", "kill"), ("rank", "stop"), ("rank", "interrupt")]
START_UP_FAULTS += [("keeper", "kill"), ("kernel", "interrupt")]


@pytest.mark.parametrize(("who", "how", "seed"), cases(START_UP_FAULTS, 2, quick=[("rank", "kill")]))
def test_a_start_is_struck(tmp_path, dice, record_property, who, how, seed):
    others = set(psutil.Process().children())

    def family():
        """The keeper, then its ranks."""
        with suppress(psutil.NoSuchProcess):
            for keeper in set(psutil.Process().children()) - others:
                return [keeper, *keeper.children()]
        return []

    def blow():
        pids.update(process.pid for process in family())
        if who == "kernel":
            interrupt_us()
        else:
            (dice.choice(family()[1:]) if who == "rank" else family()[0]).send_signal(SIGNALS[how])

    def start_and_work():
        with Cluster(2, device="cpu", timeout=2, quiet=True) as cluster:
            pids.update(cluster.pids)
            assert cluster.run(time.sleep, 3) and healthy(cluster)

    early = who != "rank" and seed % 2  # while the keeper still imports torch
    with (
        nothing_left(tmp_path) as pids,
        struck(lambda: len(family()) > (not early), dice.uniform(0, 0.05), blow, record_property, 2 + LIMIT),
    ):
        try:
            start_and_work()
            assert (who, how) in [
                ("rank", "interrupt"),
                ("keeper", "kill"),
            ]  # which an idle rank survives
        except KeyboardInterrupt:
            assert who == "kernel"
        except RuntimeError as error:
            assert who != "kernel" and any(w in str(error) for w in ("could not start", "is gone", "rank "))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def with_fault(victim, owner, name, spared, work, *args):
    """On the victim, all but the first `spared` calls of `owner.name` find the device full."""
    real, calls = getattr(owner, name), iter(range(spared))
    with pytest.MonkeyPatch.context() as patch:
        if rank() == victim:
            patch.setattr(owner, name, lambda *a: no_space() if next(calls, None) is None else real(*a))
        return work(*args)


@pytest.mark.parametrize("seed", seeds(6))
def test_shared_memory_is_full(cluster, folder, dice, seed):
    victim, work = dice.randrange(SIZE), dice.choice(["shared_memory", "decode"])
    cluster.run(
        dist.destroy_process_group
    )  # the cluster connects afresh, and each group must ask for memory again
    (folder / "enough").touch()
    results = cluster.run(with_fault, victim, os, "posix_fallocate", dice.randrange(2), rounds, work, folder)
    assert results == ["finished"] * SIZE
    cluster.run(dist.destroy_process_group)
    carries_on(cluster, folder, work)


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize(("owner", "name"), [(archive, "save_file"), (os, "fsync"), (os, "pwrite")])
def test_the_disk_is_full(cluster, folder, dice, owner, name, seed):
    work = "collective" if name == "pwrite" else "save"  # the cluster's own board is a file too
    before = time.monotonic()
    with pytest.raises(RankError, match="No space left on device"):
        cluster.run(with_fault, dice.randrange(SIZE), owner, name, dice.randrange(12), rounds, work, folder)
    assert time.monotonic() - before < LIMIT
    carries_on(cluster, folder, work)


class Unwelcome:
    def __reduce__(self):
        return int, ("a value that pickles, and then cannot be unpickled",)


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize(
    ("make", "error", "words"),
    [(threading.Lock, RankError, "cannot leave the rank"), (Unwelcome, TypeError, "cannot be rebuilt here")],
)
def test_a_result_cannot_travel(cluster, dice, make, error, words, seed):
    victim, pids = dice.randrange(SIZE), cluster.pids
    with pytest.raises(error, match=words):
        cluster.run(lambda: make() if rank() == victim else 1)
    assert cluster.pids == pids


@pytest.mark.full
def test_a_result_is_a_gigabyte(cluster, dice, record_property):
    victim, count, before = dice.randrange(SIZE), 1 << 27, time.monotonic()
    result = cluster.run(lambda: torch.arange(count if rank() == victim else 0))[victim]
    record_property("seconds", taken := time.monotonic() - before)
    assert taken < 60 and result.nbytes == 1 << 30 and torch.equal(result, torch.arange(count))
    assert eventually(lambda: psutil.Process(cluster.pids[victim]).memory_info().rss < 1 << 30)


@pytest.mark.parametrize("how", ["hangs up", pytest.param("falls silent", marks=pytest.mark.full)])
def test_a_download_breaks_off(model, tmp_path, dice, record_property, how):
    code = f"""
import json, sys, time, lablib
started = time.monotonic()
try:
    lablib.Decoder.from_pretrained("mock/tiny", kernels="torch")
except ValueError as error:
    print(json.dumps([time.monotonic() - started, str(error)]), flush=True)
input()
decoder = lablib.Decoder.from_pretrained("mock/tiny", kernels="torch")
print(decoder.generate({workloads.PROMPTS}, {workloads.NEW_TOKENS}).tokens, end="")"""
    with mock_hub(model) as hub:
        hub.breaks_at, hub.stalls = dice.random(), how == "falls silent"
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as user:
            taken, message = json.loads(user.stdout.readline())
            hub.breaks_at = None
            answer = user.communicate("\n", 120)[0]
    record_property("seconds", taken)
    assert taken < 6 + LIMIT and "could not be downloaded" in message and "try again" in message
    assert answer == (model / "answer").read_text() and not list(tmp_path.rglob("*.incomplete"))
