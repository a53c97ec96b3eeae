"""Dealing layers out to stages by their cost, since the slowest stage sets the pace of a pipeline."""

from collections.abc import Iterable, Sequence

from torch import nn


def cost_of(modules: Iterable[nn.Module], config: object) -> float:
    """Multiply-adds for each token: one for each weight that the token meets. Attention's scores are left out."""
    cost = 0.0
    for module in modules:
        for name, part in module.named_modules():
            if isinstance(part, nn.Embedding):  # a lookup multiplies nothing
                continue
            for weight in part.parameters(recurse=False):
                share = 1.0
                if weight.ndim == 3 and name.endswith("experts"):  # a token visits only a few of them
                    share = getattr(config, "num_experts_per_tok", len(weight)) / len(weight)
                cost += share * weight.numel()
    return cost


def balanced_sizes(layers: Sequence[float], stages: int, *, before: float, after: float) -> list[int]:
    """The number of layers in each stage that makes the dearest stage as cheap as it can be.

    layers: the cost of each. The first stage also pays `before`, and the last `after`, for a head.
    """
    # best[n] has the costs and the sizes of the stages so far, for the best way to deal them the first n layers.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [])}
    # No stage of the best deal is dearer than the average by more than one item. That cuts the search short.
    limit = (before + sum(layers) + after) / stages + max(layers, default=0) + max(before, after)
    for stage in range(stages):
        most = len(layers) - max(0, stages - stage - 2)  # leave a layer for each later stage but the last
        is_last = stage == stages - 1
        extra = before if stage == 0 else 0.0
        if is_last:
            extra += after
        fewest = 0 if is_last and after else 1  # a head may be work enough
        ways: dict[int, list[tuple[list[float], list[int]]]] = {}
        for start, (costs, sizes) in best.items():
            for stop in range(start + fewest, most + 1):
                cost = extra + sum(layers[start:stop])
                if cost > limit:
                    break
                dearest_first = sorted([*costs, cost], reverse=True)
                ways.setdefault(stop, []).append((dearest_first, [*sizes, stop - start]))
        best = {stop: min(options) for stop, options in ways.items()}
    if len(layers) not in best:
        raise ValueError(f"{len(layers)} layers cannot make {stages} stages")
    _, sizes = best[len(layers)]
    return sizes
