"""A plan, and the search: price every mesh, drop those that cannot run or do not fit, and rank the rest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..comm import Mesh
from .machinery.checks import check_some_plan_fits
from .machinery.tables import plan_line, ranking_table
from .memory import Memory


@dataclass(frozen=True, repr=False)
class Deployment:
    """One step on one mesh, modelled. `memory` and `nbytes` have an entry for the fullest rank of each stage."""

    mesh: Mesh
    microbatches: int
    tokens: int  # in the step, over all replicas
    times: dict[str, float]  # seconds of "compute", and lost to each axis: to "pp" with its bubble
    memory: tuple[Memory, ...]
    nbytes: tuple[dict[str, int], ...]  # passed to calls along each axis, as a trace counts them

    temporary: tuple[int, ...] = ()  # for each stage, the bytes that come on top of its `memory` for a moment
    launches: float = 0.0  # the seconds of "compute" in which the device waits for its host
    mfu: float = 0.0  # the model's own arithmetic, as a share of what the devices could do in that time
    first_token: float | None = None  # in decoding: seconds to read one prompt
    fits: bool = field(default=True, compare=False)
    code: str = field(default="", compare=False)  # the lines that run it

    @property
    def peak(self) -> int:
        """The bytes on the fullest rank of all."""
        temporary = self.temporary or [0] * len(self.memory)
        return max(sum(stage) + extra for stage, extra in zip(self.memory, temporary))

    @property
    def latency(self) -> float:
        """Seconds for a step."""
        return sum(self.times.values())

    @property
    def throughput(self) -> float:
        """Tokens per second, over all replicas."""
        return self.tokens / self.latency

    def __repr__(self) -> str:
        return plan_line(self)


class Ranking(list[Deployment]):
    """The plans, fastest first. `dropped` has the reason for each other mesh, by its shape."""

    def __init__(self, plans: Iterable[Deployment], dropped: dict[tuple[int, ...], str]) -> None:
        super().__init__(plans)
        self.dropped = dropped

    def __str__(self) -> str:
        return ranking_table(self)


def rank_meshes(meshes: Iterable[Mesh], price: Callable[[Mesh], Deployment], memory: float) -> Ranking:
    """`price` raises a ValueError for a mesh on which the model cannot run."""
    plans = []
    dropped = {}
    for mesh in meshes:
        try:
            plans.append(price(mesh))
        except ValueError as refusal:
            dropped[mesh.shape] = str(refusal)
    check_some_plan_fits([plan.peak for plan in plans], memory, dropped)

    for plan in plans:
        if not plan.fits:
            dropped[plan.mesh.shape] = f"a rank needs {plan.peak / 1e9:,.3g} GB, and has {memory / 1e9:,.3g}"
    fitting = [plan for plan in plans if plan.fits]
    fitting.sort(key=lambda plan: plan.throughput, reverse=True)
    return Ranking(fitting, dropped)
