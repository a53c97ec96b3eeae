"""How well calibration predicts, and how long planning and solving take."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import heading, report, seconds

from lablib import Cluster, Layout, Mesh, calibrate, collective_time, plan_reshard
from lablib.sharding.calibration import measure
from lablib.sharding.spec import all_specs
from lablib.sharding.steps import COLLECTIVES
from lablib.transport.shared import LIMIT


def calibration() -> None:
    fitted, unseen = [3 << k for k in range(14, 26, 2)], [1 << k for k in range(16, 27)]  # 64 KiB to 64 MiB
    with Cluster(2, device="cpu", quiet=True) as cluster:
        mesh = calibrate(Mesh(2), sizes=fitted, repeats=15)
        samples = cluster.run(measure, Mesh(2), unseen, 15)[0]
    # Keep the path that a call would take.
    samples = [s for s in samples if s.shared_memory == (s.nbytes <= LIMIT and bool(mesh.shared_fits))]
    for op in COLLECTIVES:
        errors = [
            abs(collective_time(op, s.nbytes, mesh[0]) / s.seconds - 1) * 100 for s in samples if s.op == op
        ]
        report(f"{op} on 2 ranks: error at sizes not in the fit", errors, "%", at_most=25)


def planning() -> None:
    specs, random = all_specs(4, 3), np.random.default_rng(0)
    for shape in (2, 2, 2), (16, 16, 16), (1024, 1024, 1024):
        pairs = [(Layout(Mesh(shape), a, (4096,) * 4), b) for a, b in random.choice(specs, (100, 2)).tolist()]
        gc.collect()  # or one plan would pay for a pass over all that calibration has imported and left
        times = [seconds(lambda pair=pair: plan_reshard(*pair)) * 1e3 for pair in pairs]
        report(f"plan a 4-D tensor on {shape}: slowest of 100", [max(times)], "ms", at_most=100)


SOLVE = """
import sys, time, torch, lablib, models
with torch.device("meta"):
    model, x = torch.nn.Sequential(*(models.Block(1024, 16) for _ in range(12))), torch.empty(8, 256, 1024)
mesh, started = lablib.Mesh((2, 4), links=("infiniband", "nvlink")), time.perf_counter()
solution = lablib.solve(model, (x,), mesh, memory_budget=float(sys.argv[1]), flops=1e14)
print(time.perf_counter() - started, solution.gap)
"""


def solving() -> None:
    for budget in "inf", "1.2e9", "1e9", "0.8e9":
        output = subprocess.check_output(
            [sys.executable, "-c", SOLVE, budget], cwd=Path(__file__).parents[1] / "tests"
        )
        taken, gap = map(float, output.split())
        report(f"solve 12 blocks on 2x4, cold, budget {budget}; gap {gap:.1%}", [taken], "s", at_most=10)


if __name__ == "__main__":
    heading("Sharding")
    calibration()
    planning()
    solving()
