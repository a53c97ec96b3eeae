"""The tokenizer that goes with an export. It is copied or saved, and no code that came with it is run."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from .files import checksum, flush
from .hub import TOKENIZER, VOCABULARIES, Wanted, download, is_hub_name, local_folder

COMMIT = "_lablib_commit"  # the attribute in which a model from the hub keeps its commit
_RECORD = ".tokenizer.sha256"  # what exports have put in a folder, to tell it from the user's own


def files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for pattern in TOKENIZER for path in folder.glob(pattern)}


def has_tokenizer(folder: Path) -> bool:
    """One that reads bytes has a config and no vocabulary."""
    return _has_vocabulary(folder) or (folder / "tokenizer_config.json").exists()


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARIES)


def open_tokenizer(given: object) -> Any:
    """A tokenizer, or its folder or hub name."""
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(given, PreTrainedTokenizerBase):
        return given
    if not isinstance(given, str | Path):
        raise TypeError(f"tokenizer= takes transformers' tokenizer, a folder or a hub name; got {given!r}")
    folder = local_folder(given, Wanted([*TOKENIZER, "config.json"], _has_vocabulary), missing_ok=True)
    if not has_tokenizer(folder):
        raise ValueError(f"{given} holds no tokenizer; give tokenizer= a folder or a hub name that has one")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def source_of(origin: str, commit: str | None) -> Path | None:
    """The folder with the tokenizer of the model that came from `origin`, if there is one."""
    if not origin:
        return None
    folder = Path(origin).expanduser()
    if is_hub_name(origin):
        with suppress(ValueError):
            # If it is not in the cache, it was a folder: fetch no stranger of that name.
            folder = download(origin, [], commit, cached=True)
            if not _has_vocabulary(folder):
                folder = download(origin, TOKENIZER, folder.name)
    return folder if has_tokenizer(folder) else None


def copy(source: Path, draft: Path) -> None:
    for name in files_in(source):
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, draft / name)


def checksums(folder: Path) -> set[str]:
    """A line for each file, as sha256sum prints it."""
    return {f"{checksum(folder / name)}  {name}" for name in files_in(folder)}


def is_users_own(folder: Path) -> bool:
    """Is there a tokenizer that no export put there?"""
    return has_tokenizer(folder) and not checksums(folder) <= _recorded(folder)


def record(folder: Path, new: Path) -> None:
    """Note the files in `new` before they move to `folder`, so that they are known even after a kill."""
    lines = _recorded(folder) | checksums(new)
    (new / _RECORD).write_text("\n".join(sorted(lines)) + "\n")
    flush(new / _RECORD)
    os.replace(new / _RECORD, folder / _RECORD)


def _recorded(folder: Path) -> set[str]:
    path = folder / _RECORD
    return set(path.read_text().splitlines()) if path.exists() else set()
