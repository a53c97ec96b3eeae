"""Make torch's own random layers, and attention's built-in dropout, draw from a `RandomStream`."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TypeGuard

from torch import Tensor, nn

from ...comm import Axis
from ...sharding.randomness import RandomStream, agreed_seed
from ...transport import world
from ..dropout import ParallelDropout
from .takeover import become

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


def replace_plain_dropouts(modules: Mapping[str, nn.Module], axis: Axis) -> None:
    """Give a stream, shared along `axis`, to each random layer that has none. The keys end with a dot.

    Left alone, they would repeat their masks on ranks with one seed, and let copies drift on ranks without.
    """
    plain = {prefix: module for prefix, module in modules.items() if _needs_a_stream(module)}
    if not plain:
        return
    seed = agreed_seed(axis)
    for prefix, module in plain.items():
        if "stream" in vars(module):  # it goes by two names, and we have met the other
            continue
        own_seed = (seed, prefix.removesuffix("."))
        if is_stock_dropout(module):
            become(module, ParallelDropout(module.p, axis, seed=own_seed))
        else:
            use_random_stream(module, RandomStream(axis, seed=own_seed), _rate_of(module) or "p")


def is_stock_dropout(module: nn.Module) -> TypeGuard[nn.Dropout]:
    """Is it torch's own dropout, with no code of anyone else's that a `ParallelDropout` would lose?"""
    return type(module) is nn.Dropout and "forward" not in vars(module)


def use_random_stream(module: nn.Module, stream: RandomStream, rate: str) -> None:
    """Run the module's own forward method inside `stream`, whenever the attribute `rate` makes it random."""
    replaced = vars(module).get("forward")
    vars(module)["stream"] = stream
    vars(module)["forward"] = functools.partial(_forward_in_stream, module, rate, replaced)


def _forward_in_stream(
    module: nn.Module, rate: str, replaced: Callable[..., object] | None, /, *args: object, **kwargs: object
) -> object:
    forward = replaced or functools.partial(type(module).forward, module)
    is_random = module.training and operator.attrgetter(rate)(module)
    if not is_random:
        return forward(*args, **kwargs)
    devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    with module.stream(next(devices, world.device())):  # type: ignore[operator]
        return forward(*args, **kwargs)


def _needs_a_stream(module: nn.Module) -> bool:
    is_random = isinstance(module, nn.Dropout) or _rate_of(module) is not None
    return is_random and "stream" not in vars(module)


def _rate_of(module: nn.Module) -> str | None:
    """The attribute that has the module's rate, if it is one of `_RATES` and that rate is not zero."""
    for kind, rate in _RATES.items():
        if isinstance(module, kind) and getattr(module, rate):
            return rate
    return None
