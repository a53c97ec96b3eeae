"""`split_stages`: cut a finished model into pipeline stages, and keep its own forward method.

A stage is the whole model with every module of the other stages replaced by one that passes its input on.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..comm import Mesh
from ..models.t5_stage import T5Stage, check_t5, keep_only, stage_options
from ..pipeline.schedule import Schedule
from ..pipeline.stages import Stages
from ..sharding.layout import deal
from ..transport.torch_internals import child_dict, set_child_dict
from .machinery.cuts import check_cut
from .parallelize import check_mesh, split_over_tp
from .policy import for_class
from .rules import Rule


class Anatomy(NamedTuple):
    """Module names in the order in which they run, and how to call the model as a first or a later stage."""

    before: list[str]
    layers: list[str]
    after: list[str]
    call: Callable[..., Any]


def _sequential(model: nn.Sequential) -> Anatomy:
    return Anatomy([], list(child_dict(model)), [], _call_sequential)


def _call_sequential(model: nn.Module, first: bool, *inputs: Any) -> Any:
    return model(inputs[0] if len(inputs) == 1 else inputs)


def _neox(model: Any) -> Anatomy:
    base, head = ("gpt_neox.", ["lm_head"]) if hasattr(model, "lm_head") else ("", [])
    layers = [f"{base}layers.{i}" for i in range(model.config.num_hidden_layers)]
    return Anatomy(
        [f"{base}embed_in", f"{base}emb_dropout"], layers, [f"{base}final_layer_norm", *head], _call_neox
    )


def _call_neox(model: nn.Module, first: bool, x: Any, **shared: Any) -> Any:
    if "labels" in shared:
        raise ValueError("only the loss of a Pipeline needs the labels: pass them as target=")
    return model(**{"input_ids" if first else "inputs_embeds": x}, use_cache=False, **shared)[0]


ANATOMIES = {"Sequential": _sequential, "GPTNeoXModel": _neox, "GPTNeoXForCausalLM": _neox}
_T5_CLASSES = dict.fromkeys(["T5ForConditionalGeneration", "T5Model", "T5EncoderModel"], True)


class Elsewhere(nn.Module):
    """Stands in for a module of another stage."""

    def __init__(self) -> None:
        super().__init__()
        self.in_a_stage = False

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.in_a_stage:
            raise ValueError(
                "this model has been cut into stages, and a rank has only some: run it by a Pipeline"
            )
        return x


def split_stages(
    model: nn.Module,
    mesh: Mesh,
    *,
    schedule: Schedule | None = None,
    sizes: Sequence[Any] | None = None,
    policy: Mapping[str, Rule] | None = None,
    gather_logits: bool = True,
) -> Stages:
    """This rank's stages of `model`, split over "tp" too. It takes `model` apart. Every rank calls it.

    schedule: says which rank holds which stage. By default each rank along "pp" holds one.
    sizes: the number of layers in each stage. By default they are dealt out evenly. For T5, a list for each side.
    policy, gather_logits: as in `parallelize`.
    """
    check_mesh(mesh, "split_stages", ("dp", "tp", "pp"))
    axis, describe = mesh["pp"], for_class(ANATOMIES, model)
    placement = schedule.placement if schedule else tuple(range(axis.size))
    if schedule and len(schedule.rows) != axis.size:
        raise ValueError(f"the schedule is for {len(schedule.rows)} rank(s), but the mesh has pp={axis.size}")
    if for_class(_T5_CLASSES, model):
        options = stage_options(model, len(placement), sizes)
        check_t5(model)
        split_over_tp(model, mesh, policy, gather_logits=True)
        stages = [T5Stage(model, **own, parallel_output=not gather_logits) for own in options]
        return _T5Stages(model, stages, placement, mesh)
    if not describe:
        raise ValueError(
            f"split_stages cuts T5, {', '.join(ANATOMIES)}; for a {type(model).__name__}, make Stages by hand"
        )
    anatomy = describe(model)
    sizes = deal(len(anatomy.layers), len(placement)) if sizes is None else list(sizes)
    layers = iter(anatomy.layers)
    names = [list(itertools.islice(layers, max(size, 0))) for size in sizes] or [[]]
    names[0][:0] = anatomy.before
    names[-1] += anatomy.after
    if len(sizes) != len(placement) or sum(sizes) != len(anatomy.layers) or min(sizes) < 0 or not all(names):
        raise ValueError(f"{len(anatomy.layers)} layers cannot make {len(placement)} stages of sizes {sizes}")
    if len(placement) > 1:
        check_cut(model, ["", *(name.partition(".")[0] for name in anatomy.after if "." in name)])

    split_over_tp(model, mesh, policy, gather_logits)
    held = [[p for name in own for p in model.get_submodule(name).parameters()] for own in names]
    tied = _tied(model, held, placement, axis.index)
    elsewhere = Elsewhere()
    for own, rank in zip(names, placement):
        for name in own if rank != axis.index else ():
            _swap(model, name, elsewhere)
    mine = {stage: own for stage, own in enumerate(names) if placement[stage] == axis.index}
    return _CutModel(model, mine, anatomy.call, mesh, tied, elsewhere, len(names) - 1)


def _swap(model: nn.Module, name: str, new: nn.Module) -> nn.Module:
    parent, _, child = name.rpartition(".")
    children = child_dict(model.get_submodule(parent))
    old = model.get_submodule(name)
    children[child] = new
    return old


def _tied(
    model: nn.Module, held: Sequence[Iterable[Any]], placement: Sequence[int], me: int
) -> dict[str, Any]:
    """Our weights that a stage on another rank holds too."""
    homes: dict[nn.Parameter, set[int]] = {}
    for parameters, rank in zip(held, placement):
        for parameter in parameters:
            homes.setdefault(parameter, set()).add(rank)
    return {name: p for name, p in model.named_parameters() if me in homes.get(p, ()) and len(homes[p]) > 1}


class _OneModel(Stages):
    """All of a rank's stages are parts of one model, so the parameters keep their names."""

    def _hold(self, modules: Mapping[int, nn.Module]) -> nn.Module:
        return modules[self.numbers[0]]


class _T5Stages(_OneModel):
    def __init__(self, model: Any, stages: list[T5Stage], placement: Sequence[int], mesh: Mesh) -> None:
        mine = {number: stage for number, stage in enumerate(stages) if placement[number] == mesh["pp"].index}
        tied = _tied(model, [stage.parameters() for stage in stages], placement, mesh["pp"].index)
        kept = keep_only(model, [path for stage in mine.values() for path in stage.paths])
        set_child_dict(model, child_dict(kept))
        super().__init__(dict.fromkeys(mine, model), mesh, tied=tied)
        self.t5_stages, self._last = mine, len(stages) - 1

    def forward(self, stage: int, *inputs: Any, **shared: Any) -> Any:
        own = self.t5_stages[stage]
        try:
            if stage:
                own.set_input_tensor(inputs)
            output = own(None if stage else inputs[0], **shared)
            if own.add_decoder and not own.post_process:
                # Every decoder stage needs the encoder's output, and adds to its gradient.
                return output, own.encoder_hidden_state
            hidden_states = own.post_process and own.lm_head is None and stage == self._last
            return output.transpose(0, 1) if hidden_states else output
        finally:
            own.set_input_tensor(None)


class _CutModel(_OneModel):
    def __init__(
        self,
        model: nn.Module,
        names: dict[int, list[str]],
        call: Callable[..., Any],
        mesh: Mesh,
        tied: Mapping[str, Tensor],
        elsewhere: Elsewhere,
        last: int,
    ) -> None:
        super().__init__(dict.fromkeys(names, model), mesh, tied=tied)
        self._names = names
        self._call = call
        self._last = last
        self._elsewhere: Elsewhere
        vars(self)["_elsewhere"] = elsewhere  # not as a child

    def forward(self, stage: int, *inputs: Any, **shared: Any) -> Any:
        others = [name for number, own in self._names.items() if number != stage for name in own]
        aside = {
            name: _swap(self.model, name, self._elsewhere) for name in others
        }  # this rank's other stages
        self._elsewhere.in_a_stage = True
        try:
            output = self._call(self.model, stage == 0, *inputs, **shared)
        finally:
            self._elsewhere.in_a_stage = False
            for name, module in aside.items():
                _swap(self.model, name, module)
        if stage < self._last and isinstance(output, tuple | list) and len(output) == 1:
            raise ValueError(
                f"stage {stage} ends in a tuple of one, which would arrive as a bare tensor: return that"
            )
        return output
