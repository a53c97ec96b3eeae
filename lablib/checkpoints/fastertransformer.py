"""FasterTransformer's converted GPT-NeoX, as a source for the reader: a raw array for each weight and rank."""

import math
from pathlib import Path

import torch
from torch import Tensor

from .hub import AGAIN
from .mapped import MappedTensor
from .reader import Shapes

_RENAMED = {
    "embed_in.weight": "wte",
    "embed_out.weight": "lm_head.weight",
    "final_layer_norm.weight": "final_layernorm.weight",
    "final_layer_norm.bias": "final_layernorm.bias",
}
_COLUMN_PARALLEL = ("query_key_value.", "dense_h_to_4h.")  # their biases are split too
_ROW_PARALLEL = ("dense.weight", "dense_4h_to_h.weight")
_DIVIDED = ("dense.bias", "dense_4h_to_h.bias")  # stored divided by the degree, for each rank to add


class ConvertedFolder:
    """It gives transformers' names and shapes, whatever tensor-parallel degree the folder was written for.

    The files record no shapes or types, so the caller passes what config.ini says.
    """

    def __init__(
        self,
        path: Path,
        shapes: Shapes,
        dtype: torch.dtype,
        *,
        heads: int,
        inner: int,
        parallel_residual: bool,
    ) -> None:
        self.path = path
        self.shapes = shapes
        self._dtype = dtype
        self._heads = heads
        self._parallel_residual = parallel_residual
        self._degree = _degree_of(path)
        for key, size in ("head_num", heads), ("inter_size", inner):
            if size % self._degree:
                raise ValueError(
                    f"in {path / 'config.ini'}, {key} is {size}, but the files are cut into {self._degree} "
                    "equal parts: correct it"
                )
        for name in shapes:
            self._check_files(name)

    def map(self, key: str) -> MappedTensor:
        """A matrix is [in, out] in the files and [out, in] here, so its pieces are transposed views."""
        shape = self.shapes[key]
        arrays = self._map_files(key)
        if not arrays:
            return MappedTensor([torch.zeros(shape, device="cpu")])
        if "query_key_value" in key:
            return MappedTensor(self._head_by_head(arrays, shape))
        if key.endswith("dense_h_to_4h.weight"):
            return MappedTensor([array.view(shape[1], -1).T for array in arrays])
        if key.endswith("dense_h_to_4h.bias"):
            return MappedTensor(arrays)
        if key.endswith(_ROW_PARALLEL):
            return MappedTensor([array.view(-1, shape[0]).T for array in arrays], dim=1)
        if key.endswith(_DIVIDED):
            return MappedTensor([arrays[0].float() * self._degree])
        return MappedTensor([arrays[0].view(shape)])

    def _head_by_head(self, arrays: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
        """A file has its heads' queries, then their keys, then their values. Here each head has its own three."""
        inputs = shape[1:]  # a bias has none
        pieces: list[Tensor] = []
        for array in arrays:
            stored = array.view(*inputs, 3, self._heads // self._degree, -1)  # [in, 3, head, d]
            for head in stored.unbind(-2):
                pieces += [part.t() for part in head.unbind(-2)]  # each [d, in]
        return pieces

    def _map_files(self, name: str) -> list[Tensor]:
        paths = self._paths(name)
        arrays = []
        for path in paths:
            length = math.prod(self.shapes[name]) // len(paths)
            arrays.append(
                torch.from_file(str(path), shared=False, size=length, dtype=self._dtype, device="cpu")
            )
        return arrays

    def _paths(self, name: str) -> list[Path]:
        if any(word in name for word in _COLUMN_PARALLEL + _ROW_PARALLEL):
            return [self.path / f"model.{name}.{rank}.bin" for rank in range(self._degree)]
        if self._parallel_residual and name.endswith(_DIVIDED):
            # One file holds the sum of attention's bias and the MLP's. It is read as the first, and the second as 0.
            if name.endswith("dense_4h_to_h.bias"):
                return []
            name = name.replace("attention.dense.bias", "mlp.attention.bias.sum")
        return [self.path / f"model.{_RENAMED.get(name, name)}.bin"]

    def _check_files(self, name: str) -> None:
        paths = self._paths(name)
        for path in paths:
            if not path.exists():
                is_sum = path.name.endswith(".sum.bin")
                reason = ", and use_gptj_residual in config.ini calls for it" if is_sum else ""
                raise ValueError(f"{path} is missing{reason}. {AGAIN}")
            size = math.prod(self.shapes[name]) // len(paths) * self._dtype.itemsize
            if path.stat().st_size != size:
                key = "vocab_size" if name.startswith("embed_") else "inter_size"
                raise ValueError(
                    f"{path} has {path.stat().st_size} bytes, but config.ini makes it {size}. Check head_num, "
                    f"size_per_head, {key} and weight_data_type, or convert the model again."
                )


def _degree_of(folder: Path) -> int:
    """How many ranks the folder was written for. A split weight's files end in .0.bin, .1.bin and so on."""
    ranks = [path.name.split(".")[-2] for path in folder.glob("model.layers.0.*.weight.*.bin")]
    return 1 + max((int(rank) for rank in ranks if rank.isdecimal()), default=0)
