"""Lab 04's instruments: a stopwatch, a meter for launches and bytes, and the roofline's picture."""

import ast
import contextlib
import html
import io
import runpy
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from IPython.display import HTML
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lablib
from lablib.kernels import Kernels, choose_kernels

INK = "#1F2328"
MUTED = "#59636E"
LINE = "#B6BEC8"
WIDTH = 820  # of a picture, in pixels


def device_with_fused_kernels():
    """This process's device. But on a GPU where Triton cannot run, the CPU, whose kernels are Numba's."""
    where = lablib.device()
    if where.type == "cuda":
        try:
            choose_kernels("triton", where, torch.float32)
        except ValueError as refusal:
            print(f"Decoding on the CPU, because Triton cannot run on this GPU: {refusal.__cause__}")
            return torch.device("cpu")
    return where


def best_seconds(work, runs=5):
    """The quickest of several runs, which is the one that other programs disturbed least."""
    times = []
    for _ in range(1 + runs):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():  # a GPU returns before it has finished
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def output_of_lablib(*arguments):
    """What the command `lablib` prints. It runs in this process, which saves importing torch each time."""
    with (
        mock.patch.object(sys, "argv", ["lablib", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            runpy.run_module("lablib", run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"lablib ended with status {stop.code}") from None
    return out.getvalue()


class Meter(TorchDispatchMode):
    """Counts the operations that torch runs inside `with Meter() as meter:`, and the bytes that they touch."""

    launches = 0
    nbytes = 0
    running = None

    def __enter__(self):
        Meter.running = self
        return super().__enter__()

    def __exit__(self, *error):
        Meter.running = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if not op.is_view:  # a lookup touches what it returns, not its whole table
            self.count(
                [leaf for leaf in tree_leaves([args, out]) if "index" not in op.name() or leaf is not args[0]]
            )
        return out

    def count(self, things):
        self.launches += 1
        self.nbytes += sum(thing.nbytes for thing in tree_leaves(things) if isinstance(thing, torch.Tensor))


def counted(launch, *tensors):
    """A kernel that torch cannot see reports to the meter itself."""

    def counted_launch():
        if Meter.running is not None:
            Meter.running.count(tensors)
        launch()

    return counted_launch


class Partly(Kernels):
    """Uses the `fast` kernels for the `parts` that are named: "attention", and "product" or "everything".

    `last_step` runs the launches of the decoder's latest step once more.
    """

    def __init__(self, fast, *parts):
        super().__init__(fast.device, torch.float32)
        self.fast = fast
        self.parts = parts
        self.last_step = None

    def pack(self, weight, bias):
        if "product" in self.parts or "everything" in self.parts:
            return self.fast.pack(weight, bias)
        return super().pack(weight, bias)

    def capture(self, launches, communicates):
        self.last_step = super().capture(launches, communicates)
        return self.last_step

    def attention(self, *tensors):
        if "attention" in self.parts:
            return counted(self.fast.attention(*tensors), tensors)
        return super().attention(*tensors)

    def linear(self, x, w, out, **around):
        if "everything" in self.parts:
            return counted(self.fast.linear(x, w, out, **around), x, w, out, around)
        normed = torch.empty_like(x) if "norm" in around else x
        y = torch.empty_like(out)
        product = lambda: torch.mm(normed, w.weight.T, out=y)  # noqa: E731
        if "product" in self.parts:
            product = counted(self.fast.linear(normed, w._replace(bias=None), y), normed, w.weight, y)

        def launch():
            if "norm" in around:
                normed.copy_(F.layer_norm(x, x.shape[1:], *around["norm"]))
            product()
            z = y if w.bias is None else y + w.bias[: w.shape[0]]
            z = F.gelu(z) if "activation" in around else z
            out.copy_(z + around["residual"] if "residual" in around else z)

        return launch


class Picture:
    """A notebook shows the image. Where it cannot, it shows the caption."""

    def __init__(self, figure, caption):
        self.png = io.BytesIO()
        figure.savefig(self.png, format="png")
        self.caption = caption

    def _repr_png_(self):
        return self.png.getvalue(), {"width": WIDTH}

    def __repr__(self):
        return f"<{self.caption}>"


def draw_roofline(points, read_rate, peak, caption):
    """`points` maps a label to the (operations, bytes, seconds) of one step."""
    figure = Figure((WIDTH / 100, 3.8), dpi=150, facecolor="white", layout="constrained")
    axes, ridge = figure.subplots(), peak / read_rate
    places = {
        label: (flops / nbytes, flops / seconds / 1e9) for label, (flops, nbytes, seconds) in points.items()
    }
    across = [x for x, _ in places.values()]
    x = np.geomspace(min(across) / 1.5, 1.8 * max(*across, ridge), 200)
    axes.loglog(x, np.minimum(x * read_rate, peak) / 1e9, color=LINE, lw=4)
    axes.plot(*zip(*places.values()), "-", color=MUTED, lw=0.6)
    for (label, place), marker in zip(places.items(), "os^Dv*PX" * 2):
        axes.plot(*place, marker, color=INK, ms=7, mfc="white" if marker in "sD*X" else INK, label=label)
    limits = f"reads {read_rate / 1e9:,.0f} GB/s (the slope) and does {peak / 1e9:,.0f} GFLOP/s (the flat)"
    axes.set_title(f"This machine {limits}; measured", loc="left", fontsize=10, weight="bold")
    axes.set(xlabel="operations per byte read", ylabel="GFLOP/s reached")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(FuncFormatter(lambda value, _: f"{value:g}" * (f"{value:e}"[0] in "25")))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    return Picture(figure, caption)


def _wrapping(line):
    """A line of code that, in a narrow column, continues below its own start."""
    indent = (len(line) - len(line.lstrip())) // 2
    style = f"font: 11px/1.4 monospace; padding-left: {indent + 6}ch; text-indent: -6ch"
    return f'<div style="{style}">{html.escape(line.strip())}</div>'


def side_by_side(**loops):
    """Loops from the kernels, each given by its file and first words. Reading the files needs no Triton."""
    columns = []
    for title, (file, words) in loops.items():
        text = (Path(lablib.__file__).parent / "kernels" / f"{file}.py").read_text(encoding="utf-8")
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.For | ast.While)]
        sources = (
            ast.get_source_segment(text, n, padded=True) for n in sorted(nodes, key=lambda n: n.lineno)
        )
        code = textwrap.dedent(next(loop for loop in sources if loop.lstrip().startswith(words)))
        lines = "".join(map(_wrapping, code.splitlines()))
        columns.append(f'<div style="flex: 1 1 0; min-width: 0"><b>{title}</b>: {file}.py{lines}</div>')
    return HTML(f'<div style="display: flex; gap: 16px">{"".join(columns)}</div>')
