"""The planner against other people's runs on real GPUs."""

import importlib.util
from pathlib import Path

import pytest

from lablib import HARDWARE


@pytest.fixture(scope="module")
def fitting():
    spec = importlib.util.spec_from_file_location(
        "fit", Path(__file__).parents[1] / "tools" / "fit_hardware.py"
    )
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")  # so that what the script adds is undone
        spec.loader.exec_module(module)
    return module


def test_the_presets_model_decoding_and_the_small_model_on_one_server(fitting):
    """The capstone has all the runs."""
    runs = fitting.published_runs()
    chosen = [
        run for run in runs if run.task == "decoding" or "dp=8, pp=1, tp=1), microbatch 1" in run.setting
    ]
    assert len(chosen) == 18
    for run in chosen:
        ours = run.model(run.hardware)
        assert ours.fits == run.published.fits, run
        if run.published.fits:
            assert ours.seconds == pytest.approx(run.published.seconds, rel=0.1), run


@pytest.mark.full
def test_the_presets_are_what_the_script_fits(fitting):
    for name, fitted in fitting.fit_both(fitting.published_runs()).items():
        for constant in fitting.CONSTANTS:
            assert getattr(HARDWARE[name], constant) == pytest.approx(getattr(fitted, constant), rel=0.03), (
                constant
            )


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_models_that_are_left_out_of_the_fit_are_predicted(fitting):
    found = fitting.figures(fitting.left_out(fitting.published_runs()))
    assert found["H100 training, median error"] <= 0.1
    assert found["H100 training at width 2048, rank correlation"] >= 0.85
    # With that run, the larger model's is 0.48: docs/planner.md says so.
    assert found["  without the 1 that took over twice as long as modelled"] >= 0.85
    assert found["H100 training, share of fits right"] >= 0.85
    assert found["A100 training, largest error"] <= 0.2
    assert found["decoding, median error"] <= 0.1
