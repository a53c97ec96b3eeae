"""Figures recorded from other projects. The README beside each set says where it comes from."""

import json
from pathlib import Path

from lablib import Layout, Mesh

DATA = Path(__file__).parent / "data"


def colossalai_step_costs():
    return json.loads((DATA / "colossalai/step_costs.json").read_text())


def colossalai_conversions():
    """Each case, after the layout that it starts from."""
    mesh = Mesh((2, 2), alpha=1, beta=1)
    cases = json.loads((DATA / "colossalai/conversions.json").read_text())
    return [(Layout(mesh, case["source"], (64, 32)), case) for case in cases]
