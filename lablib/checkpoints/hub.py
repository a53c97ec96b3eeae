"""Pretrained models' files, from Hugging Face's hub or in a folder. What is already in the cache needs no network."""

import glob
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

AGAIN = "Download or convert the model again."
SAFETENSORS = ["model.safetensors", "model.safetensors.index.json"]
# A model may have several sets of weights. The first of these counts, as it does for transformers.
WEIGHTS = [*SAFETENSORS, "pytorch_model.bin", "pytorch_model.bin.index.json"]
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
    weights: bool = False  # one set of them too


def local_folder(
    name_or_folder: str | Path, wanted: Wanted, *, revision: str | None = None, missing_ok: bool = False
) -> Path:
    """The folder that was given, or else the cache's folder for one commit of a hub model, downloaded if need be.

    missing_ok: what can only be a path is returned even if no folder is there, for the caller to refuse.
    """
    if revision is not None:
        _check_revision(revision, name_or_folder)
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir() or (missing_ok and not is_hub_name(name_or_folder)):
        return folder

    name = str(name_or_folder)
    with suppress(ValueError):
        folder = download(name, [], revision, cached=True)
        if wanted.is_complete(folder):
            return folder
    # A branch may move between two requests, so all but the first ask for the commit that it found.
    if wanted.check_config:  # before gigabytes of the wrong model
        folder = download(name, ["config.json"], revision)
        wanted.check_config(folder / "config.json")
        revision = folder.name
    if wanted.weights:
        return _download_with_weights(name, list(wanted.patterns), revision)
    return download(name, list(wanted.patterns), revision)


def _check_revision(revision: object, name_or_folder: str | Path) -> None:
    if not isinstance(revision, str):
        raise TypeError(f"revision is a string that names a branch, a tag or a commit; got {revision!r}")
    if not revision or re.search(r"^/|\.\.|\s", revision):  # git allows none of these
        raise ValueError(f"revision {revision!r} is no name of a branch, a tag or a commit")
    if not is_hub_name(name_or_folder):
        raise ValueError(
            f"a revision is for a model on the hub, but {name_or_folder} is a local path: "
            "leave the revision out, or give the model's hub name as a string"
        )


def _download_with_weights(name: str, patterns: list[str], revision: str | None) -> Path:
    for file in WEIGHTS:
        folder = download(name, [*patterns, file], revision)
        revision = folder.name
        if (folder / file).exists():
            break
    else:
        raise ValueError(f"{name!r} has no weights that lablib can read: none of {', '.join(WEIGHTS)}")
    missing = [glob.escape(path.name) for path in weight_files(folder) if not path.exists()]
    return download(name, missing, revision) if missing else folder


def is_hub_name(name_or_folder: str | Path) -> bool:
    could_be = isinstance(name_or_folder, str) and not name_or_folder.startswith((".", "/", "~"))
    return could_be and not Path(name_or_folder).is_dir()


def commit_of(name_or_folder: str | Path, folder: Path) -> str | None:
    """The commit that `local_folder` chose, after which the cache names a folder. A user's folder has none."""
    return folder.name if is_hub_name(name_or_folder) else None


def download(name: str, patterns: list[str], revision: str | None = None, *, cached: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    page = f"{constants.ENDPOINT}/{name}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=cached)
        )
    except errors.HFValidationError:
        problem = "is not a folder, nor a hub name such as EleutherAI/pythia-160m"
    except errors.GatedRepoError:  # a kind of RepositoryNotFoundError
        problem = f"is gated: ask for access at {page}, and once you have it, {log_in}"
    except errors.RepositoryNotFoundError:  # the hub says the same of a private model
        problem = (
            f"is not a folder, and the hub has no such model: check the spelling. If it is private, {log_in}"
        )
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision or 'main'!r}: its branches and tags are at {page}/tree/main"
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        first_line = str(error).strip().partition("\n")[0][:200]
        which = f"at revision {revision!r}" if revision else "is not a folder,"
        problem = (
            f"{which} is not in the cache, and could not be downloaded ({type(error).__name__}: {first_line}). "
            "Check the name and the network and try again, or give a folder."
        )
    raise ValueError(f"{name!r} {problem}")


def weight_files(folder: Path) -> list[Path]:
    """The folder's one file of weights, or the parts that its index lists."""
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None:
        raise ValueError(f"{folder} has no model.safetensors and no pytorch_model.bin. {AGAIN}")
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(part, str) for part in weight_map.values()):
        raise ValueError(f"{path}: weight_map must give each tensor's file. {AGAIN}")
    return sorted({folder / Path(part).name for part in weight_map.values()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is missing or is not a JSON object ({error}). {AGAIN}") from None
