"""The ranks write one checkpoint between them: each its own file, and then the first rank the manifest."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from ..comm import Axis
from ..comm.machinery.gathers import all_gather_json
from . import archive
from .copies import Copy, Entry
from .files import locked
from .together import writing


def write(
    folder: Path, entries: Sequence[Entry], chosen: Sequence[Copy], contents: dict[str, Any], everyone: Axis
) -> None:
    """Write the `chosen` copies of the ranks' `entries`, with the rest of the manifest's `contents`."""
    file = f"rank-{everyone.index}.safetensors"
    ours = {copy.key for copy in chosen if copy.rank == everyone.index}
    tensors, index = _own_part([entry for entry in entries if entry.key in ours], file)
    data = all_gather_json(archive.new_name(), everyone)[0]
    with ExitStack() as lock:
        with writing(folder, everyone):
            if everyone.index == 0:
                folder.mkdir(parents=True, exist_ok=True)
                lock.enter_context(locked(folder))  # other jobs, or ranks with a whole model, wait their turn
                archive.check_replaceable(folder)
        try:
            with writing(folder, everyone):
                index["files"] = {file: archive.write_shards(folder / data / file, tensors)}
            contents |= _join_indices(all_gather_json(index, everyone))
            with writing(folder, everyone):
                if everyone.index == 0:
                    archive.commit(folder, data, contents)
        except Exception:
            archive.discard(folder, data)  # or a full disk would stay full
            raise


def _own_part(entries: Sequence[Entry], file: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors for this rank's file, and what the manifest says of them."""
    tensors = {}
    index: dict[str, Any] = {"tensors": {}, "values": {}}
    first_keys: dict[Tensor, str] = {}
    for entry in entries:
        if entry.layout and isinstance(entry.value, Tensor):
            stored_as = first_keys.setdefault(entry.value, entry.key)  # a tied weight is written once
            tensors[stored_as] = entry.value
            block = [file, stored_as, entry.ranges()]
            index["tensors"][entry.key] = {"shape": entry.layout.shape, "blocks": [block]}
        else:
            index["values"][entry.key] = entry.value
    return tensors, index


def _join_indices(indices: Sequence[dict[str, Any]]) -> dict[str, Any]:
    whole: dict[str, Any] = {"files": {}, "tensors": {}, "values": {}}
    for index in indices:
        whole["files"] |= index["files"]
        whole["values"] |= index["values"]
        for key, entry in index["tensors"].items():
            joined = whole["tensors"].setdefault(key, {"shape": entry["shape"], "blocks": []})
            joined["blocks"] += entry["blocks"]
    return whole
