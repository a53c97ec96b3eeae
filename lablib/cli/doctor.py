"""Report this machine's devices, backends, kernels and models, and what to do about anything missing.

It fails only if ranks cannot start and talk. With --gpu, it tests and measures the GPUs instead.
"""

import math
import os
import platform
import shutil
from argparse import ArgumentParser, Namespace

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
from .gpu_doctor.report import TIMEOUT, report
from .gpu_doctor.surroundings import version


class Missing(Exception):
    """What is lacking, and how to get it."""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--gpu",
        action="store_true",
        help="test and measure the GPUs, and print a report fit for a bug report",
    )
    add("--timeout", type=float, metavar="SECONDS", help=f"with --gpu, for all checks together ({TIMEOUT:g})")


def run(args: Namespace) -> int:
    if args.timeout is not None and not args.gpu:
        raise ValueError("--timeout goes with --gpu")
    if args.timeout is not None and not 0 < args.timeout < math.inf:
        raise ValueError(f"--timeout is a positive number of seconds, not {args.timeout:g}")
    if args.gpu:
        return report(args.timeout or TIMEOUT)
    failed = []
    for check in versions, machine, gpus, device, backends, ranks, numba, triton, course, models:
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
    found = [f"{name} {version(name)}" for name in ("lablib", "torch", "transformers")]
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
        names = ", ".join(f"{card.name} ({card.total_memory / 1e9:.0f} GB)" for card in cards)
        return f"{names}; `lablib doctor --gpu` tests them"
    if shutil.which("nvidia-smi"):
        cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        cure = cure if torch.version.cuda else "install a CUDA build of torch"
        raise Missing(f"NVIDIA's driver is installed, but torch sees no GPU. To use one, {cure}.")
    return "none; the whole course runs on the CPU"


def device() -> str:
    """Where the notebooks will put their ranks, and how to change that."""
    try:
        places = {size: _place(size) for size in (1, 2, 4)}
    except RuntimeError as error:
        raise Missing(str(error)) from None
    if len(set(places.values())) == 1:
        text = f"notebooks will use {places[1]}"
    else:
        text = f"notebooks will use {places[4]} for 4 ranks, {places[2]} for 2, and {places[1]} for 1"
    setting = os.environ.get("LABLIB_DEVICE")
    if setting:
        text += f" (LABLIB_DEVICE={setting})"
    if not torch.cuda.device_count():
        return f"{text}. With a GPU, `lablib lab --device cuda` would move them there"
    other = "cpu" if world.choose_gpus(4) else "cuda"
    return f"{text}. To change that: `lablib lab --device {other}`, or LABLIB_DEVICE={other}"


def _place(ranks: int) -> str:
    count = world.choose_gpus(ranks)
    if not count:
        return "the CPU"
    noun = "stand-in device" if "stand-in" in torch.cuda.get_device_name(0) else "GPU"
    return f"{count} {noun}{'s' * (count > 1)}"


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
    path = "nccl" if on_gpu and "nccl" in dist.get_backend() else "gloo"
    return (
        total,
        f"{path}, all on a stand-in" if on_gpu and "stand-in" in torch.cuda.get_device_name() else path,
    )


def numba() -> str:
    choose_kernels("numba", torch.device("cpu"), torch.float32)
    from ..kernels.simd import LANES

    return f"{version('numba')}: the CPU kernels, {LANES} sums at a time"


def triton() -> str:
    if not torch.cuda.device_count():
        return f"{version('triton')}; its kernels are for GPUs"
    choose_kernels("triton", torch.device("cuda", 0), torch.float32)
    return f"{version('triton')}: the GPU kernels"


def course() -> str:
    missing = lab.missing_packages()
    if missing:
        raise Missing(f"only the library is installed. For the notebooks: pip install {' '.join(missing)}")
    return f"JupyterLab {version('jupyterlab')}; `lablib lab` opens it"


def models() -> str:
    missing = [name for name in fetch.MODELS if not fetch.cached(name)]
    if missing:
        raise Missing(
            f"{len(missing)} of {len(fetch.MODELS)} are not in the cache. "
            "Notebooks download what they need, or `lablib fetch` gets them all now."
        )
    text = f"all {len(fetch.MODELS)} are in the cache"
    notes = fetch.other_commits()
    if notes:
        raise Missing(f"{text}, but {' '.join(notes)}")
    return text
