"""The GPU tests, on a machine without one."""

import os
import subprocess
import sys

import pytest
import stand_in
from notebooks import ROOT
from test_examples import torchrun

SHARING = "four-ranks-share-a-gpu"
# On ranks that share a GPU, the checks of what takes another route there.
QUICK = f"not nccl-one and not nccl-four and (not {SHARING} or collectives or torch_wrappers or index_out_of)"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "chosen",
    [pytest.param(QUICK, id="quick"), pytest.param(f"not ({QUICK})", id="rest", marks=pytest.mark.full)],
)
def test_the_gpu_tests_pass_on_the_stand_in(chosen):
    files = "tests/gpu/test_gpu.py", "tests/gpu/test_stand_in_faults.py"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", chosen, *files]
    environment = os.environ | stand_in.environment(4)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "and this machine has" not in done.stdout and "needs the stand-in" not in done.stdout


@pytest.mark.full
def test_under_torchrun_send_recv_meets_a_send_and_a_recv(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import torch
from lablib import Mesh, comm, device, rank

axis = Mesh(2)[0]
x = torch.full([3], rank(), device=device())
if rank() == 0:
    got = comm.send_recv(x, axis, dst=1, src=1)
else:
    comm.send(x, axis, 0)
    got = comm.recv(x, axis, 0)
assert got.is_cuda and got.tolist() == [1 - rank()] * 3
"""
    )
    variables = stand_in.environment(2, LABLIB_DEVICE="cuda")
    variables["PYTHONPATH"] += os.pathsep + str(ROOT)
    with torchrun("--no-python", "env", *map("=".join, variables.items()), sys.executable, script) as process:
        assert process.wait(120) == 0


def test_without_a_compiler_it_skips_and_says_why(monkeypatch, tmp_path):
    stand_in.environment(1)  # skips if there is another obstacle
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(pytest.skip.Exception, match="needs a C.. compiler"):
        stand_in.environment(1)
