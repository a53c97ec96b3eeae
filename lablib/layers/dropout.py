"""Dropout that keeps copies equal and blocks independent."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..comm import Axis
from ..sharding.randomness import RandomStream, agreed_seed
from ..transport import world
from .machinery.takeover import become

# torch's other layers that draw masks, and the attribute that has the rate.
_RATES = {
    nn.Dropout1d: "p",
    nn.Dropout2d: "p",
    nn.Dropout3d: "p",
    nn.AlphaDropout: "p",
    nn.FeatureAlphaDropout: "p",
    nn.MultiheadAttention: "dropout",
    nn.RNNBase: "dropout",
    nn.RReLU: "upper",
}


class ParallelDropout(nn.Module):
    """The ranks of `axis` hold copies of the input, and so draw one mask. With `split`, each draws its own.

    Ranks that differ along any other axis ("dp", "pp") always draw their own. Every rank of `axis` must make
    the layer, because they agree on the first one's seed, unless all pass the same `seed`.
    """

    def __init__(self, p: float, axis: Axis, *, split: bool = False, seed: object = None) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout rate is from 0 to 1, not {p}")
        seed = agreed_seed(axis) if seed is None else seed
        self.p, self.split = p, split
        self.stream = RandomStream(axis.mesh[()] if split else axis, seed=seed)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        with self.stream(x.device):
            return F.dropout(x, self.p, inplace=getattr(self, "inplace", False))

    def extra_repr(self) -> str:
        return f"p={self.p}, split={self.split}"


def draw_from(module: nn.Module, stream: RandomStream, rate: str) -> None:
    """Run the module's own forward method inside `stream`, whenever the attribute `rate` makes it random."""
    vars(module)["stream"] = stream
    vars(module)["forward"] = functools.partial(_forward_in_stream, module, rate, vars(module).get("forward"))


def _forward_in_stream(
    module: Any, rate: str, replaced: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    forward = replaced or functools.partial(type(module).forward, module)
    if not (module.training and operator.attrgetter(rate)(module)):
        return forward(*args, **kwargs)
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    with module.stream(next((tensor.device for tensor in tensors), world.device())):
        return forward(*args, **kwargs)


def replace_plain_dropouts(modules: Mapping[str, nn.Module], axis: Axis) -> None:
    """Left alone, they would repeat their masks on ranks with one seed, and let copies drift on ranks without."""
    plain = {
        prefix.removesuffix("."): module
        for prefix, module in modules.items()
        if (isinstance(module, nn.Dropout) or _rate_of(module)) and "stream" not in vars(module)
    }
    seed = agreed_seed(axis) if plain else None
    for name, module in plain.items():
        if "stream" in vars(module):  # it goes by two names
            continue
        if type(module) is nn.Dropout and "forward" not in vars(module):
            become(module, ParallelDropout(module.p, axis, seed=(seed, name)))
        else:
            draw_from(module, RandomStream(axis, seed=(seed, name)), _rate_of(module) or "p")


def _rate_of(module: nn.Module) -> str | None:
    return next(
        (rate for kind, rate in _RATES.items() if isinstance(module, kind) and getattr(module, rate)), None
    )
