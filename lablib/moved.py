"""Names that released notebooks import from where they used to be. Learners' copies of those must still run."""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# The old name: today's name.
MOVED = {
    "lablib.decoder.cache.Cache": "lablib.decoder.machinery.fixed_cache.FixedCache",
    "lablib.decoder.kernels.__file__": "lablib.kernels.__file__",  # lab 04 shows the source that lies beside it
    "lablib.decoder.kernels.choose_kernels": "lablib.kernels.choose_kernels",
    "lablib.decoder.kernels.twins.Kernels": "lablib.kernels.reference.Kernels",
    "lablib.decoder.kernels.twins.attention": "lablib.kernels.reference.attention",
    "lablib.decoder.kernels.twins.linear": "lablib.kernels.reference.linear",
    "lablib.decoder.model.Step": "lablib.decoder.step.Step",
    "lablib.decoder.options.Options": "lablib.decoder.request.Options",
    "lablib.decoder.roofline": "lablib.kernels.roofline",
    "lablib.planner.deployment.price_training": "lablib.planner.training.price_training",
    "lablib.policies.archive": "lablib.checkpoints.archive",
    "lablib.policies.engine._apply_policy": "lablib.policies.parallelize._apply_policy",
    "lablib.policies.families.GPT2": "lablib.models.gpt2.GPT2",
    "lablib.sharding.auto.rules": "lablib.solver.rules",
    "lablib.sharding.auto.strategies": "lablib.solver.strategies",
    "lablib.sharding.cost.ring": "lablib.sharding.cost.ring_cost",
}


def restore_old_names() -> None:
    sys.meta_path.append(_GoneModules())
    for name in {old.rpartition(".")[0] for old in MOVED} & sys.modules.keys():
        _add_old_names(sys.modules[name])


def _add_old_names(module: ModuleType) -> None:
    for old, new in MOVED.items():
        home, _, attribute = old.rpartition(".")
        if home == module.__name__ and not _is_a_module(new):
            setattr(module, attribute, pkgutil.resolve_name(new))


def _is_a_module(name: str) -> bool:
    """Told from the files, so that nothing is imported before a notebook asks for it."""
    return Path(__file__).parents[1].joinpath(*name.split(".")).with_suffix(".py").exists()


class _GoneModules:
    """Python asks this last, so only for a module that no longer exists. It makes one from the table."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        was_ours = name.startswith("lablib.") and any(f"{old}.".startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=True) if was_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
        else:
            _add_old_names(module)
