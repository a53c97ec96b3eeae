"""Report this machine's devices, backends, kernels and models, and what to do about anything missing.

It fails only if ranks cannot start and talk.
"""

import platform
import shutil
from argparse import ArgumentParser, Namespace
from importlib import metadata

import torch
import torch.distributed as dist

from .. import comm
from ..comm import Mesh
from ..kernels import choose_kernels
from ..runtime import host
from ..runtime.cluster import Cluster
from ..transport import shared, world
from ..transport.transformers_internals import check_transformers
from . import fetch, lab


class Missing(Exception):
    """What is lacking, and how to get it."""


def add_arguments(parser: ArgumentParser) -> None:
    """It has no options."""


def run(args: Namespace) -> int:
    failed = []
    for check in versions, machine, gpus, backends, ranks, numba, triton, course, models:
        try:
            mark = " "
            text = check()
        except Exception as error:  # a report is wanted most where something is broken
            mark = "!"
            text = str(error) if isinstance(error, Missing | ValueError) else repr(error)
            failed.append(check)
        print(f"{mark} {check.__name__:<9}{text}", flush=True)
    return int(ranks in failed)


def versions() -> str:
    found = [f"{name} {_version(name)}" for name in ("lablib", "torch", "transformers")]
    text = ", ".join([*found, f"Python {platform.python_version()}"])
    try:
        check_transformers()
    except ImportError as error:
        raise Missing(f"{text}. {error}") from None
    return text


def machine() -> str:
    free = host.free_memory() / 1e9
    text = f"{platform.system()} {platform.machine()}, {host.cores()} cores, {free:.1f} GB of memory free"
    if free < 4:
        raise Missing(f"{text}. Some notebooks need 4 GB: close other programs and idle notebooks.")
    return text


def gpus() -> str:
    count = torch.cuda.device_count()
    if count:
        cards = map(torch.cuda.get_device_properties, range(count))
        return ", ".join(f"{card.name} ({card.total_memory / 1e9:.0f} GB)" for card in cards)
    if shutil.which("nvidia-smi"):
        cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        cure = cure if torch.version.cuda else "install a CUDA build of torch"
        raise Missing(f"NVIDIA's driver is installed, but torch sees no GPU. To use one, {cure}.")
    return "none; the whole course runs on the CPU"


def backends() -> str:
    found = [name for name in ("gloo", "nccl") if dist.is_backend_available(name)]
    lacking = {"gloo", "nccl" if torch.cuda.device_count() else "gloo"} - set(found)
    if lacking:
        raise Missing(f"this build of torch has no {' or '.join(lacking)}. Install an official one.")
    return ", ".join(found)


def ranks() -> str:
    with Cluster(2, quiet=True, timeout=60) as cluster:
        total, path = cluster.run(_sum_of_ones)[0]
        if total != 2:
            raise Missing(f"an all-reduce of two ones gave {total}. Install torch again.")
        return f"2 started on the {cluster.device} and summed a tensor, through {path}"


def _sum_of_ones() -> tuple[float, str]:
    total = comm.all_reduce(torch.ones((), device=world.device()), Mesh(2)[0]).item()
    on_gpu = world.device().type == "cuda"
    if not on_gpu and shared.room_of((0, 1)):
        return total, "shared memory"
    return total, "nccl" if on_gpu and "nccl" in dist.get_backend() else "gloo"


def numba() -> str:
    choose_kernels("numba", torch.device("cpu"), torch.float32)
    from ..kernels.simd import LANES

    return f"{_version('numba')}: the CPU kernels, {LANES} sums at a time"


def triton() -> str:
    if not torch.cuda.device_count():
        return f"{_version('triton')}; its kernels are for GPUs"
    choose_kernels("triton", torch.device("cuda", 0), torch.float32)
    return f"{_version('triton')}: the GPU kernels"


def course() -> str:
    missing = lab.missing_packages()
    if missing:
        raise Missing(f"only the library is installed. For the notebooks: pip install {' '.join(missing)}")
    return f"JupyterLab {_version('jupyterlab')}; `lablib lab` opens it"


def models() -> str:
    missing = [name for name in fetch.MODELS if not fetch.cached(name)]
    if missing:
        raise Missing(
            f"{len(missing)} of {len(fetch.MODELS)} are not in the cache. "
            "Notebooks download what they need, or `lablib fetch` gets them all now."
        )
    return f"all {len(fetch.MODELS)} are in the cache"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
