"""The decoder on a device, with the kernels that it would use there, against the model's equations on the CPU."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...decoder.decoder import Decoder
from ...decoder.machinery.config_files import read_config_json
from .machine import Machine, compare

_CONFIG = {
    "model_type": "gpt_neox",
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "hidden_size": 192,
    "intermediate_size": 300,
    "vocab_size": 2500,  # more than one program of the top-k kernel searches
}
_PROMPT = 70  # tokens: more than a tile of the matrix product, and than a span of attention
_NEW = 6  # enough steps for a CUDA graph to be recorded and then replayed
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2}


def kernels_for(machine: Machine) -> str:
    """Where Triton should run it is asked for by name, so that a broken one fails and does not fall back."""
    return "triton" if machine.cards[0].major >= 8 else "torch"


def decoder(machine: Machine) -> Iterator[str]:
    kernels = kernels_for(machine)
    if kernels == "torch":
        yield "the Triton kernels were not checked: they need compute capability 8.0"
    gpu = machine.ranks(1)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(2500, (_PROMPT,), generator=generator).tolist()
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder), generator)
        on_cpu = Decoder.from_pretrained(folder, kernels="torch")  # the examiner's own device is the CPU
        expected = on_cpu.reference_logits([prompt])
        for dtype, tolerance in _TOLERANCES.items():
            (found,) = gpu.run(_prefill, folder, kernels, dtype, prompt)
            what = f"prefill in {str(dtype).removeprefix('torch.')} with the {kernels} kernels"
            yield f"{what}: the logits are the CPU's, to {compare(what, found, expected, tolerance):.0e}"

        ((tokens, log_probs),) = gpu.run(_decode, folder, kernels, prompt)
        expected = on_cpu.reference_logits([prompt + tokens[:-1]])[0, _PROMPT - 1 :].log_softmax(-1)
    # A near tie may go either way, so compare the tokens by how likely the CPU finds them.
    chosen = expected[range(len(tokens)), tokens]
    tolerance = _TOLERANCES[torch.float32]
    compare("the choice of tokens", chosen, expected.amax(-1), tolerance)
    error = compare("a decoded token's log-probability", torch.tensor(log_probs), chosen, tolerance)
    yield f"decoding {len(tokens)} tokens with the {kernels} kernels: they are the CPU's, to {error:.0e}"


def _save_model(folder: Path, generator: torch.Generator) -> None:
    """Random weights, in float16 as Pythia's are."""
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    weights = {}
    for name, shape in read_config_json(folder / "config.json").config.shapes().items():
        noise = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        weights[name] = (noise + 1 if name.endswith("norm.weight") else noise).half()
    save_file(weights, folder / "model.safetensors")


def _prefill(folder: str, kernels: str, dtype: torch.dtype, prompt: list[int]) -> Tensor:
    return Decoder.from_pretrained(folder, kernels=kernels, dtype=dtype).logits([prompt])


def _decode(folder: str, kernels: str, prompt: list[int]) -> tuple[list[int], list[float]]:
    out = Decoder.from_pretrained(folder, kernels=kernels).generate([prompt], _NEW, eos_token_id=[])
    return out.tokens[0][0], out.log_probs[0][0]
