"""The library under the real torchrun, on one host and on two."""

import json
import os
import runpy
import time
from datetime import timedelta

import jobs
import pytest
import torch
import torch.distributed as dist
from helpers import eventually, saved_neox
from hosts import TESTS, two_hosts
from safetensors.torch import load_file
from test_examples import FINE_TUNE, torchrun
from torch import nn
from torch.testing import assert_close

from lablib import Decoder, Mesh, comm, solve, widgets
from lablib.sharding.calibration import CalibratedMesh
from lablib.transport import launcher

JOBS = TESTS / "jobs.py"


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def printed(logs):
    return (logs / "0").read_text() + (logs / "1").read_text()


def succeed(launchers, logs):
    assert [process.wait(400) for process in launchers] == [0, 0], printed(logs)


@pytest.mark.parametrize("job", ["die_once", "own_group"])
@pytest.mark.full
def test_ranks_join_again_after_a_restart_or_use_the_group_that_they_find(tmp_path, job):
    with torchrun("--max-restarts=1", JOBS, job, tmp_path) as process:
        assert process.wait(300) == 0
    assert sorted(os.listdir(tmp_path)) == ["done-0", "done-1"]


@pytest.mark.parametrize(
    ("rank", "words"), [(0, "only 1 of 2 ranks have joined"), (1, "rank 0 has not joined")]
)
def test_a_rank_that_never_joins_is_an_error(monkeypatch, rank, words):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", launcher.loopback())
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), rank, 2)]))
    with pytest.raises(TimeoutError, match=words):
        launcher.meet(True, timedelta(seconds=0.1))


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("LABLIB_TIMEOUT", text)
    with pytest.raises(ValueError, match="positive number of seconds"):
        launcher.timeout()


def axes_that_split_weights(mesh):
    """The budget holds half of the weights but not all, so one axis must carry the traffic."""
    with torch.device("meta"):
        model, x = (
            nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)),
            torch.empty(128, 1024),
        )
    solution = solve(model, (x,), mesh, memory_budget=24e6, flops=1e15)
    specs = [strategy.output_sharding_spec for strategy in solution.strategies.values()]
    return {axis for axis in (0, 1) if any(str(axis) in str(spec) for spec in specs)}


@pytest.mark.full
def test_two_hosts_decode_trace_and_calibrate(hosts, four, tmp_path):
    saved_neox(tmp_path / "model")
    tokens, logits = four.run(jobs.decode, tmp_path / "model")[0]
    assert tokens[0] == Decoder.from_pretrained(tmp_path / "model").generate(jobs.PROMPTS, 12).tokens
    for host in 0, 1:
        try:
            hosts.run(host, "tc qdisc add dev cable root tbf rate 40mbit burst 64k latency 1s")
        except OSError as error:
            pytest.skip(f"the link cannot be slowed: {error}")
    with hosts.torchrun(tmp_path, JOBS, "everything", tmp_path) as launchers:
        succeed(launchers, tmp_path)

    decoded, meshes = zip(*(torch.load(tmp_path / f"rank-{r}.pt", weights_only=False) for r in range(4)))
    assert all(theirs[0] == tokens and torch.equal(theirs[1], logits) for theirs in decoded)

    traces = comm.load_trace(tmp_path / "trace.json")
    paths = {(e.group, e.shared_memory) for t in traces for e in t.events}
    assert paths == {((0, 1), True), ((2, 3), True), ((0, 2), False), ((1, 3), False), ((0, 1, 2, 3), False)}
    assert "timeline of ranks 0-3" in repr(widgets.draw(traces))

    (mesh,) = set(meshes)
    assert {axis for _, axis, _, _ in mesh.shared_fits} == {1}  # so small messages have another alpha there
    assert mesh.beta[0] > 0.5 * 8 / 40e6 and mesh.beta[0] > mesh.beta[1]
    turned = CalibratedMesh(Mesh((2, 2)), [sample._replace(axis=1 - sample.axis) for sample in mesh.samples])
    assert (axes_that_split_weights(mesh), axes_that_split_weights(turned)) == ({1}, {0})


@pytest.mark.full
def test_two_hosts_run_the_generate_command(hosts, tmp_path):
    saved_neox(tmp_path / "model")
    flags = ["--ckpt_path", tmp_path / "model", "--tensor_para_size=2", "--pipeline_para_size=2", "--json"]
    with hosts.torchrun(tmp_path, "-m", "lablib", "generate", *flags, "--ids", "7 3") as launchers:
        succeed(launchers, tmp_path)
    (report,) = [json.loads(line) for line in printed(tmp_path).splitlines() if line.startswith("{")]
    alone = Decoder.from_pretrained(tmp_path / "model").generate([[7, 3]])
    assert report["results"][0]["continuations"][0]["tokens"] == alone.tokens[0][0]


@pytest.mark.full
def test_two_hosts_fine_tune_t5_and_resume_after_a_rank_is_killed(hosts, four, tmp_path):
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=8, d_kv=4, num_heads=2, d_ff=8, num_layers=1, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(tmp_path / "start")
    options = ["--model", str(tmp_path / "start"), "--steps=16", "--save-every=2", "--dp=2"]

    script = ["--max-restarts=2", FINE_TUNE, tmp_path / "killed", *options]
    with hosts.torchrun(tmp_path, *script, elastic=True, GLOO_SOCKET_IFNAME="cable") as launchers:
        eventually(lambda: "step 3:" in printed(tmp_path) or launchers[0].poll() is not None, 300)
        assert "step 3:" in printed(tmp_path), printed(tmp_path)
        launchers[1].children()[0].kill()
        succeed(launchers, tmp_path)
    assert "resumed after step" in printed(tmp_path)

    four.run(lambda: runpy.run_path(FINE_TUNE)["main"]([str(tmp_path / "calm"), *options]))
    killed, calm, start = (
        load_file(tmp_path / name / "model.safetensors") for name in ("killed/export", "calm/export", "start")
    )
    assert_close(killed, calm, rtol=0, atol=0)
    assert not torch.equal(calm["shared.weight"], start["shared.weight"])


@pytest.mark.full
def test_a_link_that_comes_back_does_no_harm_and_one_that_stays_cut_is_an_error(hosts, tmp_path):
    def talking():
        (tmp_path / "talking-0").unlink(missing_ok=True)
        return eventually((tmp_path / "talking-0").exists, 120)

    with hosts.torchrun(tmp_path, JOBS, "talk_for_ever", tmp_path, ranks=1, LABLIB_TIMEOUT="8") as launchers:
        assert talking(), printed(tmp_path)
        hosts.run(1, "ip link set cable down && sleep 1 && ip link set cable up")
        assert talking() and talking(), printed(tmp_path)
        hosts.run(1, "ip link set cable down")
        cut = time.monotonic()
        assert all(process.wait(cut + 8 + 15 - time.monotonic()) for process in launchers)
    for rank in 0, 1:
        words = f"rank {rank} waited in all_reduce(int64[]) over ranks 0-1, but a peer has ended, is stuck or cannot"
        assert words in printed(tmp_path)
