"""Compare every rank's tensor with the right one, and say how it is wrong, not only that it is.

The exercise checker and `verify` both get their sentences from here.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...comm import Mesh
from ..layout import Layout

Close = Callable[[Tensor, Tensor], bool]


def nearly_equal(a: Tensor, b: Tensor) -> bool:
    """An exercise's inputs are float64, but a learner may well pass through float32."""
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-5, atol=1e-6)


def explain(
    what: str, answers: Mapping[int, object], whole: Tensor, layout: Layout, close: Close = nearly_equal
) -> str | None:
    """Each rank's answer should be its block of `whole` under `layout`. Returns the first thing that is wrong."""
    blocks = {rank: settled(layout).shard(whole, rank).double() for rank in answers}
    tensors = {}
    for rank, answer in answers.items():
        if not isinstance(answer, Tensor):
            return f"{what} on rank {rank} is not a tensor, but {type(answer).__name__}."
        if answer.shape != blocks[rank].shape:
            shapes = f"has shape {tuple(answer.shape)}, but should have {tuple(blocks[rank].shape)}"
            problem = f"{what} on rank {rank} {shapes}."
            if answer.shape == whole.shape:
                problem += " That is the whole tensor: keep only this rank's block."
            return problem
        tensors[rank] = answer.double()

    # If the layout says that a sum is still owed, it is that sum which must be right.
    owed = layout.mesh[layout.spec.partial]
    sums = {}
    for rank in tensors:
        terms = [tensors[peer] for peer in owed.ranks_of(rank)]
        sums[rank] = torch.stack(terms).sum(0)
    for rank in sums:
        if not close(sums[rank], blocks[rank]):
            summed = " (summed over its axis)" if owed.size > 1 else ""
            return f"{what} on rank {rank}{summed} {_how(rank, sums, blocks, layout, close)}"
    return None


def settled(layout: Layout) -> Layout:
    """The same layout once its pending sum has been taken."""
    spec_without_sum = str(layout.spec).partition("+")[0]
    return layout.with_spec(spec_without_sum)


def _how(
    rank: int, answers: Mapping[int, Tensor], blocks: Mapping[int, Tensor], layout: Layout, close: Close
) -> str:
    """Try each common mistake in turn, and name the first that would give this rank's answer."""
    got = answers[rank]
    want = blocks[rank]
    if (want.isfinite() & ~got.isfinite()).any():
        return "holds NaN or infinity."
    if not got.any():
        return "is all zeros."
    for other, block in blocks.items():
        if close(got, block):
            return f"has the {_word_for_a_block(layout)} of rank {other}."
    for other in answers:
        should_be_a_copy = other != rank and torch.equal(blocks[other], want)
        if should_be_a_copy and close(answers[other], want):
            return f"is not the same as rank {other}'s copy, which is right: the replicas have drifted apart."
    return (
        _sum_still_owed(rank, answers, want, layout.mesh, close)
        or _wrong_scale(got, want, layout.mesh, close)
        or _but_for_a_bias(rank, answers, want, layout.mesh, close)
        or _wrong_values(got, want, close)
    )


def _word_for_a_block(layout: Layout) -> str:
    split_dims = [dim for dim, axes in enumerate(layout.spec.dims) if axes]
    is_a_matrix = len(layout.shape) == 2
    if is_a_matrix and split_dims == [0]:
        return "rows"
    if is_a_matrix and split_dims == [1]:
        return "columns"
    return "block"


def _sum_still_owed(
    rank: int, answers: Mapping[int, Tensor], want: Tensor, mesh: Mesh, close: Close
) -> str | None:
    got = answers[rank]
    all_axes = tuple(range(mesh.ndim))
    candidates: list[int | tuple[int, ...]] = [*all_axes, all_axes]  # each by itself, then all together
    for axis in candidates:
        terms = [answers[peer] for peer in mesh[axis].ranks_of(rank) if peer in answers]
        if any(term.shape != got.shape for term in terms):
            continue
        if all(close(term, got) for term in terms):  # these are copies, not terms
            continue
        name = repr(mesh.names[axis]) if mesh.names and isinstance(axis, int) else axis
        if close(torch.stack(terms).sum(0), want):
            return f"is only one term of the answer: the sum over mesh axis {name} is still owed."
        if close(torch.stack(terms).mean(0), want):
            return f"is only this rank's own: the mean over mesh axis {name} is still owed."
    return None


def _wrong_scale(got: Tensor, want: Tensor, mesh: Mesh, close: Close) -> str | None:
    ratio = (got.flatten() @ want.flatten() / want.square().sum()).item()  # the best fit, by least squares
    factor = max(ratio, 1 / ratio) if ratio > 0 else 0
    rank_counts = [count for count in (*mesh.shape, mesh.size) if count > 1]
    by_the_ranks = any(math.isclose(factor, count, rel_tol=0.02) for count in rank_counts)
    if want.numel() <= 1 and not by_the_ranks:  # any one number is a multiple of another
        return None
    if not close(got / ratio, want):
        return None
    if ratio < 0:
        return f"is {ratio:.3g} times the answer."
    problem = f"is {factor:.3g} times too {'large' if ratio > 1 else 'small'}."
    if by_the_ranks and ratio > 1:
        problem += " It is multiplied by the number of ranks, as if copies had been added up."
    elif by_the_ranks:
        problem += " It is divided by the number of ranks, as if a mean had been taken for a sum."
    return problem


def _but_for_a_bias(
    rank: int, answers: Mapping[int, Tensor], want: Tensor, mesh: Mesh, close: Close
) -> str | None:
    """A bias that is added afterwards hides a missing sum or a wrong scale. Taking away the mean row removes it."""
    if want.ndim < 2 or want.shape[:-1].numel() < 3:
        return None
    answers = {peer: _centred(answer) for peer, answer in answers.items()}
    want = _centred(want)
    if close(answers[rank], want):
        return None
    problem = _sum_still_owed(rank, answers, want, mesh, close)
    if problem is None:
        problem = _wrong_scale(answers[rank], want, mesh, close)
    if problem is None:
        return None
    return f"(leaving its bias aside) {problem}"


def _centred(x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    return x - rows.mean(0)


def _wrong_values(got: Tensor, want: Tensor, close: Close) -> str:
    if want.numel() == 1:
        return f"is {got.item():.6g}, but should be {want.item():.6g}."
    error = got - want
    error_once_sorted = got.flatten().sort().values - want.flatten().sort().values
    if error_once_sorted.norm() < 1e-3 * error.norm():
        return "has the right values in the wrong order."
    row_length = got.shape[-1] if got.ndim else 1
    errors_by_row = error.reshape(-1, row_length)
    if len(errors_by_row) > 1 and close(got - errors_by_row[0], want):
        return "is off by the same vector in every row, as if a bias were counted the wrong number of times."
    wrong = ~torch.isclose(got, want, rtol=1e-5, atol=1e-6)
    worst = tuple(int(i) for i in torch.unravel_index(error.abs().argmax(), got.shape))
    digits = 4 if f"{got[worst]:.4g}" != f"{want[worst]:.4g}" else 8  # enough to tell them apart
    example = f"At {list(worst)} it has {got[worst]:.{digits}g}, not {want[worst]:.{digits}g}."
    return f"is wrong in {max(int(wrong.sum()), 1)} of {wrong.numel()} places. {example}"
