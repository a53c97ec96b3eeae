"""The one record of how a model is sharded. It holds no list: each use looks at the model as it is now."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..comm import Axis, Mesh
from ..sharding.machinery.parameters import ParameterTable, owes_a_sum, place, table_of
from ..sharding.placement import Placement, placement_of, whole_layout
from ..transport.groups import check_axis
from ..transport.torch_internals import child_dict, eager, is_wrapper, module_hooks, parameter_dict
from .base import peers
from .batches import LabelCounts
from .dropout import replace_plain_dropouts
from .gradients import reduce_gradients
from .machinery.after_backward import AfterBackward
from .machinery.copies import agree_on_copies, is_new, refuse_unequal_copies, warn_of_adapters

Module = TypeVar("Module", bound=nn.Module)


class Record:
    """A model's mesh. It gives each parameter a `Placement`, and takes the sums that wait for a pass to end.

    implied: nobody asked for it. The model was built around a part of a sharded one, whose mesh it shares.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, *, implied: bool = False) -> None:
        self._start(model, mesh, implied)
        vars(model)["_lablib_record"] = self
        if _before_forward not in module_hooks(model, ["forward_pre"]).values():
            model.register_forward_pre_hook(_before_forward)
            model.register_forward_hook(_after_forward, with_kwargs=True)
        self.parameters()

    def _start(self, model: nn.Module, mesh: Mesh, implied: bool) -> None:
        self.model = model
        self.mesh = mesh
        self.implied = implied
        self.paused = False
        self.owes_an_average = False
        self.in_a_step = False
        self._labels = LabelCounts()
        self._after_backward = AfterBackward()
        self._arrived: set[Placement | None] = set()
        _watch_new_modules()

    def modules(self, under: nn.Module | None = None, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
        """All but those that were sharded on their own, which keep their own record."""
        module = self.model if under is None else under
        inner = record_of(module)
        if inner and inner is not self:
            if not inner.implied:
                return
            del vars(module)["_lablib_record"]
        yield prefix, module
        for name, child in child_dict(module).items():
            if child is not None:
                yield from self.modules(child, f"{prefix}{name}.")

    def parameters(self, under: nn.Module | None = None) -> dict[str, nn.Parameter]:
        """Each parameter once, and each with its placement."""
        names: dict[nn.Parameter, str] = {}
        for prefix, module in self.modules(under):
            table = table_of(module)
            if self._may_take(table.owner):
                table.owner = self
            if not table:
                continue
            table.refresh()
            for name, parameter in table.present().items():
                if self.claim(parameter).owner is self:
                    names.setdefault(parameter, prefix + name)
        return {name: parameter for parameter, name in names.items()}

    def _may_take(self, owner: object) -> bool:
        if owner is self:
            return False
        return not (self.implied and isinstance(owner, Record) and record_of(owner.model) is owner)

    def claim(self, parameter: Tensor) -> Placement:
        placement = placement_of(parameter) or Placement(whole_layout(parameter, self.mesh))
        if not self._may_take(placement.owner):
            return placement
        if placement.is_split or placement.shares:
            check_same_mesh(placement.layout.mesh, self.mesh)
        else:
            placement.layout = whole_layout(parameter, self.mesh)
        averaged = self.mesh["dp"].size > 1 and not placement.under_fsdp
        placement.replicas = self.mesh["dp"] if averaged else None
        placement.owner = self
        place(parameter, placement)
        return placement

    def settle(self) -> list[nn.Parameter]:
        """Make what is new since the last time equal on the ranks that hold copies of it."""
        parameters = self.parameters()
        modules = dict(self.modules())
        new_modules = {prefix: module for prefix, module in modules.items() if is_new(module)}
        if self.mesh.size > 1 and (new_modules or any(map(is_new, parameters.values()))):
            warn_of_adapters(new_modules)
            agree_on_copies(modules, peers(self.mesh))
            replace_plain_dropouts(new_modules, self.mesh["tp"])
        return list(parameters.values())

    @contextmanager
    def one_step(self) -> Iterator[list[nn.Parameter]]:
        """A pipeline calls its stages once for each microbatch, and one look at the model will do for all."""
        parameters = self.settle()
        self.in_a_step = True
        try:
            yield parameters
        finally:
            self.in_a_step = False

    def gradient_arrived(self, parameter: Tensor) -> None:
        self.owes_an_average = True
        if not self.paused:
            self._arrived.add(placement_of(parameter))
            self._after_backward.call_once(self.average)

    def average(self) -> None:
        """Right under accumulation too: what was averaged before is equal on all replicas, and so stays as it is."""
        self.owes_an_average = False
        replicas = self.mesh["dp"]
        if replicas.size == 1:
            return
        parameters = self.parameters()
        arrived, self._arrived = self._arrived, set()
        if arrived - set(map(placement_of, parameters.values())):
            raise ValueError(
                "a layer that was taken out of a data-parallel model is still being trained, and nothing "
                "averages its gradients. Call parallelize(model, mesh) on the model that it is in now."
            )
        refuse_unequal_copies(parameters, peers(self.mesh))
        _warn_of_batch_norm(module for _, module in self.modules())
        copies = [p for p in parameters.values() if _is_copied_over(self.claim(p), replicas)]
        with self._labels.compared(copies) as riders:
            reduce_gradients([*copies, *riders], replicas, "mean")

    def __getstate__(self) -> dict[str, object]:
        # When a copy of this is made, the model's copy is still empty, so its tables come along.
        tables = [table_of(module) for _, module in self.modules()]
        return {"model": self.model, "mesh": self.mesh, "implied": self.implied, "tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["model"], state["mesh"], state["implied"])
        for table in state["tables"]:
            if self._may_take(table.owner):
                table.owner = self
            for parameter in table.present().values():
                self.claim(parameter)


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get("_lablib_record")


def records_in(model: nn.Module) -> list[Record]:
    """Those of the model itself, of its parts, and of a model that it is a part of."""
    found: list[object] = []
    for module in model.modules():
        found += [record_of(module), getattr(parameter_dict(module), "owner", None)]
    return [record for record in dict.fromkeys(found) if isinstance(record, Record)]


def mesh_of(model: nn.Module | Iterable[Tensor]) -> Mesh:
    """The mesh in the model's record. One that was made by hand has none, and is read from its parameters."""
    meshes = []
    if isinstance(model, nn.Module):
        for record in records_in(model):
            record.parameters()
            meshes.append(record.mesh)
    parameters = model.parameters() if isinstance(model, nn.Module) else model
    for placement in filter(None, map(placement_of, parameters)):
        meshes.append(placement.owner.mesh if placement.owner else placement.layout.mesh)
    distinct = {(mesh.shape, mesh.names): mesh for mesh in meshes if mesh.size > 1}
    if len(distinct) > 1:
        raise ValueError(
            f"these parameters are on different meshes, {list(distinct.values())}; use one for a model"
        )
    return next(iter(distinct.values()), Mesh())


def check_same_mesh(theirs: Mesh, mesh: Mesh) -> None:
    fits = theirs.shape == mesh.shape and theirs.names in (None, mesh.names)
    if theirs.size > 1 and not fits:
        raise ValueError(f"this model has parallel layers on another mesh than {mesh}: on {theirs}")


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backward passes in here send no gradients over "dp". The next one outside averages all that has built up."""
    running = [record for record in records_in(model) if not record.paused]
    try:
        for record in running:
            record.paused = True
        yield
    finally:
        for record in running:
            record.paused = False


def sequence_parallel(module: Module, axis: Axis) -> Module:
    """Prepare a norm, or any module that treats tokens one by one, to see only this rank's tokens.

    Each rank then finds only its tokens' share of the weights' gradients, so this sums them over `axis`.
    """
    if "_token_axis" in vars(module):
        raise ValueError("this module is sequence parallel already")
    vars(module)["_token_axis"] = check_axis(axis)
    _share_tokens(module)
    module.register_forward_pre_hook(_share_tokens)  # for weights that are added later
    return module


@eager
def _share_tokens(module: nn.Module, *_: object) -> None:
    for part in module.modules():
        for name in table_of(part).present():
            owes_a_sum(part, name, vars(module)["_token_axis"])


def _is_copied_over(placement: Placement, replicas: Axis) -> bool:
    return placement.replicas is not None and placement.copies_along(replicas).size > 1


def _warn_of_batch_norm(modules: Iterable[nn.Module]) -> None:
    if any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and m.training for m in modules):
        warnings.warn(
            "in training, each replica's batch norm sees only its own rows, so the result is not the whole "
            "batch's. Use LayerNorm, GroupNorm or SyncBatchNorm, or keep the batch norm in eval mode.",
            stacklevel=2,
        )


@eager
def _before_forward(model: nn.Module, _: object) -> None:
    record = record_of(model)
    if record is None or record.in_a_step or record.mesh.size == 1:
        return
    # One replica may well evaluate on its own, and then must not wait for the others.
    if torch.is_grad_enabled() or record.mesh["tp"].size > 1:
        record.settle()


@eager
def _after_forward(
    model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object
) -> None:
    record = record_of(model)
    if record and record.mesh["dp"].size > 1 and torch.is_grad_enabled():
        record._labels.note(model, args, kwargs)


@functools.cache
def _watch_new_modules() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopt)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A layer that joins a sharded model gets its placement, and so does a model built around a sharded part."""
    if child is None:
        return
    above, below = _owner_of(parent), _owner_of(child)
    if above:
        above.parameters(child)
    elif below and below.mesh.size > 1 and _has_weights(child) and not is_wrapper(parent):
        Record(parent, below.mesh, implied=True)


def _owner_of(module: nn.Module) -> Record | None:
    table = parameter_dict(module)
    return table.owner if isinstance(table, ParameterTable) and isinstance(table.owner, Record) else None


def _has_weights(module: nn.Module) -> bool:
    """Models that share only an activation function have nothing to do with each other."""
    return next(module.parameters(), None) is not None
