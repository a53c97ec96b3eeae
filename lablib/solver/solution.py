"""What `solve` returns: the chosen strategies, what they cost, and a way to run them."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from .assignment import Assignment
from .execute import shard_module
from .machinery.highs import GAP

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Assignment):
    """A plain value, which can be sent to ranks. Every figure in it is modelled."""

    cost: float  # seconds, forward and backward, from whole inputs to whole outputs
    memory: int  # bytes per rank
    gap: float  # the optimum is proven to be within this fraction of `cost`
    _examples: tuple[object, ...]  # the example inputs, as meta tensors

    def apply(self, module: Module) -> Module:
        """On every rank: a copy of `module` that holds only this rank's shards. It takes and returns whole tensors."""
        return shard_module(module, self, self._examples)

    def __repr__(self) -> str:
        heading = f"{self.cost * 1e3:.3g} ms a step and {self.memory / 1e6:,.1f} MB a rank, modelled"
        if self.gap > GAP:
            heading += f"; within {self.gap:.2%} of the best"
        lines = [heading]
        replicated = self.replicated
        for name, vector in self.vectors.items():
            reshards = [f"{plan.source.spec} -> {plan.target.spec}" for plan in self.reshards(name).values()]
            has_a_choice = vector.node.is_operation and not vector.check_merge()
            if not reshards and not has_a_choice:
                continue
            notes = []
            if reshards:
                notes.append("first " + ", ".join(reshards))
            if name in replicated:
                notes.append("no rule: runs replicated")
            line = f"  {vector.node.label:<28} {self.strategies[name].name:<30} {'; '.join(notes)}"
            lines.append(line.rstrip())
        return "\n".join(lines)
