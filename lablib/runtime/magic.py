"""`%%ranks`: run a notebook cell on the ranks."""

import ast
import inspect
import re
import zlib
from contextlib import suppress

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from . import wire
from .cell import run_cell
from .cluster import Cluster, current_cluster


def register(shell: InteractiveShell) -> None:
    @no_var_expand
    def ranks(line: str, cell: str) -> None:
        """Run this cell on every rank of the newest cluster, or on some: `%%ranks 0,2`, `%%ranks 1-3`.

        `%%ranks on small` uses the cluster in the variable `small`. Variables stay on the ranks from cell
        to cell. The notebook's imports, functions and classes follow by themselves; send data with
        `cluster["x"] = x`.
        """
        cluster, chosen = _parse(line, shell.user_ns)
        # Blank lines stand in for those that IPython strips, so that line numbers match the editor's.
        blank = len(cell[: len(cell) - len(cell.lstrip())].split("\n"))
        source = "\n" * blank + shell.transform_cell(cell)
        names = _names_read(source)
        theirs = {n: shell.user_ns[n] for n in names if n in shell.user_ns and n not in shell.user_ns_hidden}
        code = {}
        for name, value in theirs.items():
            if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
                with suppress(Exception):  # then it counts as data, and the error says how to send it
                    code[name] = wire.dumps(value)
        crew = cluster._crew
        data = list(theirs - code.keys())
        del cluster, theirs  # a traceback that the notebook remembers must not keep them alive
        # Ranks may keep a cell's source for tracebacks. Named by its text, a cell that is run again adds nothing.
        crew.call(chosen, run_cell, source, f"<ranks-cell-{zlib.crc32(source.encode())}>", code, data)

    shell.register_magic_function(ranks, "cell")


def _names_read(source: str) -> set[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # the ranks will report it, like any other error in the cell
        return set()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _parse(line: str, variables: dict[str, object]) -> tuple[Cluster, list[int]]:
    span = r"\d{1,6}(?:-\d{1,6})?"
    match = re.fullmatch(rf"\s*((?:{span})(?:[\s,]+{span})*)?\s*(?:\bon\s+(\w+))?\s*(?:#.*)?", line)
    if not match:
        raise UsageError(
            f"cannot read '%%ranks {line}'. Try '%%ranks', '%%ranks 0,2' or '%%ranks 1-3 on cluster'."
        )
    cluster = variables.get(match[2]) if match[2] else current_cluster()
    if not isinstance(cluster, Cluster):
        start = "Start ranks first: cluster = Cluster(4)"
        raise UsageError(f"{match[2]} is not a Cluster." if match[2] else f"no cluster is running. {start}")
    bounds = [[int(n) for n in part.split("-")] for part in re.findall(span, match[1] or "")]
    if any(not ends[0] <= ends[-1] < cluster.size for ends in bounds):
        raise UsageError(f"'{match[1]}' does not fit this cluster, whose ranks are 0 to {cluster.size - 1}.")
    chosen = {rank for ends in bounds for rank in range(ends[0], ends[-1] + 1)}
    return cluster, sorted(chosen or range(cluster.size))
