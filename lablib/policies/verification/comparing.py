"""Is this rank's tensor its part of the whole one? All ranks ask together, and all get the same answer."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ... import comm
from ...comm import Mesh
from ...comm.machinery.gathers import all_gather_json
from ...comm.mesh import all_ranks
from ...layers.base import peers
from ...sharding.layout import Layout
from ...sharding.machinery.explain import explain
from ...sharding.placement import whole_layout
from ...sharding.spec import ShardingSpec
from ...transport import world
from .watching import Key

# The error that is allowed, as a share of the tensor's size. transformers does its norms and its softmax in float32
# even in a float64 model, so that one cannot be much tighter.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Pair(NamedTuple):
    ours: Tensor | None
    whole: Tensor
    layout: Layout | None = None  # if it is known
    floor: float = 0.0  # the least scale to assume: a gradient that should be zero is all rounding
    ceiling: float = math.inf  # larger numbers are masks, such as -1e9, and would hide any error


def tolerance_for(tensors: Iterable[Tensor]) -> float:
    """That of the coarsest arithmetic in use."""
    dtypes = {tensor.dtype for tensor in tensors}
    device = world.device().type
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    if device == "cuda" and torch.float32 in dtypes and torch.get_float32_matmul_precision() != "highest":
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes | {torch.float64})


def typical_size(tensor: Tensor) -> float:
    return _real(tensor).nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0


def _ceiling(tensor: Tensor) -> float:
    smallest_mask = 9000  # old models write -10,000
    sizes = _real(tensor).abs()
    return max(smallest_mask, 100 * typical_size(sizes[sizes < smallest_mask]))


def _real(tensor: Tensor) -> Tensor:
    return (tensor.real + tensor.imag if tensor.is_complex() else tensor).double()


class Comparison:
    def __init__(self, mesh: Mesh, tolerance: float, known: Iterable[Layout]) -> None:
        self.mesh = mesh
        self.tolerance = tolerance
        self.pairs: dict[Key, Pair] = {}
        self.right: dict[Key, bool] = {}  # of all stages
        self._shapes: dict[Key, dict[int, list[int] | None]] = {}
        every_cut = (layout.cuts(dim) for layout in known for dim in range(len(layout.shape)))
        self._fused = sorted({cuts for cuts in every_cut if len(cuts) > 1})

    def add(self, pairs: Mapping[Key, Pair]) -> dict[Key, bool]:
        """Every rank of this stage calls it. Returns, for each pair that all have, whether all have it right."""
        stage = peers(self.mesh)
        shapes = {json.dumps(key): None if p.ours is None else list(p.ours.shape) for key, p in pairs.items()}
        theirs = dict(zip(stage.ranks, all_gather_json(shapes, stage)))
        here = {}
        for key, pair in pairs.items():
            text = json.dumps(key)
            if all(text in each for each in theirs.values()):
                self._shapes[key] = {rank: each[text] for rank, each in theirs.items()}
                if key.kind in ("input", "output"):
                    pair = pair._replace(ceiling=_ceiling(pair.whole))
                self.pairs[key] = pair._replace(layout=pair.layout or self._guess_layout(key, pair))
                here[text] = self._matches(self.pairs[key])
        everywhere = all_gather_json(here, stage)
        right = {Key(*json.loads(text)): all(each[text] for each in everywhere) for text in here}
        self.right |= right
        return right

    def hear_from_all_stages(self) -> None:
        for stage in all_gather_json(list(self.right.items()), self.mesh["pp"]):
            for key, right in stage:
                self.right[Key(*key)] = right and self.right.get(Key(*key), True)

    def beyond_rounding(self) -> bool:
        """Has any rank overflowed, or a result that is off by a quarter? Every rank of the mesh calls it."""
        here = False
        for key, pair in self.pairs.items():
            if pair.ours is not None and pair.whole.isfinite().all() and not pair.ours.isfinite().all():
                here = True
            if key[:2] == ("output", "") and not self._matches(pair, tolerance=0.25):
                here = True
        return any(all_gather_json(here, all_ranks(self.mesh)))

    def _close(self, pair: Pair, a: Tensor, b: Tensor, tolerance: float | None = None) -> bool:
        if a.shape != b.shape or not b.numel():
            return a.shape == b.shape
        inexact = pair.whole.is_floating_point() or pair.whole.is_complex()
        tolerance = (tolerance or self.tolerance) if inexact else 0
        a, b = _real(a).to(b.device), _real(b)
        error = (a - b).masked_fill(a == b, 0)  # two equal infinities are no error
        whole = _real(pair.whole).abs()
        masks = whole > pair.ceiling
        error = error.masked_fill((b.abs() > pair.ceiling) & (error.abs() <= tolerance * b.abs()), 0)
        whole = whole.masked_fill(masks, 0).nan_to_num(0, 0, 0)
        on_the_whole = error.square().mean().sqrt() <= tolerance * max(typical_size(whole), pair.floor)
        return bool(on_the_whole and error.abs().max() <= 4 * tolerance * max(whole.max().item(), pair.floor))

    def _matches(self, pair: Pair, tolerance: float | None = None) -> bool:
        assert pair.layout
        if pair.ours is None:
            return not pair.whole.any()
        return pair.layout.shape == pair.whole.shape and self._close(
            pair, pair.ours, pair.layout.shard(pair.whole), tolerance
        )

    def _guess_layout(self, key: Key, pair: Pair) -> Layout:
        """An activation carries no layout. Of those that would give the ranks these shapes, take one that fits."""
        whole, shapes = pair.whole, list(self._shapes[key].values())
        guesses = []
        if all(shape is not None and len(shape) == whole.ndim for shape in shapes):
            for splits in itertools.product(
                *(self._ways_to_split(key, d, n) for d, n in enumerate(whole.shape))
            ):
                sizes = {dim: cuts for dim, (axes, cuts) in enumerate(splits) if axes}
                parts = {dim: [sum(part) for part in cuts] for dim, cuts in sizes.items()}
                with suppress(ValueError):  # it uses an axis twice
                    spec = ShardingSpec(tuple(axes for axes, _ in splits))
                    guesses.append(Layout(self.mesh, spec, whole.shape, sizes=sizes, parts=parts))
        fitting = (
            layout for layout in guesses if len(guesses) == 1 or self._matches(pair._replace(layout=layout))
        )
        return next(fitting, guesses[0] if guesses else whole_layout(whole, self.mesh))

    def _ways_to_split(
        self, key: Key, dim: int, length: int
    ) -> list[tuple[tuple[int, ...], Sequence[Sequence[int]]]]:
        lengths = {rank: shape[dim] for rank, shape in self._shapes[key].items() if shape}
        if set(lengths.values()) == {length}:
            return [((), ())]
        ways: list[tuple[tuple[int, ...], Sequence[Sequence[int]]]] = []
        dims = sorted(peers(self.mesh).dims, key=lambda d: d in self.mesh["dp"].dims)
        for axes in [*((d,) for d in dims), *itertools.permutations(dims, 2)]:
            blocks = [lengths[rank] for rank in self.mesh[axes].ranks]
            if sum(blocks) == length:
                ways.append((axes, [blocks]))
                ways += [(axes, cuts) for cuts in self._fused if list(map(sum, zip(*cuts))) == blocks]
        return ways

    def diagnose(self, key: Key, what: str) -> str | None:
        """Every rank of the mesh calls it."""
        here = self._diagnose_on_this_stage(key, what) if key in self.pairs else None
        return next(filter(None, all_gather_json(here, all_ranks(self.mesh))), None)

    def _diagnose_on_this_stage(self, key: Key, what: str) -> str | None:
        pair, ranks = self.pairs[key], peers(self.mesh)
        if key.kind not in ("weight", "gradient"):  # each replica has its own upstream gradient
            ranks = self.mesh[tuple(dim for dim in ranks.dims if dim not in self.mesh["dp"].dims)]
        shapes = {rank: self._shapes[key][rank] for rank in ranks.ranks}
        for rank, shape in shapes.items():
            if shape is None:
                return (
                    f"{what} never arrives on rank {rank}. Autograd cannot see a plain comm call, nor past "
                    "detach(): use the function of lablib.patterns that pairs the call with its backward partner."
                )
        assert pair.ours is not None and pair.layout
        if pair.layout.shape != pair.whole.shape:
            return f"{what} is laid out for the shape {pair.layout.shape}, and not {tuple(pair.whole.shape)}."
        counts = [torch.Size(shape or ()).numel() for shape in shapes.values()]
        joined = comm.all_gather(_real(pair.ours).flatten().to(world.device()), ranks, sizes=counts).cpu()
        answers = {rank: flat.view(shapes[rank] or ()) for rank, flat in zip(shapes, joined.split(counts))}
        if self.mesh.size == 1:
            answers = {0: answers[world.rank()]}
        return explain(
            what, answers, _real(pair.whole).cpu(), pair.layout, functools.partial(self._close, pair)
        )
