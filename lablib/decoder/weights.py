"""This rank's weights: read slice by slice, and stored the way that its kernels like them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..comm import Mesh
from ..kernels.reference import Kernels, Linear, Norm
from ..transport.torch_internals import tree_leaves
from .checkpoint import Checkpoint
from .converted import Converted


class Layer(NamedTuple):
    norm1: Norm
    qkv: Linear  # split by columns: this rank's heads
    norm2: Norm
    up: Linear  # split by columns
    out: Linear  # split by rows. With a parallel residual, attention's and the MLP's side by side
    down: Linear | None  # with a sequential one, the MLP's


class Weights:
    def __init__(self, files: Checkpoint | Converted, mesh: Mesh, kernels: Kernels) -> None:
        config, share = files.config, files.config.share(mesh)
        d, inner, words = config.head_size, _slice(share.inner), _slice(share.vocabulary)

        def norm(name: str) -> Norm:
            gain, shift = files.read(f"{name}.weight"), files.read(f"{name}.bias")
            gain, shift = (vector.to(kernels.device, kernels.activations) for vector in (gain, shift))
            return Norm(gain, shift, config.eps)

        def column(name: str, rows: slice) -> Linear:
            return kernels.pack(files.read(f"{name}.weight", rows), files.read(f"{name}.bias", rows))

        def row(*parts: tuple[str, slice]) -> Linear:
            weight = torch.cat([files.read(f"{name}.weight", columns=columns) for name, columns in parts], 1)
            if mesh["tp"].index > 0:  # the ranks' outputs are summed, so just one adds the bias
                return kernels.pack(weight, None)
            biases = [files.read(f"{name}.bias").float() for name, _ in parts]
            return kernels.pack(weight, torch.stack(biases).sum(0))

        def layer(name: str) -> Layer:
            attention_out = f"{name}.attention.dense", _slice(share.heads, d)
            mlp_out = f"{name}.mlp.dense_4h_to_h", inner
            return Layer(
                norm(f"{name}.input_layernorm"),
                column(f"{name}.attention.query_key_value", _slice(share.heads, 3 * d)),
                norm(f"{name}.post_attention_layernorm"),
                column(f"{name}.mlp.dense_h_to_4h", inner),
                row(attention_out, mlp_out) if config.parallel_residual else row(attention_out),
                None if config.parallel_residual else row(mlp_out),
            )

        self.embedding: Tensor | None = None
        self.head: tuple[Norm, Linear] | None = None
        # The largest go first, while there is room for their passing copies.
        if share.layers.stop == config.layers:
            self.head = norm("final_layer_norm"), kernels.pack(files.read("embed_out.weight", words), None)
        if share.layers.start == 0:
            self.embedding = kernels.narrowed(files.read("embed_in.weight", words)).to(kernels.device)
        self.layers = [layer(f"layers.{index}") for index in share.layers]

    @property
    def nbytes(self) -> int:
        leaves = tree_leaves([self.embedding, self.head, self.layers])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _slice(part: range, size: int = 1) -> slice:
    return slice(part.start * size, part.stop * size)
