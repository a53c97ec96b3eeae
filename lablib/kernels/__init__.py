"""The decoder's fused operations, three times over: in plain torch (`reference`), Numba (`cpu`) and Triton (`gpu`)."""

import warnings

import torch

from .reference import Kernels, Linear, Norm
from .roofline import measure_roofline

__all__ = ["Kernels", "Linear", "Norm", "choose_kernels", "measure_roofline"]


def choose_kernels(
    name: str, device: torch.device, dtype: torch.dtype, quantize: str | None = None
) -> Kernels:
    """The "torch", "numba" or "triton" kernels, or with "auto" the fastest that run on `device`."""
    if name not in ("auto", "torch", "numba", "triton"):
        raise ValueError(f"kernels is 'auto', 'torch', 'numba' or 'triton', not {name!r}")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype is torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is 'int8' or None, not {quantize!r}")
    wanted = name if name != "auto" else "triton" if device.type == "cuda" else "numba"
    if quantize and wanted != "numba":
        raise ValueError(
            "quantize='int8' needs the numba kernels, on a CPU: drop it, "
            "or choose the CPU with device='cpu' or LABLIB_DEVICE=cpu"
        )
    try:
        if wanted == "numba":
            from .cpu import NumbaKernels

            return NumbaKernels(device, dtype, int8=bool(quantize))
        if wanted == "triton":
            from .gpu import TritonKernels

            return TritonKernels(device, dtype)
    except Exception as error:  # a missing package, an old processor, no compiler for Triton's launcher
        advice = f" (pip install {wanted})" if isinstance(error, ImportError) else ""
        problem = f"the {wanted} kernels cannot run: {error}{advice}"
        if name != "auto" or quantize:
            raise ValueError(f"{problem}. kernels='torch' runs anywhere.") from error
        warnings.warn(f"{problem}. Using the slower torch kernels.", stacklevel=3)
    return Kernels(device, dtype)
