"""Compile native/ once for each torch and each version of the source, into a cache that all checkouts share."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parent / "native"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w"]


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def compiler():
    return shutil.which(os.environ.get("CXX") or "g++")


def obstacle():
    """Why there can be no stand-in here, if so."""
    if sys.platform != "linux":
        return "the stand-in for GPUs needs Linux"
    if (torch_folder() / "lib" / "libtorch_cuda.so").exists():
        return "the stand-in for GPUs needs torch's CPU build, and this is a CUDA build"
    if not compiler() and not cached_path().exists():
        return "the stand-in for GPUs needs a C++ compiler: install g++, or name one in CXX"
    return None


def cached_path():
    digest = hashlib.sha256(repr([FLAGS, str(torch_folder())]).encode())
    for path in sorted(SOURCE.iterdir()):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lablib-stand-in")
    return cache / f"torch-{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}.so"


def library():
    """The path of the compiled library. Of several processes that ask at once, one builds it."""
    path = cached_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            _compile(unfinished)
            unfinished.rename(path)
    return path


def _compile(target):
    torch = torch_folder()
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    command = [compiler(), *FLAGS, f"-I{torch}/include", SOURCE / "stand_in.cpp", "-o", target, *linking]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the stand-in does not compile against this torch:\n{done.stderr[:4000]}")
