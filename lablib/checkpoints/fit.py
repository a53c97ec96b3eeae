"""Is this the checkpoint of this model and this optimiser? If not, every rank is told before anything changes."""

from collections.abc import Mapping

from torch import Tensor

from ..comm import Axis
from ..comm.machinery.gathers import all_gather_json
from ..sharding.placement import layout_of
from .archive import Archive
from .optimizer_settings import Grouping, members
from .state import names_of
from .together import together


def check(
    saved: Archive,
    state: Mapping[str, object],
    ties: Mapping[Tensor, str],
    outside: Mapping[Tensor, str],
    grouping: Grouping | None,
    everyone: Axis,
) -> None:
    names = names_of(state)
    own_ties = {tie: names[weight][0] for weight, tie in ties.items() if weight in names}
    reports = all_gather_json([list(state), own_ties, list(outside.values())], everyone)
    all_names, all_ties, all_outside = zip(*reports)
    with together(everyone):
        _check_weights(saved, state, set().union(*all_names))
        _check_outside(saved, outside, set().union(*all_outside))
        if grouping:
            _check_kind(saved, grouping)
    with together(everyone):  # only now are the other stages' names known to be in the checkpoint
        for aliases in names.values():
            _check_tie(saved, aliases)
        for tie in own_ties:
            _check_tie(saved, sorted({theirs[tie] for theirs in all_ties if tie in theirs}))


def _check_weights(saved: Archive, state: Mapping[str, object], anywhere: set[str]) -> None:
    stored = set(saved.names("model/"))
    for name, value in state.items():
        if not isinstance(value, Tensor) or name.endswith("_extra_state"):  # which may change its shape
            if name not in stored:
                raise ValueError(f"{saved.folder} has no {name}; it is another model's checkpoint")
        elif saved.shape(f"model/{name}") != layout_of(value).shape:
            raise ValueError(
                f"{saved.folder} has no {name} of shape {layout_of(value).shape}; it is another model's checkpoint"
            )
        elif value.is_meta:
            raise ValueError(f"{name} is on the meta device, which holds no values; call to_empty first")
    unused = stored - anywhere
    if unused:
        raise ValueError(
            f"{saved.folder} holds {min(unused)}, which this model lacks; it is another model's checkpoint"
        )


def _check_tie(saved: Archive, aliases: list[str]) -> None:
    for name in aliases[1:]:
        if not saved.same(f"model/{aliases[0]}", f"model/{name}"):
            raise ValueError(
                f"{saved.folder} has different {aliases[0]} and {name}, which this model ties; "
                "make it with load_sharded"
            )


def _check_outside(saved: Archive, outside: Mapping[Tensor, str], anywhere: set[str]) -> None:
    stored = set(saved.names("outside/"))
    if not stored or not anywhere:
        return
    shapes_fit = all(saved.shape(f"outside/{name}") == layout_of(p).shape for p, name in outside.items())
    if stored != anywhere or not shapes_fit:
        raise ValueError(
            f"this optimiser's parameters outside the model are not those in {saved.folder}. They have no names, "
            "so give each stage the same ones in the same order, or leave them out."
        )


def _check_kind(saved: Archive, ours: Grouping) -> None:
    """Stages may have optimisers of different classes. Those that had our parameters count."""
    if saved.version == 1:
        groups = saved.contents["groups"]
        found = [(saved.contents.get("optimizer", ours["kind"]), len(groups))] if groups else []
    else:
        groupings = saved.contents["optimizers"]
        related = [theirs for theirs in groupings if members(theirs) & members(ours)]
        alike = [theirs for theirs in groupings if theirs["kind"] == ours["kind"]]
        found = [(theirs["kind"], len(theirs["groups"])) for theirs in related or alike or groupings]
    advice = f"so it cannot fill this {ours['kind']}; leave that out to load only the weights"
    if not found:
        raise ValueError(f"{saved.folder} holds no optimiser, {advice}")
    for kind, count in found:
        if kind != ours["kind"]:
            raise ValueError(
                f"{saved.folder} holds the state of {kind} with {count} parameter group(s), {advice}"
            )
