"""Python runs this at start-up, from PYTHONPATH. It puts the stand-in into torch, once that is imported."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


class TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        stand_in.native()  # before torch first asks for its CUDA hooks, since it asks only once
        super().exec_module(module)
        stand_in.native().stand_in_install_kernels()
        importlib.import_module("stand_in.cuda").install()
        importlib.import_module("stand_in.collectives").install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


def import_stand_in():
    """By its path: with all of tests/ on sys.path, the tests' modules could hide the user's."""
    spec = importlib.util.spec_from_file_location("stand_in", Path(__file__).parents[1] / "__init__.py")
    sys.modules["stand_in"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["stand_in"])
    return sys.modules["stand_in"]


if os.environ.get("STAND_IN_GPUS"):
    stand_in = import_stand_in()
    sys.meta_path.insert(0, TorchFinder)
