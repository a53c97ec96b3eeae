"""Which parts and weights of an outline each rank of a pipeline gets, as `split_stages` deals them."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ...models.t5_pipeline import place_t5_layers, sizes_by_cost
from ...policies.machinery.chains import layer_ranges
from .outline import Outline, Stack


class Stage(NamedTuple):
    parts: tuple[tuple[str, int], ...]  # in order, each with the number of times that it runs in a row
    receives: tuple[str, ...]  # the parts whose outputs come from the stage before
    sends: tuple[str, ...]


class Load(NamedTuple):
    """What the ranks at one position along "pp" hold. Parts and weights go by the names of their examples."""

    stages: tuple[Stage, ...]
    weights: tuple[tuple[str, int], ...]  # each with how many there are like it
    tied: tuple[tuple[str, tuple[int, ...]], ...]  # those that other positions hold too, with all the holders


class _Cut(NamedTuple):
    parts: list[str]
    sends: tuple[str, ...]
    weights: list[nn.Parameter]


@functools.lru_cache(maxsize=256)
def deal(outline: Outline, placement: tuple[int, ...], balance: str) -> list[Load]:
    """`placement` has each stage's position along "pp"."""
    cuts = list(_cuts(outline, len(placement), balance))
    stages: dict[int, list[Stage]] = {position: [] for position in sorted(placement)}
    holders: dict[nn.Parameter, set[int]] = {}
    received: tuple[str, ...] = ()
    for cut, position in zip(cuts, placement):
        runs = tuple((name, len(list(same))) for name, same in itertools.groupby(cut.parts))
        sent = () if cut is cuts[-1] else cut.sends
        stages[position].append(Stage(runs, received, sent))
        received = sent
        for weight in cut.weights:
            holders.setdefault(weight, set()).add(position)

    weights: dict[int, Counter[str]] = {position: Counter() for position in stages}
    tied: dict[int, list[tuple[str, tuple[int, ...]]]] = {position: [] for position in stages}
    for weight, positions in holders.items():
        for position in positions:
            weights[position][outline.example_of[weight]] += 1
            if len(positions) > 1:
                tied[position].append((outline.example_of[weight], tuple(sorted(positions))))
    return [Load(tuple(stages[at]), tuple(weights[at].items()), tuple(tied[at])) for at in stages]


def _cuts(outline: Outline, count: int, balance: str) -> Iterator[_Cut]:
    model = outline.model
    if count == 1:
        parts = [
            part for stack in outline.stacks for part in _parts(stack, range(len(stack.examples)), True, True)
        ]
        yield _Cut(parts, (), list(model.parameters()))
    elif model.config.is_encoder_decoder:
        yield from _cuts_of_t5(outline, count, balance)
    else:
        (stack,) = outline.stacks
        everywhere = _on_every_stage(outline)
        ranges = layer_ranges(model, stack.chain, count, None, balance)
        for stage, layers in enumerate(ranges):
            parts = _parts(stack, layers, stage == 0, stage == count - 1)
            weights = _weights_in(outline, stack.chain.modules_of(stage, ranges))
            yield _Cut(parts, (parts[-1],), everywhere + weights)


def _cuts_of_t5(outline: Outline, count: int, balance: str) -> Iterator[_Cut]:
    """No stage mixes the two sides. Each has its side's position biases, and passes the encoder's output on."""
    model = outline.model
    encoder, decoder = outline.stacks
    sizes: Any = place_t5_layers(len(encoder.examples), len(decoder.examples), count)
    if balance == "cost":
        sizes = sizes_by_cost(model, count)
    for stack, own_sizes in zip(outline.stacks, sizes):
        side = stack.name.partition(".")[0]
        start = 0
        for size in own_sizes:
            layers = range(start, start + size)
            start += size
            is_first = layers.start == 0
            is_last = layers.stop == len(stack.examples)
            names = [stack.chain.layers[number] for number in layers]
            names.append(f"{stack.name}.0.layer.0.SelfAttention.relative_attention_bias")
            if is_first:
                names.append(f"{side}.embed_tokens")
            if is_last:
                names.append(f"{side}.final_layer_norm")
            if is_last and stack is decoder:
                names.append("lm_head")
            parts = _parts(stack, layers, is_first, is_last)
            if not is_first:  # like layer 0, it keeps what all the stage's layers share
                parts[0] = f"{stack.name}.0"
            passed_on = (f"after {encoder.name}",) if stack is decoder else ()
            yield _Cut(parts, (parts[-1], *passed_on), _weights_in(outline, names))


def _weights_in(outline: Outline, names: list[str]) -> list[nn.Parameter]:
    return [weight for name in names for weight in _weights_of(outline, name)]


@functools.lru_cache(maxsize=4096)  # a search deals the same modules out many times
def _weights_of(outline: Outline, name: str) -> list[nn.Parameter]:
    return list(outline.model.get_submodule(name).parameters())


@functools.lru_cache(maxsize=16)
def _on_every_stage(outline: Outline) -> list[nn.Parameter]:
    return outline.stacks[0].chain.other_weights(outline.model)


def _parts(stack: Stack, layers: range, is_first: bool, is_last: bool) -> list[str]:
    parts = [f"before {stack.name}"] if is_first else []
    parts += [f"{stack.name}.{stack.examples[number]}" for number in layers]
    return [*parts, f"after {stack.name}"] if is_last else parts
