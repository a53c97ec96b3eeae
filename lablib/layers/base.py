"""What all parallel layers share: cutting a weight, and remembering how it was cut."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..comm import Axis, Mesh
from ..sharding.agreement import agree
from ..sharding.layout import Layout, deal, part_lengths
from ..sharding.machinery.parameters import shard_parameter, table_of
from ..sharding.spec import ShardingSpec
from ..transport import world
from ..transport.groups import check_axis
from ..transport.torch_internals import ModuleThatSeesMoves
from .machinery.takeover import blank, check_takeover, inherit, stock_class

Parts = int | Sequence[int]


def split_layout(
    tensor: Tensor, dim: int, axis: Axis, *, heads: int | None = None, parts: Parts = 1
) -> Layout:
    """`dim` dealt out along `axis` as evenly as can be. With `heads`, each part goes by whole heads."""
    lengths = part_lengths(tensor.shape[dim], parts)
    if heads is not None and (heads < 1 or any(length % heads for length in lengths)):
        raise ValueError(f"{' + '.join(map(str, lengths))} features do not make {heads} equal heads")
    if heads is not None and heads < axis.size:
        raise ValueError(f"{heads} heads cannot be split over {axis.size} ranks: use from 1 to {heads} ranks")
    sizes = [
        [n * (length // heads if heads else 1) for n in deal(heads or length, axis.size)]
        for length in lengths
    ]
    spec = ShardingSpec(tuple(axis.dims if d == dim else () for d in range(tensor.ndim)))
    return Layout(axis.mesh, spec, tensor.shape, dtype=tensor.dtype, sizes={dim: sizes}, parts={dim: lengths})


def peers(mesh: Mesh) -> Axis:
    """All ranks that hold the same layers: the whole mesh but for "pp"."""
    return mesh[tuple(dim for dim in range(mesh.ndim) if dim not in mesh["pp"].dims)]


def fresh(
    kind: type, *args: Any, axis: Axis, device: torch.device | str | None, dtype: torch.dtype | None
) -> Any:
    """A whole torch layer, drawn on the CPU from the first rank's seed: the same on any mesh and device."""
    where = torch.device(device or world.device())
    whole = kind(*args, device="meta" if where.type == "meta" else "cpu", dtype=dtype).to(where)
    agree(whole.named_parameters(), peers(check_axis(axis).mesh))
    return whole


class ParallelModule(ModuleThatSeesMoves):
    """A module whose parameters are plain local tensors, each of which carries its `Layout`."""

    _kind: ClassVar[type]  # the torch layer that it replaces

    def __init__(self, axis: Axis) -> None:
        nn.Module.__init__(self)
        self.axis = check_axis(axis)
        self.layouts: dict[str, Layout] = {}
        table_of(self).fixed = True

    @classmethod
    def _from(cls, whole: nn.Module, axis: Axis, options: dict[str, Any]) -> Self:
        stock = stock_class(whole, cls._kind)
        if not isinstance(whole, stock):
            raise TypeError(f"{cls.__name__} replaces an nn.{stock.__name__}, not a {type(whole).__name__}")
        try:
            cls._check(whole, check_axis(axis), options)
        except ValueError as error:
            raise ValueError(
                f"a {cls.__name__} cannot replace this {type(whole).__name__}: {error}"
            ) from None
        layer = blank(cls, type(whole), stock)  # skip __init__, which would draw fresh weights
        layer._split(whole, axis, **options)
        inherit(layer, whole)
        return layer

    @classmethod
    def _check(cls, whole: nn.Module, axis: Axis, options: dict[str, Any]) -> None:
        whole_in, whole_out = cls._whole_ends(options)
        check_takeover(whole, cls._kind, split=axis.size > 1, whole_in=whole_in, whole_out=whole_out)

    @staticmethod
    def _whole_ends(options: dict[str, Any]) -> tuple[bool, bool]:
        """With these options, is the input whole, and is the output?"""
        return True, True

    def _keep_shard(self, name: str, whole: Tensor, layout: Layout) -> None:
        self.layouts[name] = layout
        self.register_parameter(name, shard_parameter(whole, layout))

    @torch.no_grad()
    def _keep_blocks_of(self, whole: nn.Module, transposed: bool = False) -> None:
        for name, layout in self.layouts.items():
            tensor = whole.get_parameter(name)
            self.get_parameter(name).copy_(layout.shard(tensor.t() if transposed else tensor))

    def _after_move(self, were_meta: list[str]) -> None:
        table_of(self).refresh()
        # Code that initialises each nn.Linear would pass us by, and must be found out.
        for name in self.layouts.keys() & were_meta:
            self.get_parameter(name).data.fill_(torch.nan)
