"""Learners hold copies of the released course. Those must run on today's library."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASE = "c56c3ac"
# Every private name that its notebooks and their modules import, or reach from an import.
USED = """
from lablib import RandomStream, patterns
from lablib.decoder import kernels, loop, roofline, sampling
from lablib.decoder.cache import Cache, Need
from lablib.decoder.kernels import twins
from lablib.decoder.kernels.twins import Kernels
from lablib.decoder.model import Step
from lablib.decoder.options import Options
from lablib.layers.gradients import reduce_gradients
from lablib.planner.deployment import price_training
from lablib.policies import archive, engine
from lablib.policies.families import GPT2
from lablib.runtime.cluster import cluster_of
from lablib.sharding.auto import rules, strategies
from lablib.sharding.cost import ring
from lablib.sharding.reshard import shortest_routes
from lablib.widgets import show_source
from lablib.widgets.style import INK, LINE, MUTED, WIDTH, Picture

show_source(patterns._Pair, RandomStream._this_use, engine._apply_policy, archive.commit, ring)
show_source(rules.linear, rules.softmax, strategies.strategy_for, twins.attention, twins.linear)
show_source(Step._layer, Cache.inherit, sampling.draw, loop.through_the_stages, kernels.choose_kernels)
assert kernels.__file__.endswith("lablib/kernels/__init__.py")
"""
# The planner used to send all of an all-reduce's bytes between servers, and not an eighth of them.
CORRECTED = "assert plans[1, 1, 16].latency > 3 * plans[1, 2, 8].latency"
NOTEBOOKS = [
    "00_start_here",
    "01_sharding_specs/01_ranks_and_collectives",
    "01_sharding_specs/02_meshes_and_specs",
    "01_sharding_specs/03_what_a_message_costs",
    "01_sharding_specs/04_resharding",
    "01_sharding_specs/05_strategies_and_the_solver",
    "02_parallel_layers/01_column_and_row_layers",
    "02_parallel_layers/02_attention_and_the_vocabulary",
    "02_parallel_layers/03_dropout_and_sequence_parallelism",
    "02_parallel_layers/04_data_parallelism_and_zero",
    "02_parallel_layers/05_pipeline_schedules",
    "02_parallel_layers/06_ring_attention",
    "02_parallel_layers/07_mixture_of_experts",
    "03_t5_policy/01_from_anatomy_to_a_policy",
    "03_t5_policy/02_fine_tune_save_and_resume",
    "03_t5_policy/03_the_encoder_decoder_pipeline",
    "03_t5_policy/04_a_policy_of_your_own",
    "04_gptneox_inference/01_the_decode_loop",
    "04_gptneox_inference/02_fused_kernels",
    "04_gptneox_inference/03_sampling_and_beam_search",
    "04_gptneox_inference/04_parallel_decoding",
    "04_gptneox_inference/05_capstone",
]


def test_every_import_of_the_released_notebooks_works():
    subprocess.run([sys.executable, "-c", USED], check=True, cwd=ROOT)


def test_a_name_that_never_existed_is_still_an_import_error():
    with pytest.raises(ImportError):
        from lablib.policies.engine import never_there  # noqa: F401
    with pytest.raises(ImportError):
        import lablib.sharding.auto.never_there  # noqa: F401


@pytest.fixture(scope="module")
def released_labs(tmp_path_factory):
    """The folder labs/ as it was released, with its own exercises and helper modules."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "labs"], cwd=ROOT, capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has the released commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder / "labs"


@pytest.mark.full
def test_no_released_notebook_is_left_out(released_labs):
    assert sorted(released_labs.rglob("*.ipynb")) == [released_labs / f"{name}.ipynb" for name in NOTEBOOKS]


@pytest.mark.full
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_released_notebook_runs_to_its_end(released_labs, name, monkeypatch):
    """Outputs are not compared. Only a cell that is tagged raises-exception may raise.

    Cells that only say how to get the new notebook: there are none. Those of lab 04 that build a `Cache` and a
    `Step` by hand run on today's classes.
    """
    nbformat = pytest.importorskip("nbformat")
    nbclient = pytest.importorskip("nbclient")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    path = released_labs / f"{name}.ipynb"
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:  # the one claim that rested on a wrong result: see docs/install.md
        cell.source = cell.source.replace(CORRECTED, CORRECTED.replace("> 3 *", "> 1.5 *"))
    where = {"metadata": {"path": str(path.parent)}}
    nbclient.NotebookClient(notebook, store_widget_state=False, resources=where).execute()
