"""Each stage can freeze or replace only its own copy of a tied weight. Check that the copies still act as one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ... import comm
from ...comm import Axis
from ...sharding.agreement import differing
from ...sharding.placement import Placement
from ...transport import world


def tied_weights(placements: Mapping[Tensor, Placement]) -> dict[Tensor, Axis]:
    """Each with its holders, in an order that all stages share."""
    tied = {weight: placement for weight, placement in placements.items() if placement.holders}
    if len({placement.tie for placement in tied.values()}) < len(tied):
        raise ValueError(
            "weights that were tied have come apart, as after to_empty: tie them again on each stage"
        )
    in_order = sorted(tied.items(), key=lambda pair: pair[1].tie)
    return {weight: _check_tie(weight, placement) for weight, placement in in_order}


def _check_tie(weight: Tensor, placement: Placement) -> Axis:
    holders = placement.holders
    assert holders is not None
    flags = torch.tensor([weight.requires_grad, not placement.tie_agreed], device=world.nearest_device())
    trained, replaced = comm.all_reduce(flags.long(), holders).tolist()
    if 0 < trained < holders.size:
        raise ValueError(
            f"{placement.tie} is tied across stages, and is frozen on only some of them. Freeze it before "
            "split_stages, or on every stage that holds it."
        )
    if replaced and differing({placement.tie: weight}, holders):
        raise ValueError(
            f"{placement.tie} is tied across stages, and has been replaced by different values on them. "
            "Initialise it before split_stages, or load a checkpoint."
        )
    placement.tie_agreed = True
    return holders
