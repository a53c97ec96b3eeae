"""Every notebook runs to its end, its assertions included, on stand-in GPUs."""

import pytest
import stand_in
from notebooks import NOTEBOOKS, code_cells, learner_at, number

# How many GPUs, and LABLIB_DEVICE. With "auto", two GPUs would leave most lessons on the CPU.
MACHINES = {"four": (4, "auto"), "two": (2, "cuda"), "one": (1, "cuda")}
QUICK = {("1.1", "four"), ("2.1", "one")}
CASES = [
    pytest.param(
        path,
        machine,
        id=f"{number(path)}-{machine}",
        marks=[] if (number(path), machine) in QUICK else [pytest.mark.full, pytest.mark.timeout(1800)],
    )
    for path in NOTEBOOKS
    for machine in MACHINES
]


@pytest.mark.parametrize(("path", "machine"), CASES)
def test_a_notebook_runs_on_stand_in_gpus(path, machine):
    gpus, setting = MACHINES[machine]
    with learner_at(path, **stand_in.environment(gpus, LABLIB_DEVICE=setting)) as learner:
        learner.run("assert 'stand-in' in __import__('torch').cuda.get_device_name()")
        learner.run_all(code_cells(path))
    assert (
        "ready on the CPU" not in learner.seen or machine == "four"
    )  # a few lessons need more than four ranks
    assert "A new process has replaced it" not in learner.seen or "has replaced it" in path.read_text()
