"""Write a sharded model as a folder that plain transformers opens."""

import filecmp
import os
import re
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.machinery.gathers import all_gather_json
from ..comm.mesh import all_ranks
from ..layers.record import mesh_of
from ..policies.machinery.adapters import is_peft_model
from ..transport.torch_internals import COMPILED_CHILD
from ..transport.transformers_internals import tied_weights
from . import tokenizer_files
from .copies import check_copies
from .files import flush, locked
from .state import check_storable, gather, model_entries, unwrapped, without_wrappers
from .together import together, writing

_ENTRY_FILES = {
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
}  # transformers finds the weights by these
_WEIGHTS = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
_DRAFT = r"\.export-[0-9a-f]{32}"


def export_pretrained(folder: str | Path, model: nn.Module, *, tokenizer: Any = None) -> None:
    """Write a folder that transformers' `from_pretrained` loads. Each rank holds the whole model while it runs.

    Of a model of peft it writes only the adapter, for `PeftModel.from_pretrained`.
    tokenizer: one of transformers', or its folder or hub name. By default, the one that the model came with.
    """
    model = without_wrappers(model)
    inner = unwrapped(model)
    everyone = all_ranks(mesh_of(model))
    with together(everyone):
        folder = Path(folder)
        if not hasattr(inner, "save_pretrained"):
            raise TypeError(
                f"a {type(inner).__name__} is not a transformers model; save its full_state_dict instead"
            )
        entries = model_entries(model)
        check_storable(entries)
        if everyone.index == 0 and tokenizer is not None:
            tokenizer = tokenizer_files.open_tokenizer(tokenizer)
    check_copies(entries, everyone)
    state = gather(model, entries)

    warning = None
    with writing(folder, everyone):
        if everyone.index == 0:
            warning = _write(folder, inner, state, tokenizer)
    warning = all_gather_json(warning, everyone)[0]
    if warning:
        warnings.warn(warning, stacklevel=2)


def _write(folder: Path, model: Any, state: dict[str, Tensor], tokenizer: Any) -> str | None:
    """Fill a hidden folder, and then move its files into place. Returns a warning, if one is due."""
    origin = model.config.name_or_path
    commit = getattr(model, tokenizer_files.COMMIT, None)
    source = tokenizer_files.source_of(origin, commit) if tokenizer is None else None
    draft = folder / f".export-{uuid.uuid4().hex}"
    new = draft / "new"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        for path in folder.iterdir():
            if re.fullmatch(_DRAFT, path.name):  # of an export that was killed
                shutil.rmtree(path, ignore_errors=True)
        try:
            new.mkdir(parents=True)
            if is_peft_model(model):
                _save_adapter(new, model, state)
            else:
                _save_model(new, model, state)
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            elif source:
                tokenizer_files.copy(source, new)
            stale, warning = _settle_tokenizer(folder, new, named=tokenizer is not None)
            if not is_peft_model(model):  # an adapter may well lie beside its base model
                stale |= {path.name for path in folder.iterdir() if re.fullmatch(_WEIGHTS, path.name)}
            _move_in(folder, new, stale, aside=draft / "old")
            shutil.rmtree(draft, ignore_errors=True)
        except BaseException:
            shutil.rmtree(new, ignore_errors=True)
            if not _files_under(draft):  # any would be old files that could not be put back
                shutil.rmtree(draft, ignore_errors=True)
            raise
        reads_text = model.main_input_name == "input_ids" or model.can_generate()
        if origin and reads_text and not tokenizer_files.has_tokenizer(folder):
            return f"found no tokenizer in {origin}, so {folder} has none; name one with tokenizer="
    return warning


def _save_adapter(new: Path, model: Any, state: dict[str, Tensor]) -> None:
    type(model).save_pretrained(model, str(new), state_dict=state)  # it picks the adapter's weights
    (new / "README.md").unlink(missing_ok=True)  # an empty model card, which must not replace the user's


def _save_model(new: Path, model: Any, state: dict[str, Tensor]) -> None:
    state = {
        name.replace(f"{COMPILED_CHILD}.", ""): value for name, value in state.items()
    }  # compiled submodules
    with torch.device("meta"):
        whole = type(model)(model.config)
    whole.generation_config = getattr(model, "generation_config", None)
    whole.should_save_on_this_rank = lambda _: True  # transformers would write nothing on any rank but 0
    for name, source in tied_weights(whole).items():
        if name in state and source in state and torch.equal(state[name], state[source]):
            state[name] = state[source]  # stages hold separate copies of a tied weight
    weights = (state[name] for name, _ in whole.named_parameters() if name in state)
    dtype = next(weight.dtype for weight in weights if weight.is_floating_point())
    whole.to(dtype).save_pretrained(new, state_dict=state)


def _settle_tokenizer(folder: Path, new: Path, named: bool) -> tuple[set[str], str | None]:
    """Whose tokenizer will the folder hold? Returns the files that must go, and a warning if one is due."""
    ours = tokenizer_files.checksums(new)
    if not named and tokenizer_files.is_users_own(folder):
        for name in tokenizer_files.files_in(new):
            (new / name).unlink()
        if ours and ours != tokenizer_files.checksums(folder):
            return set(), f"{folder} keeps the tokenizer that was there; to replace it, pass tokenizer="
        return set(), None

    if ours:
        tokenizer_files.record(folder, new)
    still_fits = not ours and _same(folder, new, "config.json")
    if still_fits or not tokenizer_files.has_tokenizer(folder):
        return set(), None
    return tokenizer_files.files_in(folder), None


def _move_in(folder: Path, new: Path, stale: set[str], aside: Path) -> None:
    """If only the weights are new, that is one rename. If not, the folder has no weights until all is in place."""
    names = _files_under(new)
    arriving = {name for name in names if name in _ENTRY_FILES or not _same(folder, new, name)}
    leaving = {name for name in (stale - names) | arriving if (folder / name).is_file()}
    for name in arriving:
        flush(new / name)
    if len(arriving | leaving) == 1:
        (name,) = arriving
        os.replace(new / name, folder / name)
    else:
        moves = [(folder / name, aside / name) for name in reversed(_in_order(leaving))]
        moves += [(new / name, folder / name) for name in _in_order(arriving)]
        _move_all_or_none(moves)
    flush(folder)


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    done = []
    try:
        for here, there in moves:
            there.parent.mkdir(parents=True, exist_ok=True)
            os.replace(here, there)
            done.append((here, there))
    except BaseException:
        for here, there in reversed(done):  # if one fails, the old weights stay out
            os.replace(there, here)
        raise


def _in_order(names: set[str]) -> list[str]:
    return sorted(names - _ENTRY_FILES) + sorted(names & _ENTRY_FILES)


def _files_under(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def _same(folder: Path, new: Path, name: str) -> bool:
    both_exist = (folder / name).is_file() and (new / name).is_file()
    return both_exist and filecmp.cmp(folder / name, new / name, shallow=False)
