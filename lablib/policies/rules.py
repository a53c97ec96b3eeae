"""The entries of a policy's table. Each says how one module's weights are laid out, and makes its replacement."""

import copy
import operator
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import nn

from ..comm import Axis
from ..layers.base import split_layout
from ..layers.dropout import ParallelDropout, draw_from
from ..layers.embedding import FeatureParallelEmbedding, VocabParallelEmbedding
from ..layers.linear import ColumnParallelLinear, RowParallelLinear, is_transposed
from ..layers.machinery.takeover import inherit, stock_class
from ..sharding.layout import Layout, deal
from ..sharding.randomness import RandomStream
from ..transport.torch_internals import module_hooks

__all__ = ["Attention", "Column", "Dropout", "Features", "Row", "Rule", "Vocab"]

Count = int | str | None  # a number, or the name of one in the model's config


def count_of(value: Count, config: Any) -> Any:
    if isinstance(value, str) and not hasattr(config, value):
        raise ValueError(f"the model's config has no {value!r}; name one of its attributes, or give a number")
    return getattr(config, value) if isinstance(value, str) else value


def _expect(module: nn.Module, kind: type) -> None:
    if not isinstance(module, stock_class(module, kind)):
        raise ValueError(f"this rule is for an nn.{kind.__name__}, not a {type(module).__name__}")


@dataclass(frozen=True, repr=False)
class Rule:
    """Subclass it for a module that none of the rules below fits."""

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        """The module's own parameters that will be split. It needs no ranks, and raises if the rule cannot apply."""
        return {}

    def collectives(self) -> tuple[list[str], list[str]]:
        """What one call of the replacement sends, forward and backward."""
        return [], []

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        """Make the module that takes `module`'s place, and leave `module` as it is. All ranks have the same `seed`."""
        raise NotImplementedError

    def _check(self, module: Any, axis: Axis) -> None:
        """Raise if `replace` would lose something that the module does."""

    def __repr__(self) -> str:
        given = [
            (f.name, value) for f in fields(self) if (value := getattr(self, f.name)) != f.default and value
        ]
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class _Linear(Rule):
    heads: Count = None
    _layer: ClassVar[Any]

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        options = vars(self) | {"heads": count_of(self.heads, config)}
        return self._layer.from_linear(module, axis, **options)

    def _check(self, module: Any, axis: Axis) -> None:
        self._layer._check(module, axis, vars(self))


@dataclass(frozen=True, kw_only=True, repr=False)
class Column(_Linear):
    """A `ColumnParallelLinear`, with its options."""

    parts: int | tuple[int, ...] = 1
    gather_output: bool = False
    _layer = ColumnParallelLinear

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        _expect(module, nn.Linear)
        dims, heads = {"weight": int(is_transposed(module)), "bias": 0}, count_of(self.heads, config)
        return {
            n: split_layout(p, dims[n], axis, heads=heads, parts=self.parts)
            for n, p in module.named_parameters()
            if n in dims
        }

    def collectives(self) -> tuple[list[str], list[str]]:
        return ["all_gather"] * self.gather_output, ["all_reduce"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Row(_Linear):
    """A `RowParallelLinear`, with its options."""

    input_is_split: bool = True
    _layer = RowParallelLinear

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        _expect(module, nn.Linear)
        dim, heads = 1 - is_transposed(module), count_of(self.heads, config)
        return {"weight": split_layout(module.weight, dim, axis, heads=heads)}

    def collectives(self) -> tuple[list[str], list[str]]:
        return ["all_reduce"], ["all_gather"] * (not self.input_is_split)


@dataclass(frozen=True, kw_only=True, repr=False)
class Vocab(Rule):
    """A `VocabParallelEmbedding`. `idle` marks one that only holds a tied weight, and is never called."""

    idle: bool = False

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        _expect(module, nn.Embedding)
        return {"weight": split_layout(module.weight, 0, axis)}

    def collectives(self) -> tuple[list[str], list[str]]:
        return ["all_reduce"] * (not self.idle), []

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        return VocabParallelEmbedding.from_embedding(module, axis)

    def _check(self, module: Any, axis: Axis) -> None:
        VocabParallelEmbedding._check(module, axis, {})
        if module.num_embeddings < axis.size:
            raise ValueError(f"{module.num_embeddings} ids cannot be split over {axis.size} ranks")


@dataclass(frozen=True, kw_only=True, repr=False)
class Features(Rule):
    """A `FeatureParallelEmbedding` whose output stays split, such as a table with a column for each head."""

    heads: Count = None

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        _expect(module, nn.Embedding)
        return {"weight": split_layout(module.weight, 1, axis, heads=count_of(self.heads, config))}

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        return FeatureParallelEmbedding.from_embedding(module, axis, heads=count_of(self.heads, config))

    def _check(self, module: Any, axis: Axis) -> None:
        FeatureParallelEmbedding._check(module, axis, {})


@dataclass(frozen=True, kw_only=True, repr=False)
class Dropout(Rule):
    """A `ParallelDropout`. `split` says whether its input is split."""

    split: bool = False

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        _expect(module, nn.Dropout)
        return {}

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        if type(module) is nn.Dropout and "forward" not in vars(module):
            layer = ParallelDropout(module.p, axis, split=self.split, seed=seed)
            inherit(layer, module)
            return layer
        own_kind = copy.copy(module)
        draw_from(own_kind, RandomStream(axis.mesh[()] if self.split else axis, seed=seed), "p")
        return own_kind

    def _check(self, module: Any, axis: Axis) -> None:
        if self.split and axis.size > 1 and module_hooks(module, ["forward_pre", "forward"]):
            raise ValueError(
                "it has a hook, which would see a block; if that will do, register it after the split"
            )


@dataclass(frozen=True, kw_only=True, repr=False)
class Attention(Rule):
    """The module around the projections. It keeps its class and its forward method.

    dropout: the attribute with the rate at which it drops attention weights. Each rank draws its own mask.
    shrink: attributes that count heads, or their features. Each becomes this rank's share of `heads`.
    """

    dropout: str | None = None
    heads: Count = None
    shrink: tuple[str, ...] = ()

    def layouts(self, module: Any, config: Any, axis: Axis) -> dict[str, Layout]:
        if self.shrink and self.heads is None:
            raise ValueError("to shrink attributes, the rule needs heads=")
        for name in filter(None, (self.dropout, *self.shrink)):
            try:
                operator.attrgetter(name)(module)
            except AttributeError:
                raise ValueError(f"a {type(module).__name__} has no attribute {name!r}") from None
        heads = count_of(self.heads, config)
        for name in self.shrink:
            if not isinstance(vars(module).get(name), int) or getattr(module, name) % heads:
                raise ValueError(
                    f"to shrink, {name!r} must be the module's own, and a multiple of {heads} heads"
                )
        return {}

    def replace(self, module: Any, config: Any, axis: Axis, seed: object) -> nn.Module:
        shrunk = copy.copy(module)  # it has the same children, which other rules replace
        heads = count_of(self.heads, config)
        for name in self.shrink:
            setattr(shrunk, name, getattr(module, name) // heads * deal(heads, axis.size)[axis.index])
        if self.dropout:
            draw_from(shrunk, RandomStream(axis.mesh[()], seed=seed), self.dropout)
        return shrunk


def is_built_in(rule: Rule) -> bool:
    """Then we know what its replacement does, and can turn the module itself into that."""
    return type(rule).replace.__module__ == __name__
