"""How a notebook shows an error: lablib's own in short, and a missing name with what to do next."""

from types import TracebackType

from IPython.core.interactiveshell import InteractiveShell

from ..transport.sites import is_cell
from ..transport.world import name_ranks
from . import notebook
from .cluster import Cluster, open_clusters
from .notebook import RUN_ABOVE
from .tracebacks import frames_of, is_deliberate, missing_name, short_form


def register(shell: InteractiveShell) -> None:
    if not shell.custom_exceptions:  # IPython has room for one handler, and the user's own comes first
        shell.set_custom_exc((Exception, KeyboardInterrupt), _show)


def _show(
    shell: InteractiveShell,
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType,
    tb_offset: int | None = None,
) -> None:
    name = missing_name(error)
    if name:
        error.add_note(missing_in_notebook(name))
    if is_deliberate(error):
        vars(error)["_render_traceback_"] = lambda: short_form(error)
    has_run = any(is_cell(frame.tb_frame.f_code.co_filename) for frame in frames_of(error))
    shell.showtraceback((kind, error, trace), tb_offset=tb_offset, running_compiled_code=has_run)
    if is_deliberate(error):
        del vars(error)["_render_traceback_"]  # so that %tb shows it whole


def missing_in_notebook(name: str) -> str:
    for cluster in open_clusters():
        holders = cluster._crew.holders(name)
        if holders:
            fetch = f"{_variable_for(cluster)}[{name!r}, {holders[0]}]"
            return (
                f"{name!r} is on {name_ranks(holders)}, and this cell ran in the notebook. "
                f"Make %%ranks its first line, or fetch one rank's copy with {fetch}."
            )
    return f"No cell has made {name!r} yet. Check its spelling, or run the cells above first: {RUN_ABOVE}."


def missing_on_ranks(name: str, cluster: Cluster) -> str:
    holders = cluster._crew.holders(name)
    if holders:
        return (
            f"{name!r} is only on {name_ranks(holders)}. Run the cell that makes it on the others too, "
            f"or start this one with %%ranks {','.join(map(str, holders))}."
        )
    if name in notebook.variables():
        return (
            f"The notebook has it, the ranks do not. Send it: {_variable_for(cluster)}[{name!r}] = {name}\n"
            "If a cell above makes or sends it, run that one instead."
        )
    return (
        f"No cell has made {name!r} on these ranks, and a new cluster starts with no variables. "
        f"Check its spelling, or run the cells above first: {RUN_ABOVE}."
    )


def _variable_for(cluster: Cluster) -> str:
    names = [name for name, value in notebook.variables().items() if value is cluster]
    return next((name for name in names if not name.startswith("_")), "cluster")
