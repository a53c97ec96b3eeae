"""This rank's weights: its block of each, as the table in config.py splits them, packed for its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..comm import Mesh
from ..kernels.reference import Kernels, Linear, Norm
from ..transport.torch_internals import tree_leaves
from .machinery.checkpoint import ModelFiles


class Layer(NamedTuple):
    """This rank's part of one transformer layer."""

    norm1: Norm
    qkv: Linear  # column-parallel: this rank's heads
    norm2: Norm
    up: Linear  # column-parallel
    out: Linear  # row-parallel: attention's projection, and with a parallel residual the MLP's beside it
    down: Linear | None  # row-parallel: the MLP's projection, if the residual is sequential


class Weights:
    """The layers of this rank's stage. The first stage also has the embedding, and the last has the head."""

    def __init__(self, files: ModelFiles, mesh: Mesh, kernels: Kernels) -> None:
        own_layers = files.config.share(mesh).layers
        load = _Loader(files, mesh, kernels)
        self.embedding: Tensor | None = None
        self.head: tuple[Norm, Linear] | None = None
        # Packing makes a temporary copy, so the largest weights go first, while there is most room.
        if own_layers.stop == files.config.layers:
            self.head = load.head()
        if own_layers.start == 0:
            self.embedding = load.embedding()
        self.layers = [load.layer(f"layers.{index}") for index in own_layers]

    @property
    def nbytes(self) -> int:
        leaves = tree_leaves([self.embedding, self.head, self.layers])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    @property
    def bytes_per_token(self) -> int:
        """What a step reads: every weight but the embedding, of which it needs only a row for each token."""
        return self.nbytes if self.embedding is None else self.nbytes - self.embedding.nbytes


class _Loader:
    """Reads the model's modules by name. No rank reads more of a weight than its own block."""

    def __init__(self, files: ModelFiles, mesh: Mesh, kernels: Kernels) -> None:
        self.files = files
        self.config = files.config
        self.tp = mesh["tp"]
        self.kernels = kernels

    def block(self, name: str) -> Tensor:
        layout = self.config.layout(name, self.tp.size)
        return self.files.read(name, layout, self.tp.index)

    def layer(self, name: str) -> Layer:
        norm1 = self.norm(f"{name}.input_layernorm")
        qkv = self.column_parallel(f"{name}.attention.query_key_value")
        norm2 = self.norm(f"{name}.post_attention_layernorm")
        up = self.column_parallel(f"{name}.mlp.dense_h_to_4h")
        attention_out = f"{name}.attention.dense"
        mlp_out = f"{name}.mlp.dense_4h_to_h"
        if self.config.parallel_residual:  # the two outputs are only ever added, so one matrix can do both
            out = self.row_parallel(attention_out, mlp_out)
            down = None
        else:
            out = self.row_parallel(attention_out)
            down = self.row_parallel(mlp_out)
        return Layer(norm1, qkv, norm2, up, out, down)

    def column_parallel(self, name: str) -> Linear:
        weight = self.block(f"{name}.weight")
        bias = self.block(f"{name}.bias")
        return self.kernels.pack(weight, bias)

    def row_parallel(self, *names: str) -> Linear:
        """One layer that takes the inputs of all these layers side by side, and gives the sum of their outputs."""
        weight = torch.cat([self.block(f"{name}.weight") for name in names], dim=1)
        if self.tp.index > 0:  # the ranks' outputs are summed, so just one adds the bias
            return self.kernels.pack(weight, None)
        biases = [self.block(f"{name}.bias").float() for name in names]
        return self.kernels.pack(weight, torch.stack(biases).sum(0))

    def norm(self, name: str) -> Norm:
        gain = self.block(f"{name}.weight").to(self.kernels.device, self.kernels.activations)
        shift = self.block(f"{name}.bias").to(self.kernels.device, self.kernels.activations)
        return Norm(gain, shift, self.config.eps)

    def embedding(self) -> Tensor:
        rows = self.kernels.narrowed(self.block("embed_in.weight"))
        return rows.to(self.kernels.device)

    def head(self) -> tuple[Norm, Linear]:
        norm = self.norm("final_layer_norm")
        linear = self.kernels.pack(self.block("embed_out.weight"), None)
        return norm, linear
