"""From a name or a folder to a checked checkpoint. What is already in the cache needs no network."""

from contextlib import suppress
from pathlib import Path

from ..checkpoints.hub import SAFETENSORS, download
from .checkpoint import Checkpoint
from .config_files import read_config_json
from .converted import Converted

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


def open_checkpoint(name_or_folder: str | Path) -> Checkpoint | Converted:
    if (folder := Path(name_or_folder).expanduser()).is_dir():
        if not any((folder / name).exists() for name in ("config.json", "config.ini")):
            inside = "".join(f" Try {path.parent}." for path in sorted(folder.glob("*/config.*"))[:1])
            raise ValueError(
                f"{folder} has no config.json and no config.ini, so it is no checkpoint.{inside}"
            )
        return Converted(folder) if (folder / "config.ini").exists() else Checkpoint(folder)
    name = str(name_or_folder)
    with suppress(ValueError):
        if has_tokenizer(folder := download(name, [], cached=True)):
            return Checkpoint(folder)
    folder = download(name, ["config.json"])
    read_config_json(folder / "config.json")  # before gigabytes of the wrong model
    download(name, [*TOKENIZER_FILES, *SAFETENSORS])
    if not any(folder.glob("model*.safetensors")):
        download(name, ["pytorch_model*.bin", "pytorch_model.bin.index.json"])
    return Checkpoint(folder)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "vocab.json").exists()
