"""`%%ranks`, which runs a notebook cell on the ranks, and `%lab`, which says whose exercises to import."""

import ast
import re
import zlib

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from . import advice, labs
from .cell import run_cell
from .cluster import Cluster, current_cluster
from .errors import RankError

_START = (
    "Run the cell that starts one, such as cluster = Cluster(4). New ranks have no variables, "
    "so then run the cells from there down to this one."
)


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
        names = _names_read(source).difference(shell.user_ns_hidden)
        code = cluster._crew.lender.pack_code(names)
        # Ranks may keep a cell's source for tracebacks. Named by its text, a cell that is run again adds nothing.
        filename = f"<ranks-cell-{zlib.crc32(source.encode())}>"
        try:
            cluster._crew.call(chosen, run_cell, source, filename, names, code)
        except RankError as error:
            if error._missing:
                error.args = (f"{error}\n{advice.missing_on_ranks(error._missing, cluster)}",)
            raise
        finally:
            del cluster  # a traceback that the notebook remembers must not keep it alive

    @no_var_expand
    def misplaced(line: str) -> None:
        """Below a cell's first line, IPython reads %%ranks as a line magic of this name."""
        raise UsageError(
            "%%ranks must be the cell's first line, even before comments, so nothing ran on the ranks. "
            "Move it to the top, or move what is above it to a cell of its own."
        )

    def lab(line: str) -> None:
        """Let `import exercises` find a lab from any working folder: `%lab 2`, or `%lab path/to/its/folder`.

        With a number, your own copy of the lab comes before the one that is installed with lablib.
        """
        wanted = re.sub(r"(^|\s)#.*", "", line).strip().strip("'\"")
        if not wanted:
            raise UsageError(f"name a lab, as in `%lab 2`. The labs are {labs.listing()}.")
        try:
            print(f"Importing from {labs.choose(wanted)}")
        except ValueError as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(ranks, "cell")
    shell.register_magic_function(lab, "line")
    shell.register_magic_function(misplaced, "line", "%ranks")
    advice.register(shell)
    labs.follow_the_notebook()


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
        problem = f"{match[2]} is not a Cluster." if match[2] else "no cluster is running."
        raise UsageError(f"{problem} {_START}")
    bounds = [[int(n) for n in part.split("-")] for part in re.findall(span, match[1] or "")]
    if any(not ends[0] <= ends[-1] < cluster.size for ends in bounds):
        raise UsageError(f"'{match[1]}' does not fit this cluster, whose ranks are 0 to {cluster.size - 1}.")
    chosen = {rank for ends in bounds for rank in range(ends[0], ends[-1] + 1)}
    return cluster, sorted(chosen or range(cluster.size))
