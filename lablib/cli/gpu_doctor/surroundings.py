"""The head of the report: versions, the driver and settings. None of it starts CUDA, which might hang."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata

import torch

from ...runtime import host
from .privacy import anonymous

_PACKAGES = "lablib", "transformers", "triton", "numba", "numpy"
_SETTING = re.compile(r"(LABLIB|CUDA|CUBLAS|NCCL|TORCH|PYTORCH|TRITON|GLOO|OMP)_.*|NVIDIA_TF32_OVERRIDE")
_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASS|AUTH|URL|COMM_ID")


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> str:
    return ", ".join(
        [*(f"{name} {version(name)}" for name in _PACKAGES), f"Python {platform.python_version()}"]
    )


def torch_build() -> str:
    if not torch.version.cuda:
        return f"{torch.__version__}, built without CUDA"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "none"
    return f"{torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}"


def system() -> str:
    text = f"{platform.system()} {platform.machine()}, {host.cores()} cores"
    text += f", {host.free_memory() / 1e9:.1f} GB of memory free"
    if os.path.isdir("/dev/shm"):  # NCCL needs some, and a container may have next to none
        text += f", {shutil.disk_usage('/dev/shm').free / 1e9:.2f} GB in /dev/shm"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # as Triton looks for one
    return f"{text}, {'a' if compiler else 'no'} C compiler"


def driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown: there is no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_mode,memory.used", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=5)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown: nvidia-smi did not answer ({type(error).__name__})"
    cards = [line.split(", ") for line in answer.stdout.splitlines()]
    if answer.returncode or {len(card) for card in cards} != {3}:
        return f"unknown: nvidia-smi says {anonymous(answer.stdout + answer.stderr).strip()[:200]!r}"
    found, modes, used = zip(*cards)
    return f"{found[0]}; compute mode {', '.join(dict.fromkeys(modes))}; in use before: {', '.join(used)}"


def settings() -> str:
    names = [name for name in sorted(os.environ) if _SETTING.fullmatch(name) and not _SECRET.search(name)]
    return " ".join(f"{name}={_shown(name)}" for name in names) or "none"


def _shown(name: str) -> str:
    value = os.environ[name]
    if name.endswith("_VERSION"):  # it may look like an address
        return value
    return "<path>" if "/" in value else anonymous(value)


def why_no_gpu() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_driver = shutil.which("nvidia-smi")
    if not torch.version.cuda:
        cure = "install a CUDA build of torch" if has_driver else "there is no sign of NVIDIA's driver either"
        return f"this torch is built without CUDA; {cure}"
    if visible is not None:
        return f"torch sees no GPU with CUDA_VISIBLE_DEVICES={anonymous(visible)!r}; unset that, or name a GPU in it"
    if has_driver:
        return "NVIDIA's driver is installed, but torch sees no GPU; see what nvidia-smi says"
    return (
        "there is no sign of NVIDIA's driver. Install it or, for a container, pass the GPUs in (--gpus all)"
    )
