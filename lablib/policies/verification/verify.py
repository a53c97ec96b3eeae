"""Check four things in turn, since each relies on those before: inputs, weights, outputs and gradients."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Mesh
from ...comm.machinery.gathers import all_gather_json
from ...comm.mesh import all_ranks
from ...layers.base import peers
from ...layers.machinery.copies import by_holders
from ...layers.record import mesh_of
from ...pipeline.pipeline import Pipeline
from ...pipeline.stages import Stages
from ...sharding.agreement import checksum, differing
from ...sharding.placement import is_dtensor, is_split, placement_of
from ...transport import world
from ...transport.torch_internals import tree_map_only
from .comparing import TOLERANCES
from .pairing import pair_up
from .passes import Passes
from .watching import Key, in_float64, left_as_found, tensors_in, widened

_STEPS = "inputs", "weights", "outputs", "gradients"


@dataclass(frozen=True, repr=False)
class Findings:
    """What `verify` found. It is the same on every rank, and true if it passed."""

    first: str | None = (
        None  # the first module or weight that differs; or "(inputs)", or "(model)" for its own code
    )
    cause: str = ""
    _step: str | None = None  # the one that failed

    @property
    def passed(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        failed = _STEPS.index(self._step) if self._step else len(_STEPS)
        verdicts = ["✓ the same"] * failed + [f"✗ first differs at {self.first}"] + ["  not compared"] * 3
        rows = [f"{step:<10} {verdict}" for step, verdict in zip(_STEPS, verdicts)]
        return "\n".join(
            [*rows, *textwrap.wrap(self.cause, 100, break_long_words=False, break_on_hyphens=False)]
        )


def verify(split: nn.Module | Pipeline, whole: nn.Module, /, *args: Any, **kwargs: Any) -> Findings:
    """Run both models forward and backward, and find the first place at which they part. Every rank calls it.

    All pass the same unsharded `whole`, and the same whole inputs. Both models are left as they were found.
    """
    split = split.stages if isinstance(split, Pipeline) else split
    mesh = _check_models(split, whole)
    inputs = _compare_inputs(tensors_in([args, kwargs]), mesh)
    if not inputs:
        return inputs
    pairing = pair_up(split, whole, mesh["pp"])
    if pairing.unpaired:
        cause = f"Only one of the two models has a weight {pairing.unpaired[0]}. Give their weights the same names."
        return Findings(pairing.unpaired[0], cause, "weights")

    with left_as_found(split, whole):
        passes = Passes(split, whole, pairing, mesh, args, kwargs)
        found = _compare(passes)
        if found or passes.comparison.tolerance == TOLERANCES[torch.float64]:
            return found
        beyond_rounding = passes.comparison.beyond_rounding()
        del passes

    # Real models magnify rounding a thousandfold, and it can flip a ReLU. Only float64 tells that from a bug.
    try:
        with left_as_found(split, whole), in_float64(split, whole):
            wide_args, wide_kwargs = tree_map_only(Tensor, widened, (args, kwargs))
            exact = _compare(Passes(split, whole, pairing, mesh, wide_args, wide_kwargs))
    except RuntimeError:  # the model cannot run in it
        with left_as_found(split, whole):
            return _compare(Passes(split, whole, pairing, mesh, args, kwargs, slack=30))
    return found if exact and beyond_rounding else exact


def _compare(passes: Passes) -> Findings:
    found = _compare_weights(passes)
    if not found:
        return found
    passes.run()
    for compare in _compare_outputs, _compare_gradients, _compare_masks:
        found = compare(passes)
        if not found:
            return found
    return Findings()


def _check_models(split: nn.Module, whole: nn.Module) -> Mesh:
    if not (isinstance(split, nn.Module) and isinstance(whole, nn.Module)):
        raise TypeError("write verify(split_model, whole_model, *inputs), with two modules")
    if split is whole or isinstance(whole, Stages) or "_sharded" in vars(whole) or mesh_of(whole).size > 1:
        raise ValueError(
            "the second model must be unsharded. parallelize and split_stages work in place, so give them "
            "copy.deepcopy(whole)."
        )
    mesh = mesh_of(split)
    if mesh.size == 1 and not any(map(placement_of, split.parameters())):
        mesh = Mesh(world.world_size())  # made by hand, from plain parameters
    for name in differing(dict(whole.named_parameters()), all_ranks(mesh)):
        raise ValueError(
            f"the whole model's {name} has other values on other ranks, so it is no oracle. "
            "Call torch.manual_seed(0) on every rank before you make it."
        )
    return mesh


def _compare_inputs(inputs: list[Tensor], mesh: Mesh) -> Findings:
    """Replicas may have their own rows. Any other ranks work on one batch together."""
    together = mesh[tuple(dim for dim in range(mesh.ndim) if dim not in mesh["dp"].dims)]
    own = [[list(tensor.shape), checksum(tensor)] for tensor in inputs]
    others = [rank for rank, theirs in zip(together.ranks, all_gather_json(own, together)) if theirs != own]
    for rank, unlike in enumerate(all_gather_json(others, all_ranks(mesh))):
        if unlike:
            along = '"tp" and "pp"' if mesh["pp"].size > 1 else '"tp"'
            cause = (
                f"Ranks {rank} and {unlike[0]} were given different inputs. Ranks along {along} work on one batch "
                "together: draw it from a generator with one seed, or broadcast it."
            )
            return Findings("(inputs)", cause, "inputs")
    return Findings()


def _compare_weights(passes: Passes) -> Findings:
    drifted = _drifted(passes)
    for name, _ in *passes.whole.named_parameters(), *passes.whole.named_buffers():
        if not passes.comparison.right.get(Key("weight", name), True):
            found = _finding(passes, Key("weight", name), f"The weight {name}", "weights")
            if name in drifted and "drifted" not in found.cause:
                return _with_hint(
                    found, "Its copies differ from each other too: the replicas have drifted apart."
                )
            return found
        if name in drifted:
            cause = f"The copies of {name} differ in their last digits: the replicas have drifted apart."
            return Findings(name, cause, "weights")
    return Findings()


def _drifted(passes: Passes) -> set[str]:
    """Copies must be equal to the bit. A plain parameter is a copy if it has the whole one's shape."""
    copies = {}
    for name, weight in passes.pairing.weights.items():
        pair = passes.comparison.pairs.get(Key("weight", name))
        is_whole = pair and pair.layout and not pair.layout.spec.axes and weight.shape == pair.whole.shape
        if (is_split(weight) or is_whole) and not is_dtensor(weight):
            copies[weight] = name
    groups = by_holders(copies, peers(passes.mesh))
    own = [name for holders, named in groups.items() for name in differing(named, holders)]
    return {name for names in all_gather_json(own, all_ranks(passes.mesh)) for name in names}


def _compare_outputs(passes: Passes) -> Findings:
    right = passes.comparison.right
    if all(same for key, same in right.items() if key[:2] == ("output", "")):
        return Findings()
    outputs = [key for key in passes.theirs.seen if key.kind == "output"]
    key = _first_that_matters(outputs, right)
    found = _finding(passes, key, f"The output of {key.name or 'the model'}", "outputs")
    if right.get(key._replace(kind="input"), True):
        return found
    return _with_hint(found, "Its input is wrong already, so look at its parent's code, before the call.")


def _compare_gradients(passes: Passes) -> Findings:
    right = passes.comparison.right
    deciding = [key for key in right if key.kind == "gradient" or key[:2] == ("input gradient", "")]
    if all(right[key] for key in deciding):
        return Findings()
    gradients = [key for key in passes.theirs.seen if key.kind in ("gradient", "input gradient")]
    key = _first_that_matters(gradients, right)
    if key.kind == "gradient":
        module = key.name.rpartition(".")[0]
        found = _finding(passes, key, f"The gradient of {key.name}", "gradients")
    else:
        module = key.name
        found = _finding(passes, key, f"The gradient of the input of {module or 'the model'}", "gradients")

    weight = passes.pairing.weights.get(key.name)
    held_alone = weight is not None and not getattr(placement_of(weight), "tie", "")
    if sum(all_gather_json(held_alone, passes.mesh["pp"])) > 1:
        return _with_hint(found, "Several stages hold it, and their sum is still owed: name it in tied=.")
    if right.get(Key("output gradient", module, key.number), True):
        return found
    hint = (
        f"The gradient that reaches {module} is wrong already, so look at its parent's code, after the call."
    )
    return _with_hint(found, hint)


def _compare_masks(passes: Passes) -> Findings:
    """The passes ran without dropout. With it, there is no oracle, but copies must still be copies."""
    if not passes.is_random:
        return Findings()
    own = differing(passes.outputs_in_training(), passes.mesh["tp"])
    for names in filter(None, all_gather_json(own, all_ranks(passes.mesh))):
        cause = (
            f"The ranks' copies of the output of {names[0] or 'the model'} have drifted apart, as each "
            "draws its own random numbers. Use ParallelDropout, or draw inside a RandomStream."
        )
        return Findings(names[0] or "(model)", cause, "outputs")
    return Findings()


def _first_that_matters(in_order: Iterable[Key], right: Mapping[Key, bool]) -> Key:
    """A module may well hand on a sum still owed. That is no fault if a module around it then gets it right."""
    wrong = (key for key in in_order if not right.get(key, True))
    return next(key for key in wrong if not any(right.get(outer) for outer in _around(key)))


def _around(key: Key) -> list[Key]:
    if key.kind == "gradient":
        return []
    parts = key.name.split(".")
    return [key._replace(name=".".join(parts[:depth])) for depth in range(1, len(parts))]


def _finding(passes: Passes, key: Key, what: str, step: str) -> Findings:
    cause = passes.comparison.diagnose(key, what) or f"{what} is not the whole model's."
    return Findings(key.name or "(model)", cause, step)


def _with_hint(found: Findings, hint: str) -> Findings:
    return Findings(found.first, f"{found.cause} {hint}", found._step)
