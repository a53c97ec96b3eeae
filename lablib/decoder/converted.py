"""FasterTransformer's converted folders: raw arrays, a file per weight and tensor rank, and config.ini."""

import math
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.hub import AGAIN
from .checkpoint import ALL, check_layers, shapes
from .config_files import read_config_ini

_RENAMED = {
    "embed_in.weight": "wte",
    "embed_out.weight": "lm_head.weight",
    "final_layer_norm.weight": "final_layernorm.weight",
    "final_layer_norm.bias": "final_layernorm.bias",
}
_BY_ROWS, _BY_COLUMNS = ("query_key_value.", "dense_h_to_4h."), ("dense.weight", "dense_4h_to_h.weight")
_DIVIDED = ("dense.bias", "dense_4h_to_h.bias")  # stored divided by the degree, for each rank to add


class Converted:
    """Reads as a `Checkpoint` does, whatever tensor-parallel degree the folder was written for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        ini = folder / "config.ini"
        self.config, self._dtype = read_config_ini(ini)
        check_layers(ini, "num_layer", self.config.layers, (path.name for path in folder.glob("model.*.bin")))
        self._shapes = dict(shapes(self.config))
        shards = [path.name.split(".")[-2] for path in folder.glob("model.layers.0.*.weight.*.bin")]
        self._degree = 1 + max((int(shard) for shard in shards if shard.isdecimal()), default=0)
        for key, size in ("head_num", self.config.heads), ("inter_size", self.config.inner):
            if size % self._degree:
                raise ValueError(
                    f"in {ini}, {key} is {size}, but the files are cut into {self._degree} equal parts: correct it"
                )
        for name in self._shapes:
            self._check_files(name)
        # Only a warning: an earlier conversion into the same folder leaves these files behind too.
        if not self.config.parallel_residual and any(folder.glob("*.mlp.attention.bias.sum.bin")):
            warnings.warn(
                f"in {ini}, use_gptj_residual is 0, but the *.bias.sum.bin files beside it are those of a model "
                "with 1. With the wrong value it decodes nonsense: correct it, or if 0 is right, delete them.",
                stacklevel=4,
            )

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        paths, shape = self._paths(name), self._shapes[name]
        if not paths:
            return torch.zeros(shape, device="cpu")[rows]
        files = [np.memmap(path, self._dtype, "r") for path in paths]
        if "query_key_value" in name:  # [in, 3, head, d] there, and [head, 3, d, in] here
            d = self.config.head_size
            start, stop, _ = rows.indices(shape[0])
            blocks = [
                f.reshape(-1, 3, self.config.heads // self._degree, d).transpose(2, 1, 3, 0) for f in files
            ]
            part = _join(blocks, slice(start // (3 * d), stop // (3 * d))).reshape(-1, *shape[1:])
        elif "dense_h_to_4h" in name:
            part = _join([file.reshape(*shape[1:], -1).T for file in files], rows)
        elif name.endswith(_BY_COLUMNS):
            part = _join([file.reshape(-1, shape[0]) for file in files], columns).T
        else:
            part = _join([files[0].reshape(shape)], rows)
        tensor = torch.from_numpy(np.ascontiguousarray(part))
        return tensor.float() * self._degree if name.endswith(_DIVIDED) else tensor

    def _check_files(self, name: str) -> None:
        paths = self._paths(name)
        for path in paths:
            if not path.exists():
                is_sum = path.name.endswith(".sum.bin")
                reason = ", and use_gptj_residual in config.ini calls for it" if is_sum else ""
                raise ValueError(f"{path} is missing{reason}. {AGAIN}")
            size = math.prod(self._shapes[name]) // len(paths) * self._dtype.itemsize
            if path.stat().st_size != size:
                key = "vocab_size" if name.startswith("embed_") else "inter_size"
                raise ValueError(
                    f"{path} has {path.stat().st_size} bytes, but config.ini makes it {size}. Check head_num, "
                    f"size_per_head, {key} and weight_data_type, or convert the model again."
                )

    def _paths(self, name: str) -> list[Path]:
        if any(word in name for word in _BY_ROWS + _BY_COLUMNS):
            return [self.folder / f"model.{name}.{shard}.bin" for shard in range(self._degree)]
        if self.config.parallel_residual and name.endswith(_DIVIDED):  # one file holds the sum of the two
            both = name.replace("attention.dense.bias", "mlp.attention.bias.sum")
            return [] if both == name else [self.folder / f"model.{both}.bin"]
        return [self.folder / f"model.{_RENAMED.get(name, name)}.bin"]


def _join(blocks: list[np.ndarray], wanted: slice) -> np.ndarray:
    """`np.concatenate(blocks)[wanted]`, touching nothing else."""
    size = len(blocks[0])
    start, stop, _ = wanted.indices(size * len(blocks))
    return np.concatenate(
        [b[max(start - i * size, 0) : max(stop - i * size, 0)] for i, b in enumerate(blocks)]
    )
