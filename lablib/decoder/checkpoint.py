"""Find a checkpoint, check all of it, and read any slice of any weight. These are transformers' formats."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoints.hub import AGAIN, weight_files
from .config import Config
from .config_files import read_config_json

ALL = slice(None)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MODULES = "embed_", "layers.", "final_layer_norm."  # anything else, such as a value head, changes no logit
_CALLED_FOR_BY = {"embed_out.weight": "tie_word_embeddings"}
_BUFFERS = ".attention.bias", ".attention.masked_bias", ".inv_freq"  # old files have them; we work them out


def shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every weight's name and shape. Matrices are [out, in], and QKV's rows go head by head."""
    width, inner = config.width, config.inner
    yield "embed_in.weight", (config.vocabulary, width)
    yield "embed_out.weight", (config.vocabulary, width)
    yield "final_layer_norm.weight", (width,)
    yield "final_layer_norm.bias", (width,)
    modules = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "attention.query_key_value": (3 * width, width),
        "attention.dense": (width, width),
        "mlp.dense_h_to_4h": (inner, width),
        "mlp.dense_4h_to_h": (width, inner),
    }
    for layer in range(config.layers):
        for name, shape in modules.items():
            yield f"layers.{layer}.{name}.weight", shape
            yield f"layers.{layer}.{name}.bias", shape[:1]


def check_layers(path: Path, key: str, layers: int, names: Iterable[str]) -> None:
    """A config that counts too few layers would load, and decode nonsense."""
    matches = (re.search(r"\blayers\.(\d+)\.", name) for name in names)
    held = len({match[1] for match in matches if match})
    if held != layers:
        raise ValueError(
            f"in {path}, {key} is {layers}, but the files beside it hold {held} layers. "
            "Correct it, or if the files are at fault, download or convert the model again."
        )


class Checkpoint:
    """A folder with config.json, and safetensors or .bin files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, tied, attention_bias = read_config_json(folder / "config.json")
        self._unmapped: dict[Path, Any] = {}
        found = {}
        for path in weight_files(folder, "model.safetensors", "pytorch_model.bin"):
            for key, shape in self._shapes_in(path).items():
                found[key.removeprefix("gpt_neox.").replace("lm_head.", "embed_out.")] = path, key, shape
        if tied and "embed_in.weight" in found:
            found.setdefault("embed_out.weight", found["embed_in.weight"])
        check_layers(folder / "config.json", "num_hidden_layers", self.config.layers, found)
        self._found = found
        self._shapes = dict(shapes(self.config))
        self._check_weights(attention_bias)
        self._check_extras()

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """A copy of part of a weight. The file is mapped anew each time, so that its pages do not pile up."""
        index = (rows, columns)[: len(self._shapes[name])]
        if name not in self._found:
            return torch.zeros(self._shapes[name], device="cpu")[index]
        path, key, _ = self._found[name]
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                part = file.get_tensor(key)[index]
        else:
            part = self._unpickle(path)[key][index]
        if not part.is_floating_point() or part.itemsize < 2:
            raise ValueError(f"{key} in {path} is {part.dtype}; use a checkpoint that is not quantised")
        return part.to(part.dtype if part.dtype in FLOATS else torch.float32, copy=True).contiguous()

    def _check_weights(self, attention_bias: bool) -> None:
        """The files have every weight that the config calls for, in its shape."""
        for name, shape in self._shapes.items():
            is_attention_bias = ".attention." in name and name.endswith(".bias")
            if is_attention_bias and not attention_bias:
                if name in self._found:
                    raise ValueError(
                        f"in {self.folder / 'config.json'}, attention_bias is false, but the files have {name}: "
                        "make it true"
                    )
            elif name not in self._found:
                key = "attention_bias" if is_attention_bias else _CALLED_FOR_BY.get(name, "model_type")
                raise ValueError(
                    f"the checkpoint in {self.folder} has no {name}, which {key} in config.json calls for. {AGAIN}"
                )
            else:
                key = "vocab_size" if name.startswith("embed_") else "intermediate_size"
                self._check_shape(name, shape, f"hidden_size and {key}")

    def _check_extras(self) -> None:
        """The files have nothing that the model would use and we would leave out."""
        for name in self._found:
            if name.endswith(".inv_freq"):  # the only trace that the files keep of the heads' size
                keys = "num_attention_heads and rotary_pct (or partial_rotary_factor)"
                self._check_shape(name, (self.config.rotary // 2,), keys)
            if name.startswith(_MODULES) and name not in self._shapes and not name.endswith(_BUFFERS):
                raise ValueError(
                    f"the checkpoint in {self.folder} has {name}, which is no part of the GPT-NeoX in its "
                    "config.json. Merge any adapters into the weights, or use the model's own code."
                )

    def _check_shape(self, name: str, shape: tuple[int, ...], keys: str) -> None:
        _, _, found = self._found[name]
        if found != shape:
            raise ValueError(
                f"{name} in {self.folder} is {found}, but config.json makes it {shape}: check {keys}"
            )

    def _shapes_in(self, path: Path) -> dict[str, tuple[int, ...]]:
        try:
            if path.suffix != ".safetensors":
                return {key: tuple(tensor.shape) for key, tensor in self._unpickle(path).items()}
            with safe_open(path, "pt") as file:
                keys = file.keys()
                return {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        except (pickle.UnpicklingError, AttributeError):
            raise ValueError(
                f"{path} holds something other than tensors, and was not loaded. {AGAIN}"
            ) from None
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise ValueError(f"{path} is missing, truncated or damaged ({error}). {AGAIN}") from None

    def _unpickle(self, path: Path) -> Any:
        if zipfile.is_zipfile(path):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        if path not in self._unmapped:  # the format from before torch 1.6 can only be read whole
            self._unmapped[path] = torch.load(path, "cpu", weights_only=True)
        return self._unmapped[path]
