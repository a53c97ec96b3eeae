"""Pretrained models' files, from Hugging Face's hub or in a folder. What is already in the cache needs no network."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

AGAIN = "Download or convert the model again."
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
BINS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
VOCABULARIES = [
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
]
TOKENIZER = [
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "entity_vocab.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


class Wanted(NamedTuple):
    """The files that a caller needs from the hub."""

    patterns: Sequence[str]
    is_complete: Callable[[Path], bool]  # will the cached folder do? A ValueError counts as no
    check_config: Callable[[Path], object] | None = None  # may refuse config.json, before the rest is fetched
    if_no_safetensors: Sequence[str] = ()  # more patterns, for a model that has none


def local_folder(name_or_folder: str | Path, wanted: Wanted, *, missing_ok: bool = False) -> Path:
    """The folder that was given, or else the hub model's folder in the cache, downloaded if need be.

    missing_ok: what can only be a path is returned even if no folder is there, for the caller to refuse.
    """
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir() or (missing_ok and not is_hub_name(name_or_folder)):
        return folder

    name = str(name_or_folder)
    with suppress(ValueError):
        folder = download(name, [], cached=True)
        if wanted.is_complete(folder):
            return folder
    if wanted.check_config:  # before gigabytes of the wrong model
        wanted.check_config(download(name, ["config.json"]) / "config.json")
    folder = download(name, list(wanted.patterns))
    if wanted.if_no_safetensors and not any(folder.glob("model*.safetensors")):
        download(name, list(wanted.if_no_safetensors))
    return folder


def is_hub_name(name_or_folder: str | Path) -> bool:
    could_be = isinstance(name_or_folder, str) and not name_or_folder.startswith((".", "/", "~"))
    return could_be and not Path(name_or_folder).is_dir()


def download(name: str, patterns: list[str], cached: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=cached))
    except errors.HFValidationError:
        problem = "nor a hub name such as EleutherAI/pythia-160m"
    except errors.RepositoryNotFoundError:
        problem = "and the hub has no such model: check the spelling"
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        first_line = str(error).strip().partition("\n")[0][:200]
        problem = (
            f"is not in the cache, and could not be downloaded ({type(error).__name__}: {first_line}). "
            "Check the name and the network and try again, or give a folder."
        )
    raise ValueError(f"{name!r} is not a folder, {problem}")


def weight_files(folder: Path, *names: str) -> list[Path]:
    """The first of `names` that is there: that file, or the parts that its index lists."""
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
                raise ValueError(f"{index}: weight_map must give each tensor's file. {AGAIN}")
            parts = weight_map.values()
            return sorted({folder / Path(part).name for part in parts})
    raise ValueError(f"{folder} has no {' and no '.join(names)}. {AGAIN}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is missing or is not a JSON object ({error}). {AGAIN}") from None
