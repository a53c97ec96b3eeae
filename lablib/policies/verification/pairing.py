"""Which part of the whole model is each part of the split one, and how is each of the two called?"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...comm import Axis
from ...comm.machinery.gathers import all_gather_json
from ...models.t5_masks import T5Masks
from ...pipeline.actions import Action
from ...pipeline.pipeline import Pipeline
from ...pipeline.schedule import Schedule
from ...pipeline.stages import Stages
from ..stages import Elsewhere


class Pairing(NamedTuple):
    """All by their names in the whole model."""

    weights: dict[str, Tensor]  # this rank's
    buffers: dict[str, Tensor]
    modules: dict[str, nn.Module]
    trained: set[str]  # on any stage
    unpaired: list[str]


def pair_up(split: nn.Module, whole: nn.Module, stages: Axis) -> Pairing:
    """By name if the names agree, also without a wrapper's or a stage's prefix; otherwise by order."""
    inner = split.model if isinstance(split, Stages) else split
    own = dict(inner.named_parameters())
    rows = all_gather_json([[name, p.requires_grad] for name, p in own.items()], stages)
    trained = {name: flag for row in rows for name, flag in row}
    names = (
        sorted(trained, key=_stage_number)
        if type(inner) is nn.ModuleDict and inner is not split
        else list(trained)
    )
    canonical = {p: name for name, p in whole.named_parameters()}
    theirs = {name: canonical[p] for name, p in whole.named_parameters(remove_duplicate=False)}

    modules = {name: module for name, module in inner.named_modules() if not _is_cut(module)}
    renamings: list[Callable[[str], str]] = [str, _without_prefix]
    for rename in renamings:
        if {theirs.get(rename(name)) for name in names} == set(canonical.values()):
            break
    else:
        rename = _by_order(names, list(canonical.values())) if len(names) == len(canonical) else str
    known = {name for name, _ in whole.named_modules()} - {""}
    paired = {name: theirs[rename(name)] for name in names if rename(name) in theirs}
    saved = whole.state_dict().keys() & dict(whole.named_buffers()).keys()
    return Pairing(
        buffers={rename(name): buffer for name, buffer in inner.named_buffers() if rename(name) in saved},
        weights={paired[name]: weight for name, weight in own.items() if name in paired},
        modules={rename(name): module for name, module in modules.items() if name and rename(name) in known},
        trained={paired[name] for name in paired if trained[name]},
        unpaired=[
            *(n for n in canonical.values() if n not in paired.values()),
            *(n for n in names if n not in paired),
        ],
    )


def _stage_number(name: str) -> int:
    return int(name.partition(".")[0])


def _without_prefix(name: str) -> str:
    return name.partition(".")[2]


def _by_order(ours: Sequence[str], theirs: Sequence[str]) -> Callable[[str], str]:
    pairs = dict(zip(ours, theirs))
    owners = {a.rpartition(".")[0]: b.rpartition(".")[0] for a, b in pairs.items()}
    return lambda name: pairs.get(name) or owners.get(name, "")


def _is_cut(module: nn.Module) -> bool:
    return any(isinstance(part, Elsewhere) for part in module.modules())


def stage_arguments(
    whole: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """The first stage's inputs; and the keywords for the whole model, and for the stages, which compute no loss."""
    if not hasattr(whole, "config"):
        return args, kwargs, kwargs
    model: Any = whole
    kwargs = dict(kwargs)
    args = args or (kwargs.pop("input_ids"),)
    labels = kwargs.pop("labels", None)
    if model.config.model_type != "t5":
        return args, kwargs, kwargs
    if labels is not None and "decoder_input_ids" not in kwargs:
        kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    if kwargs.keys() >= set(T5Masks._fields):
        masks = T5Masks(*map(kwargs.pop, T5Masks._fields))
        kwargs["attention_mask"], kwargs["decoder_attention_mask"] = masks.to_transformers()
    shared = dict(kwargs)
    if "attention_mask" in shared:
        padding = (shared.pop("attention_mask") == 0)[:, None, None, :]
        shared["encoder_attn_mask"] = shared["encoder_decoder_attn_mask"] = padding
    if "decoder_attention_mask" in shared:
        shared["decoder_attn_mask"] = (shared.pop("decoder_attention_mask") == 0)[:, None, None, :]
    return args, kwargs, shared


def one_microbatch(stages: Stages, loss: Callable[..., Tensor]) -> Pipeline:
    rows = []
    for numbers in all_gather_json(stages.numbers, stages.mesh["pp"]):
        rows.append([Action("F", 0, n) for n in numbers] + [Action("B", 0, n) for n in reversed(numbers)])
    return Pipeline(stages, Schedule(rows), loss, reduction="sum")
