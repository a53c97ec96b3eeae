"""Put a rule's replacement into the model, with the `Parameter` objects that ties and optimisers already hold."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from ...layers.base import ParallelModule
from ...layers.machinery.takeover import become
from ...sharding.layout import Layout
from ...sharding.machinery.parameters import place, set_data, table_of
from ...sharding.placement import Placement, layout_of, placement_of
from ...transport.torch_internals import module_hooks, parameter_dict
from ..rules import Rule, is_built_in


class Replacement:
    """Making one changes nothing, and raises if it cannot go in."""

    def __init__(
        self, model: nn.Module, name: str, rule: Rule, new: nn.Module, layouts: Mapping[str, Layout]
    ):
        self.model = model
        self.name = name
        self.old = model.get_submodule(name)
        self.new = new
        self.layouts = layouts
        self.built_in = is_built_in(rule)
        if not self.built_in:
            self._check(rule)

    def _check(self, rule: Rule) -> None:
        old, new = self.old, self.new
        problem = f"{rule} cannot apply to {self.name}"
        for key, layout in self.layouts.items():
            block = parameter_dict(new).get(key)
            if block is not None and block.shape != layout.local_shape():
                raise ValueError(
                    f"{problem}: it lays {key} out as {layout}, but makes it {tuple(block.shape)}"
                )
        if old in new.modules():
            return
        if module_hooks(old).keys() - module_hooks(new).keys():
            raise ValueError(f"{problem}: its hooks would be lost. Register them after the split.")
        uses = Counter(p for _, p in self.model.named_parameters(remove_duplicate=False))
        for key, weight in old.named_parameters(recurse=False):
            if uses[weight] > 1 and key not in parameter_dict(new) and weight not in set(new.parameters()):
                raise ValueError(f"{problem}: {key} is tied, so its replacement must have it under that name")

    def put_in(self, done: set[Tensor]) -> None:
        """done: the weights that are split already. Another module may be tied to one."""
        for key, block in list(self.new.named_parameters(recurse=False)):
            whole = parameter_dict(self.old).get(key)
            layout = self.layouts.get(key) or layout_of(block)
            if whole is None or whole is block or self.old in self.new.modules():
                if key in self.layouts and placement_of(block) is None:
                    place(block, Placement(layout))
                continue
            if whole not in done:
                _shrink(whole, block, layout)
                done.add(whole)
            dict.__setitem__(parameter_dict(self.new), key, whole)

        if self.built_in and not self._has_other_uses():
            become(self.old, self.new)
            table_of(self.old).fixed = isinstance(self.new, ParallelModule)
            return
        self.model.set_submodule(self.name, self.new)
        for weight in set(self.old.parameters()) - set(self.model.parameters()):
            vars(weight)["_lablib_replaced"] = True

    def _has_other_uses(self) -> bool:
        """One dropout under two names may act on a block here and on a whole tensor there."""
        if not isinstance(self.old, nn.Dropout):
            return False
        return sum(module is self.old for _, module in self.model.named_modules(remove_duplicate=False)) > 1


def _shrink(whole: Tensor, block: Tensor, layout: Layout) -> None:
    grad, whole.grad = whole.grad, None
    placement = placement_of(whole) or Placement(layout)
    if layout.mesh.size >= placement.layout.mesh.size:
        placement.layout = layout
    placement.shares = placement.shares or getattr(placement_of(block), "shares", None)
    set_data(whole, block.detach())
    place(whole, placement)
    if grad is not None and grad.shape == layout.shape:
        whole.grad = layout.shard(grad)
