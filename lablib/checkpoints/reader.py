"""The one reader of pretrained weights. It lists a folder's tensors, and maps any of them.

`reader.map(key).read(layout)` gives this rank's block, whichever format the files have.
"""

import pickle
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .hub import AGAIN, weight_files
from .mapped import MappedTensor

Shapes = dict[str, tuple[int, ...]]
_DAMAGED = "{path} is missing, truncated or damaged ({error}). " + AGAIN


class Source(Protocol):
    """A file or a folder that holds tensors in one format."""

    path: Path
    shapes: Shapes

    def map(self, key: str) -> MappedTensor: ...


class Reader:
    """The tensors of several sources, by key."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.shapes: Shapes = {}
        self._sources: dict[str, Source] = {}
        for source in sources:
            self.shapes |= source.shapes
            self._sources |= dict.fromkeys(source.shapes, source)

    def __contains__(self, key: str) -> bool:
        return key in self.shapes

    def map(self, key: str) -> MappedTensor:
        return self._sources[key].map(key)

    def path_of(self, key: str) -> Path:
        return self._sources[key].path


def open_weights(
    folder: Path, *, allow_bin: bool = False, keep_open: ExitStack | None = None, damaged: str = _DAMAGED
) -> Reader:
    """The weights in a transformers folder, in one file or many.

    allow_bin: where there are no safetensors, read torch's .bin files. No code in them is ever run.
    keep_open: hold safetensors files open until this stack closes, so that replacing them does no harm.
        Without it a file is mapped anew for each tensor, so that its pages do not pile up.
    damaged: the message for a file that cannot be opened.
    """
    names = ["model.safetensors"]
    if allow_bin:
        names.append("pytorch_model.bin")
    sources: list[Source] = []
    for path in weight_files(folder, *names):
        try:
            if allow_bin and path.suffix != ".safetensors":
                sources.append(_BinFile(path))
            else:
                sources.append(_SafetensorsFile(path, keep_open))
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise ValueError(damaged.format(path=path, error=error)) from None
    return Reader(sources)


class _SafetensorsFile:
    def __init__(self, path: Path, keep_open: ExitStack | None) -> None:
        self.path = path
        self._kept: safe_open | None = None
        with ExitStack() as briefly:
            file = (keep_open or briefly).enter_context(safe_open(path, "pt"))
            keys = file.keys()
            self.shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        if keep_open:
            self._kept = file

    def map(self, key: str) -> MappedTensor:
        if self._kept is not None:
            return MappedTensor([self._kept.get_tensor(key)])
        with safe_open(self.path, "pt") as file:
            return MappedTensor([file.get_tensor(key)])


class _BinFile:
    """What `torch.save` wrote. It is a pickle, so torch is told to build nothing but tensors from it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loaded: dict[str, Tensor] | None = None
        try:
            self.shapes = {key: tuple(tensor.shape) for key, tensor in self._tensors().items()}
        except (pickle.UnpicklingError, AttributeError):
            raise ValueError(
                f"{path} holds something other than tensors, and was not loaded. {AGAIN}"
            ) from None

    def map(self, key: str) -> MappedTensor:
        return MappedTensor([self._tensors()[key]])

    def _tensors(self) -> dict[str, Tensor]:
        if zipfile.is_zipfile(self.path):
            return torch.load(self.path, "cpu", weights_only=True, mmap=True)
        if self._loaded is None:  # the format from before torch 1.6 can only be read whole
            self._loaded = torch.load(self.path, "cpu", weights_only=True)
        return self._loaded
