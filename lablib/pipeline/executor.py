"""The one executor. It walks this rank's row of any schedule."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import comm
from ..layers.batches import warn_of_unequal_means
from ..layers.machinery.labels import IGNORED, Deal, Labels
from ..sharding.layout import deal
from ..transport import world
from ..transport.torch_internals import tree_flatten, tree_leaves, tree_map, tree_unflatten
from .messages import Post, Routes
from .schedule import Schedule, Span
from .stages import Stages


class Pipeline:
    """Runs `stages` by `schedule`. Every rank of the mesh makes one, and makes the same calls on it.

    loss: `loss(output, target)` for one microbatch. With `reduction="mean"` it is a mean over the microbatch's
        rows, and is weighted by their number. With "tokens" it is a mean over the targets that are not -100,
        and is weighted by their number, across replicas too. With "sum" the losses are simply added.
    """

    def __init__(
        self,
        stages: Stages,
        schedule: Schedule,
        loss: Callable[..., Tensor] | None = None,
        *,
        reduction: str = "mean",
    ) -> None:
        known = reduction in ("mean", "tokens", "sum")
        if not (isinstance(stages, Stages) and isinstance(schedule, Schedule) and known):
            raise TypeError(
                "write Pipeline(split_stages(model, mesh), schedule, loss), with reduction 'mean', 'tokens' or 'sum'"
            )
        self.stages, self.schedule, self._loss, self._reduction = stages, schedule, loss, reduction
        self._axis = axis = stages.mesh["pp"]
        wanted = [stage for stage, rank in enumerate(schedule.placement) if rank == axis.index]
        if len(schedule.rows) != axis.size or wanted != stages.numbers:
            raise ValueError(
                f"the schedule is for {len(schedule.rows)} rank(s), with stages {wanted} on this one, but the mesh has "
                f"pp={axis.size} and this rank holds {stages.numbers}. Pass split_stages schedule=schedule."
            )
        self.spans: list[Span] = []  # this rank's last run, in seconds since the epoch
        self._microbatches = schedule.microbatches
        self._routes = {True: Routes(schedule, axis.index, "FB"), False: Routes(schedule, axis.index, "F")}

    def step(self, *inputs: Any, target: Any = None, **shared: Any) -> float:
        """Forward and backward over one batch. Adds to the gradients, and returns the loss on every rank.

        Tensors are cut into microbatches along dimension 0. The first stage gets `inputs`, the loss gets `target`,
        and every stage gets `shared`. Under "dp", pass this replica's rows; gradients and loss are then averaged.
        Under `torch.no_grad()` there is no backward pass.
        """
        if self._loss is None:
            raise ValueError("to train, give the Pipeline a loss: Pipeline(stages, schedule, loss)")
        if self._reduction == "tokens" and not isinstance(target, Tensor):
            raise ValueError(
                'reduction="tokens" counts the targets that are not -100: pass one tensor as target='
            )
        if isinstance(target, Labels):
            target.deal.settled = True  # the weighting is ours
        mesh, training = self.stages.mesh, torch.is_grad_enabled()
        batches, rows = _microbatches((inputs, target, shared), self._microbatches)
        counts = [_count_targets(own_target, n) for (_, own_target, _), n in zip(batches, rows)]
        if self._reduction == "tokens" and self._has_the_loss():
            batches = [(first, _watched(own_target), rest) for first, own_target, rest in batches]
        with self.stages._one_step(training):
            losses = self._run(batches, self._weights(rows, counts), backward=training)
        _check_what_was_counted([own_target for _, own_target, _ in batches], counts)

        # The counts ride with the loss: their mean square is their mean, squared, only if all are equal.
        everyone = mesh["dp"] if training else mesh["pp", "dp"]
        count = sum(counts) if training or self._has_the_loss() else 0
        own = torch.tensor([sum(losses), count, count**2], dtype=torch.float64, device=self._device())
        total, count_sum, square_sum = comm.all_reduce(own, everyone).tolist()
        unequal = square_sum * mesh["dp"].size != count_sum**2
        unequal |= any(own_count * sum(rows) != sum(counts) * n for own_count, n in zip(counts, rows))
        if self._reduction == "mean" and unequal:
            warn_of_unequal_means('Give the Pipeline reduction="tokens".')
        return total / mesh["dp"].size

    @torch.no_grad()
    def predict(self, *inputs: Any, **shared: Any) -> Any:
        """Forward only. The rank with the last stage gets the whole batch's output, and the others None."""
        batches, _ = _microbatches((inputs, None, shared), self._microbatches)
        with self.stages._one_step(training=False):
            outputs = self._run(batches, None, backward=False)
        return tree_map(lambda *pieces: torch.cat(pieces), *outputs) if outputs else None

    def _has_the_loss(self) -> bool:
        return len(self._routes[True].home) - 1 in self.stages.numbers

    def _weights(self, rows: list[int], counts: list[int]) -> list[float]:
        """What each microbatch's loss is multiplied by."""
        if self._reduction == "sum" or not self._has_the_loss():
            return [1.0] * len(rows)
        if self._reduction == "mean":
            return [n / sum(rows) for n in rows]
        replicas = self.stages.mesh["dp"]
        total = int(comm.all_reduce(torch.tensor(sum(counts), device=self._device()), replicas))
        return [replicas.size * count / max(total, 1) for count in counts]  # the replicas are then averaged

    def _run(self, batches: list[Any], weights: list[float] | None, backward: bool) -> list[Any]:
        routes = self._routes[backward]
        post, last = Post(self._axis, routes, self._device()), len(routes.home) - 1
        saved = {}  # each live pass's inputs and outputs
        predictions, self.spans = {}, []

        for action in routes.row:
            kind, microbatch, stage = action
            first_inputs, own_target, own_shared = batches[microbatch]
            arrived = post.collect(action)
            started = time.time()
            if kind == "F":
                # A stage may write into its input, which autograd forbids for a leaf.
                given = [t if t is None else t.clone() for t in arrived] if stage else first_inputs
                output = self.stages(stage, *given, **own_shared)
                if stage == last and weights:
                    output = self._weighted_loss(output, own_target, weights[microbatch])
                    post.losses[microbatch] = output.item()
                elif stage == last:
                    predictions[microbatch] = output
                leaving = _as_tensors(output, stage) if stage < last or backward else []
                if backward:
                    saved[microbatch, stage] = arrived, _needing_grad(leaving)
                del given, output
            else:
                received, outputs = saved.pop((microbatch, stage))
                _backward(outputs, arrived if stage < last else [torch.ones_like(t) for t in outputs])
                leaving = [t.grad for t in _needing_grad(received)]  # None for one that went unused
                del received, outputs
            self.spans.append(Span(action, started, time.time()))
            post.deliver(action, leaving)
        post.finish()
        return [result for _, result in sorted((post.losses if weights else predictions).items())]

    def _weighted_loss(self, output: Any, target: Any, weight: float) -> Tensor:
        assert self._loss is not None
        if weight == 0:  # a mean over no targets would be NaN
            return torch.zeros(())
        return self._loss(output, target) * weight

    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self.stages.parameters()), world.device())


def _backward(outputs: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    used = [(output, grad) for output, grad in zip(outputs, grads) if grad is not None]
    if used:
        torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])


def _watched(target: Tensor) -> Labels:
    """The same targets, which note how many of them a loss counts."""
    return Labels.of(target, target, Deal(replicas=1, uneven=False))


def _check_what_was_counted(targets: Sequence[object], counts: Sequence[int]) -> None:
    counted = [target.deal.counted if isinstance(target, Labels) else None for target in targets]
    ratios = {round(float(theirs) / ours, 6) for theirs, ours in zip(counted, counts) if theirs is not None}
    if len(ratios) > 1:
        warn_of_unequal_means(
            "The loss counts other targets than those that are not -100: shift and mask them before the step."
        )


def _count_targets(target: Any, rows: int) -> int:
    if not isinstance(target, Tensor) or not target.ndim:
        return rows
    return target.numel() if target.dtype != torch.long else int((target != IGNORED).sum())


def _needing_grad(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t for t in tensors if t is not None and t.requires_grad]


def _as_tensors(output: Any, stage: int) -> list[Any]:
    tensors = list(output) if isinstance(output, tuple | list) else [output]
    if not all(t is None or isinstance(t, Tensor) for t in tensors):
        raise TypeError(
            f"stage {stage} must return a tensor or a tuple of tensors, not {type(output).__name__}"
        )
    return tensors


def _microbatches(batch: Any, count: int) -> tuple[list[Any], list[int]]:
    lengths = {len(t) for t in tree_leaves(batch) if isinstance(t, Tensor) and t.ndim}
    if len(lengths) != 1 or min(lengths) < count:
        raise ValueError(
            f"{count} microbatches need tensors that all have the same number of rows, {count} or more; "
            f"these have {sorted(lengths)}. Every rank passes the whole batch."
        )
    (rows,) = lengths
    leaves, structure = tree_flatten(batch)
    sizes = deal(rows, count)
    columns = [x.split(sizes) if isinstance(x, Tensor) and x.ndim else [x] * count for x in leaves]
    return [tree_unflatten(pieces, structure) for pieces in zip(*columns)], sizes
