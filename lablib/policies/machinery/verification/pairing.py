"""Can the two models be compared, and which part of the whole one is each part of the split one?"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ....comm import Axis, Mesh
from ....comm.machinery.gathers import all_gather_json
from ....comm.mesh import all_ranks
from ....layers.record import mesh_of
from ....pipeline.stages import Stages
from ....sharding.agreement import differing
from ....sharding.placement import placement_of
from ....transport import world
from ...stages import Elsewhere
from ..stand_ins import StandIn

Rename = Callable[[str], str]  # from a name in the split model to the one in the whole model


def check_models(split: nn.Module, whole: nn.Module) -> Mesh:
    """Refuse a whole model that cannot serve as the reference. Returns the split one's mesh."""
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
    unequal = differing(dict(whole.named_parameters()), all_ranks(mesh))
    if unequal:
        raise ValueError(
            f"the whole model's {unequal[0]} has other values on other ranks, so it is no oracle. "
            "Call torch.manual_seed(0) on every rank before you make it."
        )
    return mesh


class Pairing(NamedTuple):
    """The parts of the split model, all by their names in the whole model."""

    weights: dict[str, Tensor]  # this rank's
    buffers: dict[str, Tensor]
    modules: dict[str, nn.Module]
    trained: set[str]  # the weights that want a gradient, on any stage
    unpaired: list[str]  # the weights that only one of the models has


def pair_up(split: nn.Module, whole: nn.Module, stages: Axis) -> Pairing:
    """By name if the names agree, also without a wrapper's or a stage's prefix; otherwise by order."""
    model = split.model if isinstance(split, Stages) else split
    is_trained = _weights_of_all_stages(model, stages)
    ours = list(is_trained)
    made_by_hand = isinstance(split, Stages) and type(model) is nn.ModuleDict
    if made_by_hand:
        ours.sort(key=_stage_number)

    # A tied weight has several names, and goes by the first.
    first_names = {weight: name for name, weight in whole.named_parameters()}
    theirs = list(first_names.values())
    first_name_of = {
        name: first_names[weight] for name, weight in whole.named_parameters(remove_duplicate=False)
    }

    rename = _choose_renaming(ours, theirs, first_name_of)
    paired = {name: first_name_of[rename(name)] for name in ours if rename(name) in first_name_of}
    only_theirs = [name for name in theirs if name not in paired.values()]
    only_ours = [name for name in ours if name not in paired]
    return Pairing(
        weights={paired[name]: weight for name, weight in model.named_parameters() if name in paired},
        buffers=_pair_buffers(model, whole, rename),
        modules=_pair_modules(model, whole, rename),
        trained={paired[name] for name in paired if is_trained[name]},
        unpaired=only_theirs + only_ours,
    )


def _weights_of_all_stages(model: nn.Module, stages: Axis) -> dict[str, bool]:
    """Each weight's name, and whether it wants a gradient."""
    own = [[name, weight.requires_grad] for name, weight in model.named_parameters()]
    everyones: dict[str, bool] = {}
    for weights in all_gather_json(own, stages):
        everyones.update(weights)
    return everyones


def _stage_number(name: str) -> int:
    return int(name.partition(".")[0])


def _choose_renaming(ours: Sequence[str], theirs: Sequence[str], first_name_of: Mapping[str, str]) -> Rename:
    for rename in _unchanged, _without_prefix:
        if {first_name_of.get(rename(name)) for name in ours} == set(theirs):
            return rename
    if len(ours) == len(theirs):
        return _by_order(ours, theirs)
    return _unchanged


def _unchanged(name: str) -> str:
    return name


def _without_prefix(name: str) -> str:
    return name.partition(".")[2]


def _by_order(ours: Sequence[str], theirs: Sequence[str]) -> Rename:
    """The n-th weight goes with the n-th, and so do the modules that own them. Anything else gets the name ""."""
    weights = dict(zip(ours, theirs))
    modules = {our.rpartition(".")[0]: their.rpartition(".")[0] for our, their in weights.items()}
    return lambda name: weights.get(name) or modules.get(name, "")


def _pair_buffers(model: nn.Module, whole: nn.Module, rename: Rename) -> dict[str, Tensor]:
    saved = whole.state_dict().keys() & dict(whole.named_buffers()).keys()
    return {rename(name): buffer for name, buffer in model.named_buffers() if rename(name) in saved}


def _pair_modules(model: nn.Module, whole: nn.Module, rename: Rename) -> dict[str, nn.Module]:
    theirs = {name for name, _ in whole.named_modules() if name}
    paired = {}
    for name, module in model.named_modules():
        if name and rename(name) in theirs and not _is_cut(module):
            paired[rename(name)] = module
    return paired


def _is_cut(module: nn.Module) -> bool:
    """Then it does only a part of its counterpart's work."""
    return any(isinstance(part, Elsewhere | StandIn) for part in module.modules())
