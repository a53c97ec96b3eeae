"""This rank's stages of a pipeline, and the weights that it shares with other stages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import comm
from ..comm import Axis, Mesh
from ..comm.collectives import all_gather_json
from ..comm.mesh import Subset
from ..layers.gradients import reduce_gradients
from ..layers.record import Record, no_sync, records_in
from ..sharding.agreement import agree, differing
from ..sharding.placement import Placement
from ..transport import world


class Stages(nn.Module):
    """`Stages({1: module}, mesh)`: stages by number. Every rank of the mesh makes one; `split_stages` does it for you.

    A stage takes the tensors that the one before returned. `tied` names weights of which other ranks' stages
    hold copies under the same name: the copies start equal, and their gradients are summed.
    """

    def __init__(
        self, modules: Mapping[int, nn.Module], mesh: Mesh, *, tied: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.mesh, self.numbers = mesh, sorted(modules)
        self.model: Any = self._hold(modules)
        record = Record(self, mesh)
        record.settle()

        everyone = all_gather_json(sorted(tied or ()), mesh["pp"])
        for name, weight in sorted((tied or {}).items()):
            positions = tuple(i for i, names in enumerate(everyone) if name in names)
            holders = Subset(mesh, mesh["pp"].dims, positions)
            agree([(name, weight)], holders)
            placement = record.claim(weight)
            placement.holders = holders
            placement.tie = name

    def _hold(self, modules: Mapping[int, nn.Module]) -> nn.Module:
        return nn.ModuleDict({str(number): module for number, module in modules.items()})

    def forward(self, stage: int, *inputs: Any, **shared: Any) -> Any:
        return self.model[str(stage)](*inputs, **shared)

    @contextmanager
    def _one_step(self, training: bool) -> Iterator[None]:
        """Gradients build up in here, and cross between ranks once, at the end."""
        record: Record = vars(self)["_lablib_record"]
        with record.one_step() as parameters:
            if not training:
                yield
                return
            tied = _tied_weights({p: record.claim(p) for p in parameters})
            earlier = [weight.grad for weight in tied]  # if not cleared, these are summed already
            for weight in tied:
                weight.grad = None
            with no_sync(self) if record.mesh["dp"].size > 1 else nullcontext():
                yield
        for (weight, holders), grad in zip(tied.items(), earlier):
            reduce_gradients([weight], holders, "sum")
            if grad is not None:
                weight.grad = grad if weight.grad is None else weight.grad + grad
        for each in records_in(self) if record.mesh["dp"].size > 1 else ():
            if not each.paused:
                each.average()


def _tied_weights(placements: Mapping[Tensor, Placement]) -> dict[Tensor, Axis]:
    """Each with its holders, in an order that all stages share."""
    tied = {weight: placement for weight, placement in placements.items() if placement.holders}
    if len({placement.tie for placement in tied.values()}) < len(tied):
        raise ValueError(
            "weights that were tied have come apart, as after to_empty: tie them again on each stage"
        )
    in_order = sorted(tied.items(), key=lambda pair: pair[1].tie)
    return {weight: _check_tie(weight, placement) for weight, placement in in_order}


def _check_tie(weight: Tensor, placement: Placement) -> Axis:
    """Each stage can freeze or replace only its own copy, and the whole model has just one."""
    holders = placement.holders
    assert holders is not None
    flags = torch.tensor([weight.requires_grad, not placement.tie_agreed], device=world.device())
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
