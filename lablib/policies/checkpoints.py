"""Save a sharded run, resume it on any mesh, and export it for plain transformers. Every rank makes each call."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..comm import Axis, Mesh
from ..comm.collectives import all_gather_json
from ..comm.mesh import all_ranks
from ..layers.clipping import is_first_copy
from ..layers.record import mesh_of
from ..pipeline.stages import Stages
from ..sharding.layout import Layout
from ..sharding.placement import layout_of, whole_layout
from ..sharding.randomness import RandomStream
from . import archive
from .state import full_state_dict, unwrapped


def save_checkpoint(
    folder: str | Path, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, extra: Any = None
) -> None:
    """Each rank writes its own blocks. `extra` is any JSON value, such as the step; `load_checkpoint` returns it."""
    folder, mesh, inner = Path(folder), mesh_of(model), unwrapped(model)
    everyone = all_ranks(mesh)
    contents = _plain({"extra": extra, **_describe(optimizer), "files": {}, "tensors": {}, "streams": {}})
    file, data = f"rank-{everyone.index}.safetensors", all_gather_json(archive.new_name(), everyone)[0]

    tensors, entries, stored_as = {}, {}, dict[int, str]()
    for key, tensor, layout in _state(inner, optimizer):
        if is_first_copy(layout, mesh):  # of the ranks that hold a block, one writes it
            tensors[stored_as.setdefault(id(tensor), key)] = tensor  # and a tied weight only once
            ranges = [[[r.start, r.stop] for r in dim] for dim in layout.ranges()]
            entries[key] = {"shape": layout.shape, "blocks": [[file, stored_as[id(tensor)], ranges]]}
    streams = {name: stream.state for name, stream in _streams(inner).items()}

    try:
        sums = _together(everyone, folder, lambda: archive.write_shards(folder / data / file, tensors))
        reports = all_gather_json([file, entries, streams], everyone)
        for checksum, (their_file, their_entries, their_streams) in zip(sums, reports):
            contents["files"][their_file] = checksum
            contents["streams"] = their_streams | contents["streams"]
            for key, entry in their_entries.items():
                contents["tensors"].setdefault(key, {**entry, "blocks": []})["blocks"] += entry["blocks"]
        _together(
            everyone, folder, lambda: None if everyone.index else archive.commit(folder, data, contents)
        )
    except OSError:
        archive.discard(folder, data)  # or a full disk would stay full
        raise


@torch.no_grad()
def load_checkpoint(
    folder: str | Path, model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Fill a sharded (or whole) model and its optimiser. Everything is checked before anything is changed."""
    saved, inner = archive.Archive(Path(folder)), unwrapped(model)
    state = inner.state_dict(keep_vars=True)
    names = {tensor: name for name, tensor in state.items()}  # one name for each tied weight
    problem = _misfit(saved, state, names, isinstance(model, Stages)) or _other_optimizer(saved, optimizer)
    if problem:
        raise ValueError(f"{folder} {problem}")

    for tensor, name in names.items():
        tensor.copy_(layout_of(tensor).shard(saved.read(f"model/{name}")))
    for name, stream in _streams(inner).items():
        stream.state = saved.contents["streams"].get(name, stream.state)
    if optimizer:
        new = optimizer.state_dict()
        for group, own, theirs in zip(new["param_groups"], optimizer.param_groups, saved.contents["groups"]):
            group |= {key: tuple(v) if isinstance(v, list) else v for key, v in theirs.items()}
            for number, parameter in zip(group["params"], own["params"]):
                wholes = saved.read_all(f"optimizer/{names.get(parameter)}/")
                new["state"][number] = {k: layout_of(parameter).shard(t) if t.ndim else t for k, t in wholes}
        optimizer.load_state_dict(new)
    return saved.contents["extra"]


def export_pretrained(folder: str | Path, model: nn.Module) -> None:
    """Write a folder that transformers' `from_pretrained` loads. Each rank holds the whole model while it runs."""
    folder, mesh, inner = Path(folder), mesh_of(model), unwrapped(model)
    if not hasattr(inner, "save_pretrained"):
        raise TypeError(
            f"a {type(inner).__name__} is not a transformers model; save its full_state_dict instead"
        )
    everyone, state = all_ranks(mesh), full_state_dict(model)

    def write() -> None:
        with torch.device("meta"):
            whole = type(inner)(inner.config)
        whole.generation_config = getattr(inner, "generation_config", None)
        for name, twin in (whole._tied_weights_keys or {}).items():
            if torch.equal(state[name], state[twin]):  # stages hold separate copies of a tied weight
                state[name] = state[twin]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            whole.to(next(iter(state.values())).dtype).save_pretrained(draft, state_dict=state)
            for file in Path(draft).iterdir():
                os.replace(file, folder / file.name)

    _together(everyone, folder, lambda: None if everyone.index else write())


def _state(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Iterator[tuple[str, Tensor, Layout]]:
    """An optimiser's moments are laid out as their weight is. Its counters are whole."""
    for name, weight in model.state_dict(keep_vars=True).items():
        yield f"model/{name}", weight, layout_of(weight)
        for key, value in (optimizer.state.get(weight, {}) if optimizer else {}).items():
            if not isinstance(value, Tensor) or value.shape not in ((), weight.shape):
                kind = type(optimizer).__name__
                raise ValueError(f"{kind}'s {key!r} is not one number per weight, so cannot be resharded")
            layout = layout_of(weight) if value.shape == weight.shape else whole_layout(value, Mesh())
            yield f"optimizer/{name}/{key}", value, layout


def _describe(optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    if optimizer is None:
        return {"optimizer": None, "groups": None}
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the third argument is an optimiser, not {optimizer!r}; pass other values as extra=")
    groups = [
        {k: v.item() if isinstance(v, Tensor) else v for k, v in group.items() if not k.startswith("param")}
        for group in optimizer.param_groups
    ]
    return {"optimizer": type(optimizer).__name__, "groups": groups}


def _plain(contents: dict[str, Any]) -> dict[str, Any]:
    """As it will be read back."""
    try:
        return json.loads(json.dumps(contents))
    except TypeError as error:
        raise TypeError(f"extra must be plain JSON (numbers, strings, lists, dicts): {error}") from None


def _misfit(
    saved: archive.Archive, state: dict[str, Tensor], names: dict[Tensor, str], part: bool
) -> str | None:
    keys = {key.removeprefix("model/") for key in saved.contents["tensors"] if key.startswith("model/")}
    for name, tensor in state.items():
        if name not in keys or saved.shape(f"model/{name}") != layout_of(tensor).shape:
            return f"has no {name} of shape {layout_of(tensor).shape}; it is another model's checkpoint"
    if not part and (unused := keys - set(state)):
        return f"holds {min(unused)}, which this model lacks; it is another model's checkpoint"
    for name, tensor in state.items():
        if not saved.same(f"model/{name}", f"model/{names[tensor]}"):
            return (
                f"has different {name} and {names[tensor]}, which this model ties; make it with load_sharded"
            )
    return None


def _other_optimizer(saved: archive.Archive, optimizer: torch.optim.Optimizer | None) -> str | None:
    ours, groups = _describe(optimizer), saved.contents["groups"] or ()
    kind = saved.contents.get("optimizer", ours["optimizer"])
    if optimizer is None or (kind, len(groups)) == (ours["optimizer"], len(ours["groups"])):
        return None
    theirs = f"the state of {kind} with {len(groups)} parameter group(s)" if groups else "no optimiser"
    return (
        f"holds {theirs}, so it cannot fill this {ours['optimizer']}; leave that out to load only the weights"
    )


def _together(everyone: Axis, folder: Path, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If one fails, all raise, so that none goes on as if it had saved."""
    try:
        result, problem = work(), None
    except (OSError, SafetensorError) as error:
        result, problem = None, f"could not write to {folder}: {error}. An earlier save there is still whole."
    results, problems = zip(*all_gather_json([result, problem], everyone))
    if any(problems):
        raise OSError(next(filter(None, problems)))
    return list(results)


def _streams(model: nn.Module) -> dict[str, RandomStream]:
    found = {name: getattr(module, "stream", None) for name, module in model.named_modules()}
    return {name: stream for name, stream in found.items() if isinstance(stream, RandomStream)}
