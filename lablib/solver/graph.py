"""The solver sees a module as a graph of nodes, each with a shape and a rule for how it may be split."""

from dataclasses import dataclass, field

import torch

from .rules import Rule, Shape


@dataclass(eq=False, repr=False)
class Node:
    """One operation, input or parameter of the traced graph. Unlike an fx node, it can be sent to ranks."""

    name: str
    op: str  # "linear", "gelu", ...; or "input", "parameter", "output"
    inputs: list["Node"]
    shape: Shape | None  # None if it is no tensor; of the first piece, if it is a list of them
    dtype: torch.dtype
    needs_grad: bool
    module: str = ""  # the path of the submodule that ran it, or the parameter's own
    rule: Rule | None = None  # None: it runs whole, on every rank
    pinned: bool = False  # its input cannot be resharded, so it must take that just as it is produced
    parts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # a dimension that is q, k and v, fused

    @property
    def label(self) -> str:
        """A name for people: "mlp.up" for a layer with weights, else the operation's own."""
        has_weights = any(producer.op == "parameter" for producer in self.inputs)
        if self.module and has_weights:
            return self.module
        return self.name.replace("scaled_dot_product_", "")

    @property
    def is_operation(self) -> bool:
        """Does it compute anything? Inputs, parameters, the output and picking a piece of a list do not."""
        return bool(self.inputs) and self.op not in ("output", "getitem")

    def gets_grad_from(self, user: "Node") -> bool:
        """Does a gradient come back to this node from `user`, which takes it as an input?"""
        return self.needs_grad and (user.needs_grad or user.op == "output")

    def __repr__(self) -> str:
        return self.name
