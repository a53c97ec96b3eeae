"""Which device a decoder goes on."""

import reprlib

import torch

from ...comm import Mesh
from ...transport import world


def choose_device(wanted: str | torch.device | None, mesh: Mesh) -> torch.device:
    """This rank's own device, unless another is wanted that it can use. A GPU comes with its index."""
    if wanted is None:
        return world.device()
    device = _parse(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if (device.index or 0) >= gpus:
        raise ValueError(f"there is no {device}: torch sees {gpus} GPUs. Use lablib.device(), or 'cpu'.")
    own = world.device()
    if device.index is None:
        device = own if own.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    if mesh.size > 1 and device != own:  # a rank's messages go through its own GPU, or through the host
        raise ValueError(
            f"a split decoder goes on its rank's device, {own}, or on the CPU, and not on {device}. "
            "To put the ranks on GPUs, set LABLIB_DEVICE=cuda."
        )
    return device


def _parse(wanted: object) -> torch.device:
    refusal = f"device is 'cpu', 'cuda', a GPU such as 'cuda:1', or None; got {reprlib.repr(wanted)}"
    if not isinstance(wanted, str | torch.device):
        raise TypeError(refusal)
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise ValueError(refusal) from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(refusal)
    return device
