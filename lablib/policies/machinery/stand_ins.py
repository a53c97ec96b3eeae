"""What a model's forward method finds in place of the modules that other stages hold, and around its layers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...transport.torch_internals import child_dict, tree_map_only
from .absent import absent

NOT_IN_A_STAGE = "this model has been cut into stages, and a rank has only some: run it by a Pipeline"


class StandIn(nn.Module):
    """Keeps a module's place, and the settings that the code around it may ask for, such as a layer's type."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, value in vars(module).items():
            if isinstance(value, str | bool) and not name.startswith("_"):
                vars(self)[name] = value
        self.stands_for = type(module)

    def forward(self, *args: object, **kwargs: object) -> object:
        raise ValueError(NOT_IN_A_STAGE)

    def extra_repr(self) -> str:
        return self.stands_for.__name__


class ShapesOnly(StandIn):
    """For an embedding or a head. It runs a copy that has no values, and so knows the shapes of the results."""

    like: Tensor

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.in_a_stage = False
        self.gives: Callable[[Tensor], Tensor] = absent
        without_values: dict[int, Any] = {id(b): b.to("meta") for b in module.buffers()}
        without_values |= {id(p): nn.Parameter(p.detach().to("meta"), False) for p in module.parameters()}
        vars(self)["_copy"] = copy.deepcopy(module, without_values)  # a child would count among our weights
        self.register_buffer("like", empty_like_weights(module), persistent=False)  # it follows `model.to`

    @property
    def weight(self) -> Tensor:
        return self.gives(self.like.new_zeros(()).expand(vars(self)["_copy"].weight.shape))

    def forward(self, *args: object, **kwargs: object) -> object:
        if not self.in_a_stage:
            raise ValueError(NOT_IN_A_STAGE)
        module = vars(self)["_copy"].to(self.like.dtype)
        args, kwargs = tree_map_only(Tensor, self._without_values, (args, kwargs))
        try:
            results = module.forward(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise ValueError(
                f"later stages need the shape of what a {self.stands_for.__name__} gives, and it cannot run "
                f"without values ({error}): make Stages by hand"
            ) from None
        return tree_map_only(Tensor, self._zeros, results)

    def _without_values(self, x: Tensor) -> Tensor:
        dtype = self.like.dtype if x.is_floating_point() else x.dtype
        return torch.empty(x.shape, dtype=dtype, device="meta")

    def _zeros(self, y: Tensor) -> Tensor:
        return self.gives(torch.zeros(y.shape, dtype=y.dtype, device=self.like.device))


def empty_like_weights(module: nn.Module) -> Tensor:
    """With the dtype and the device of the module's weights. Those that have yet to be loaded will come to the CPU."""
    weight = next(module.parameters())
    return torch.empty(0, dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)


class Gate(nn.Module):
    """Passes for a layer, or for the layer that a `StandIn` replaced, and hands each call to a function."""

    def __init__(self, layer: nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        child_dict(self)["gated"] = layer  # an assignment would have the layer's record adopt us
        self.training = layer.training
        self._call = call
        self._kind = layer.stands_for if isinstance(layer, StandIn) else type(layer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A model with several kinds of layer may ask `isinstance` which mask to pass."""
        return vars(self).get("_kind", Gate)

    def __getattr__(self, name: str) -> Any:
        return getattr(child_dict(self)["gated"], name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)
