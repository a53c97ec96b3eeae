"""A dry run of one training pass through a shortened model, as one rank, cut into the model's parts."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...comm import Mesh, trace
from ...comm.machinery.recorder import note
from ...comm.ops import Operation
from ...layers.batches import shard_batch
from ...layers.optimizer import ShardedOptimizer
from ...layers.record import no_sync
from ...policies.parallelize import parallelize
from ...policies.stages import split_stages
from ...runtime.dry_run import one_dry_rank
from ...sharding.placement import layout_of
from ...transport.hollow import NeedsValues, hollow
from ...transport.torch_internals import running_backward_node, tree_leaves
from .limits import limit_ring
from .outline import Outline, has_experts, working_dtype
from .parts import Boundary, Part, cut_into_parts

INNER_AXES = ("ep", "cp", "tp")  # "dp" and "pp" change no layer, so a recording leaves them out
_SAMPLE = 2**22  # numbers in the weight whose update is recorded


class Pass(NamedTuple):
    """A microbatch, and how it goes through the layers."""

    rows: int
    length: int
    target_length: int
    recompute: bool
    sequence_parallel: bool


class Weight(NamedTuple):
    """A rank's block of it."""

    numbers: int
    itemsize: int
    trained: bool
    is_expert: bool  # then "ep" splits it, and only "dp" and "cp" have copies
    whole_dims: tuple[int, ...]  # the lengths of those that no axis splits


@dataclass(frozen=True, eq=False)
class Recording:
    parts: dict[str, Part]
    weights: dict[str, Weight]
    splits_logits: bool

    def output_of(self, parts: Sequence[str]) -> int:
        return sum(self.parts[name].output for name in parts)


def record(outline: Outline, mesh: Mesh, each: Pass, rank: int = 0) -> Recording:
    """It is made once for each way to split a layer. A refusal is a ValueError, and is remembered too."""
    limit_ring(mesh["cp"].size, each.length)
    small = Mesh(**{axis: mesh[axis].size for axis in INNER_AXES})  # type: ignore[arg-type]
    found = _record_or_refuse(outline, small, mesh[INNER_AXES].index_of(rank), each)
    if isinstance(found, str):
        raise ValueError(found)
    return found


@functools.lru_cache(maxsize=256)
def _record_or_refuse(outline: Outline, mesh: Mesh, rank: int, each: Pass) -> Recording | str:
    try:
        with _quietly_as(rank, mesh):
            return _record(outline, mesh, each)
    except (RuntimeError, AssertionError, TypeError, IndexError, NeedsValues) as error:
        return (
            f"the planner runs a model with shapes in place of values, and a {type(outline.model).__name__} "
            f"cannot run so ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        )
    except ValueError as error:
        return str(error)


@contextmanager
def _quietly_as(rank: int, mesh: Mesh) -> Iterator[None]:
    """A warning about a model that the user never sees would only puzzle."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with one_dry_rank(rank, mesh.size), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def _record(outline: Outline, mesh: Mesh, each: Pass) -> Recording:
    model = _made_hollow(outline.shortened())
    layers = [layer for stack in outline.stacks for layer in model.get_submodule(stack.name)]
    if each.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True  # not its children, which would drop out
    splits_logits = _split(model, mesh, each.sequence_parallel)
    for weight in model.parameters():
        if weight.requires_grad:  # as earlier microbatches have left it
            weight.grad = torch.empty_like(weight)

    marks = _Marks(model, outline)
    batch = _batch(model.config, mesh, each)
    with trace(ops=True) as traced, no_sync(model):
        loss = model(**batch).loss
        note(Boundary(marks.running, backward=True))
        loss.backward()
    if marks.count != len(layers) + 2 * len(outline.stacks) - 1:
        raise ValueError(
            f"the planner needs a model that runs each layer once, unlike a {type(model).__name__}"
        )

    parts = cut_into_parts(traced, mesh, first=f"before {outline.stacks[0].name}")
    for name, nbytes in marks.outputs.items():
        parts[name].output = nbytes
    named = model.named_parameters(remove_duplicate=False)
    weights = {name: _weight(name, weight, mesh, outline.dtype) for name, weight in named}
    return Recording(parts, weights, splits_logits)


def _made_hollow(model: Any) -> Any:
    fakes: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            fake = nn.Parameter(
                torch.empty(weight.shape, dtype=weight.dtype, device="cpu"), weight.requires_grad
            )
            setattr(module, name, fakes.setdefault(weight, fake))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            blank = torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu")
            setattr(module, name, fakes.setdefault(buffer, blank))
    return model


def _split(model: nn.Module, mesh: Mesh, sequence_parallel: bool) -> bool:
    """The logits stay split, if the model allows it. A refusal leaves the model as it was."""
    if mesh["tp"].size > 1:
        try:
            parallelize(model, mesh, gather_logits=False, sequence_parallel=sequence_parallel)
        except ValueError:
            pass
        else:
            return True
    parallelize(model, mesh, sequence_parallel=sequence_parallel)
    return False


def _batch(config: Any, mesh: Mesh, each: Pass) -> dict[str, Any]:
    rows = each.rows * mesh["ep"].size
    ids = torch.ones(rows, each.length, dtype=torch.long, device="cpu")
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if config.is_encoder_decoder:
        targets = ids.new_ones(rows, each.target_length)
        batch |= {"decoder_input_ids": targets, "labels": targets}
    if hasattr(config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    return shard_batch(batch, mesh)


def _weight(name: str, weight: nn.Parameter, mesh: Mesh, dtype: torch.dtype) -> Weight:
    layout = layout_of(weight)
    whole = tuple(length for dim, length in enumerate(layout.shape) if layout.axis(dim).size == 1)
    is_split_by_ep = layout.mesh == mesh and mesh["ep"].dims[0] in layout.spec.axes
    is_expert = is_split_by_ep if mesh["ep"].size > 1 else has_experts(name, weight)
    held_in = dtype if weight.dtype == working_dtype(dtype) else weight.dtype
    return Weight(weight.numel(), held_in.itemsize, weight.requires_grad, is_expert, whole)


class _Marks:
    """Hooks that put a `Boundary` wherever one part ends and the next begins, in both passes."""

    def __init__(self, model: Any, outline: Outline) -> None:
        self.running = f"before {outline.stacks[0].name}"
        self.outputs: dict[str, int] = {}
        self.count = 0
        for stack in outline.stacks:
            layers = model.get_submodule(stack.name)
            names = [f"{stack.name}.{number}" for number in range(len(layers))] + [f"after {stack.name}"]
            layers[0].register_forward_pre_hook(functools.partial(self._enters, names[0]), with_kwargs=True)
            for layer, following in zip(layers, names[1:]):
                layer.register_forward_hook(functools.partial(self._leaves, following))
        if len(outline.stacks) == 2:
            following = f"before {outline.stacks[1].name}"
            model.get_encoder().register_forward_hook(functools.partial(self._leaves, following))

    def _enters(self, name: str, _: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._next(name, args[0] if args else kwargs["hidden_states"])

    def _leaves(self, following: str, _: nn.Module, args: object, output: Any) -> None:
        self._next(following, output)

    def _next(self, name: str, result: Any) -> None:
        """`result` is what the running part has given."""
        if running_backward_node() is not None:  # a layer is being recomputed
            return
        hidden = next(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        ended = Boundary(self.running, backward=True)
        hidden.register_hook(lambda _: note(ended))
        self.outputs[self.running] = hidden.nbytes
        self.running = name
        self.count += 1
        note(Boundary(name))


@functools.lru_cache(maxsize=16)
def why_no_stages(outline: Outline) -> str | None:
    """What `split_stages` has against this model, if anything."""
    model = outline.shortened()
    if not model.config.is_encoder_decoder:
        model.config.get_text_config().num_hidden_layers = outline.stacks[0].kept
    mesh = Mesh(pp=2)
    try:
        with _quietly_as(0, mesh):
            split_stages(_made_hollow(model), mesh)
    except ValueError as error:
        return str(error)
    return None


@functools.cache
def record_update(itemsize: int) -> list[Operation]:
    """What `ShardedOptimizer` with a fused AdamW launches for a weight. The bytes are for each of its numbers."""
    dtype = {4: torch.float32, 8: torch.float64}.get(itemsize, torch.bfloat16)
    with _quietly_as(0, Mesh()):
        weight = nn.Parameter(hollow((_SAMPLE,), dtype))
        weight.grad = torch.empty_like(weight)
        optimizer = ShardedOptimizer([weight], torch.optim.AdamW, fused=True)
        optimizer.step()  # the first makes the state
        with trace(ops=True) as traced:
            optimizer.step()
    launches = [op for op in traced.ops if type(op) is Operation]
    return [op._replace(read=op.read // _SAMPLE, written=op.written // _SAMPLE) for op in launches]
