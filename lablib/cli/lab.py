"""Copy the course to a folder of your own, and open it in JupyterLab.

It opens where you were last time, and lists the exercises that you have done.
A file that you have changed is never overwritten. To start a notebook afresh, rename it and run this again.
"""

import importlib.util
import json
import os
import sys
import sysconfig
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from urllib.parse import quote

import torch

from ..exercises.progress import STATE, has_passed
from .course import TOUR, copy_course, exercises_by_notebook, last_saved
from .gpu_doctor.surroundings import why_no_gpu

_WORKSPACES = Path(STATE, "workspaces")  # where JupyterLab keeps this copy's open tabs


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder", nargs="?", type=Path, default=Path("lablib-course"), help="where your copy is (%(default)s)"
    )
    add(
        "--solutions",
        action=BooleanOptionalAction,
        help="include the exercises' solutions; the folder remembers",
    )
    add(
        "--copy-only",
        action="store_true",
        help="copy and list the exercises done, but do not start JupyterLab",
    )
    add(
        "--device",
        choices=("auto", "cuda", "cpu"),
        help="where the notebooks put their ranks; with cuda they share the GPUs if they must (LABLIB_DEVICE, or auto)",
    )
    add("--no-browser", action="store_true", help="only print the address")
    add("--port", type=int, metavar="N", help="by default, the first free one from 8888")
    add("--ip", default="127.0.0.1", help="where to listen (%(default)s: only this machine can connect)")


def missing_packages() -> list[str]:
    return [name for name in ("jupyterlab", "ipywidgets", "matplotlib") if not importlib.util.find_spec(name)]


def run(args: Namespace) -> None:
    if not args.copy_only and (missing := missing_packages()):
        raise ValueError(
            f"the course needs more than the library: {sys.executable} -m pip install {' '.join(missing)}"
        )
    if args.port is not None and not 0 <= args.port < 65536:
        raise ValueError(f"--port is from 0 to 65535, not {args.port}")
    if args.device and args.copy_only:
        raise ValueError(
            "--device is for the JupyterLab that this starts, and is not kept: drop it or --copy-only"
        )
    if args.device == "cuda" and not torch.cuda.device_count():
        raise ValueError(f"--device cuda needs a GPU, but {why_no_gpu()}")
    folder = args.folder.expanduser().absolute()
    try:
        notes = copy_course(folder, args.solutions)
    except OSError as error:
        raise OSError(f"cannot copy the course to {folder} ({error}). Name another folder.") from None
    print(*notes, f"Your copy of the course is in {folder}", *_progress(folder), sep="\n", flush=True)
    if not args.copy_only:
        _start_jupyterlab(folder, args)


def _progress(folder: Path) -> list[str]:
    """A total, and the exercises of each notebook in which one is done."""
    lines = []
    done = 0
    total = 0
    for notebook, names in exercises_by_notebook().items():
        passed = [name for name in names if has_passed((folder / notebook).parent, name)]
        left = [name for name in names if name not in passed]
        done += len(passed)
        total += len(names)
        if passed:
            lines += [f"  {notebook}", f"    done: {', '.join(passed)}"]
        if passed and left:
            lines.append(f"    to do: {', '.join(left)}")
    return [f"Exercises done: {done} of {total}", *lines]


def _front_tab(folder: Path) -> str | None:
    """The notebook that was in front when JupyterLab last showed this copy, if it is still there."""
    for path in (folder / _WORKSPACES).glob("default-*.jupyterlab-workspace"):
        try:
            layout = json.loads(path.read_bytes())["data"]["layout-restorer:data"]
            kind, _, name = layout["main"]["current"].partition(":")
            if kind == "notebook" and (folder / name).is_file():
                return str(name)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            continue
    return None


def _start_jupyterlab(folder: Path, args: Namespace) -> None:
    notebook = quote(os.fsencode(_front_tab(folder) or last_saved(folder) or TOUR))
    options = [f"--ServerApp.root_dir={folder}", f"--LabApp.workspaces_dir={folder / _WORKSPACES}"]
    options += [f"--LabApp.default_url=/lab/tree/{notebook}", f"--ip={args.ip}"]
    options += ["--no-browser"] * args.no_browser
    options += [f"--port={args.port}"] * (args.port is not None)
    options += ["--allow-root"] * (os.geteuid() == 0)  # as in most containers
    # Kernels and terminals must find this environment first, even if it has not been activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    startup = str(Path(__file__).parents[1] / "runtime" / "startup.py")  # it explains %%ranks in a new kernel
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", "PYTHONSTARTUP": startup, **os.environ, "PATH": path}
    if args.device:
        environment["LABLIB_DEVICE"] = args.device  # the kernels inherit it
    # JupyterLab takes this process's place, so Ctrl-C reaches it and nothing is left behind.
    # It runs as a script, so that the server does not load torch; -P keeps the script's neighbours off its path.
    server = str(Path(__file__).with_name("server.py"))
    os.execve(sys.executable, [sys.executable, "-P", server, *options], environment)
