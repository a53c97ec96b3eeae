"""Learners hold copies of the released course. Those must run on today's library."""

import subprocess
import sys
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
"""


def test_every_import_of_the_released_notebooks_works():
    subprocess.run([sys.executable, "-c", USED], check=True, cwd=ROOT)


def test_a_name_that_never_existed_is_still_an_import_error():
    with pytest.raises(ImportError):
        from lablib.policies.engine import never_there  # noqa: F401
    with pytest.raises(ImportError):
        import lablib.sharding.auto.never_there  # noqa: F401
