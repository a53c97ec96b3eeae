"""How a notebook shows an error: lablib's own in short, and a missing name or lab with what to do next."""

import os
from types import ModuleType, TracebackType

from IPython.core.interactiveshell import InteractiveShell

from ..transport.sites import is_cell
from ..transport.world import name_ranks
from . import labs, notebook
from .cluster import Cluster, open_clusters
from .notebook import RUN_ABOVE
from .tracebacks import frames_of, is_deliberate, missing_name, short_form

_CHOOSE = "run %lab with the lab's number, as in `%lab 2`, and then the notebook from its first cell."


def register(shell: InteractiveShell) -> None:
    """IPython has room for one handler. One that is there already, as Colab's is, keeps its own kinds of error."""
    their_kinds = shell.custom_exceptions
    theirs = getattr(shell, "CustomTB", None)

    def handle(
        shell: InteractiveShell,
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType,
        tb_offset: int | None = None,
    ) -> list[str] | None:
        if theirs and isinstance(error, their_kinds) and not _is_a_lab_module_missing(error):
            return theirs(kind, error, trace, tb_offset=tb_offset)
        _show(shell, error, trace, tb_offset)
        return None

    shell.set_custom_exc((Exception, KeyboardInterrupt, *their_kinds), handle)


def _show(shell: InteractiveShell, error: BaseException, trace: TracebackType, tb_offset: int | None) -> None:
    advice = _advice_for(error)
    if advice:
        error.add_note(advice)
    lines = None
    if is_deliberate(error):
        lines = short_form(error)
    elif hasattr(error, "__notes__") and not hasattr(error, "_render_traceback_"):
        lines = shell.InteractiveTB.structured_traceback(type(error), error, trace, tb_offset=tb_offset)
        lines += [note for note in error.__notes__ if not _is_shown(note, lines)]
    if lines:
        vars(error)["_render_traceback_"] = lambda: lines
    has_run = any(is_cell(frame.tb_frame.f_code.co_filename) for frame in frames_of(error))
    shell.showtraceback((type(error), error, trace), tb_offset=tb_offset, running_compiled_code=has_run)
    if lines:
        del vars(error)["_render_traceback_"]  # so that %tb shows it whole


def _is_shown(note: str, lines: list[str]) -> bool:
    """IPython 7 leaves out an exception's notes."""
    return note.partition("\n")[0] in "".join(lines)


def _advice_for(error: BaseException) -> str | None:
    name = missing_name(error)
    if name:
        return missing_in_notebook(name)
    if _is_a_lab_module_missing(error):
        return _missing_from_the_lab()
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        is_a_labs = error.obj.__name__ in labs.module_names()
        if is_a_labs and labs.chosen():
            return f"It is from {labs.chosen()}. If this notebook is of another lab: {_CHOOSE}"
    return None


def _is_a_lab_module_missing(error: BaseException) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name in labs.module_names()


def _missing_from_the_lab() -> str:
    if labs.chosen():
        return f"There is no such file in {labs.chosen()}. If this notebook is of another lab: {_CHOOSE}"
    return (
        f"It is a file beside the notebook, and there is none in the working folder, {os.getcwd()}. "
        f"To find it from here: {_CHOOSE}\nThe labs are {labs.listing()}."
    )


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
