"""Steps that succeed on every rank or fail on every rank, so that none waits for one that has given up."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..comm import Axis, Mesh
from ..comm.machinery.gathers import all_gather_json
from ..comm.mesh import all_ranks
from ..transport import world

_KINDS = (FileNotFoundError, OSError, TypeError, ValueError)


@contextmanager
def together(axis: Axis) -> Iterator[None]:
    """If the block raises on one rank, it raises on all. The block itself must send nothing."""
    try:
        yield
    except Exception as error:
        kind = next((i for i, known in enumerate(_KINDS) if isinstance(error, known)), None)
        all_gather_json([kind, f"{error} (on rank {world.rank()})"], axis)
        raise
    for kind, message in filter(None, all_gather_json(None, axis)):
        raise RuntimeError(message) if kind is None else _KINDS[kind](message)


@contextmanager
def writing(folder: Path, axis: Axis) -> Iterator[None]:
    """As `together`, for a block that writes files."""
    with together(axis):
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"could not write to {folder}: {error}. An earlier save there is still whole."
            ) from error


def check_same_commit(commit: str | None, mesh: Mesh) -> None:
    """Each host has its own cache, and each cache its own idea of where a branch is."""
    if commit is None or mesh.size == 1:
        return
    commits = all_gather_json(commit, all_ranks(mesh))
    if len(set(commits)) > 1:
        raise ValueError(
            f"the ranks found different commits of the model ({', '.join(dict.fromkeys(commits))}), "
            "so their shards would not fit together: give one of them as the revision, on every rank"
        )
