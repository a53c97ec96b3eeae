"""Run the whole model and the split one, forward and backward, from the same random upstream gradient."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ... import comm
from ...comm import Mesh
from ...pipeline.stages import Stages
from ...sharding.layout import Layout
from ...sharding.placement import is_split, layout_of
from ...sharding.randomness import generator_of
from ...transport import world
from ...transport.torch_internals import tree_map_only
from .comparing import Comparison, Pair, tolerance_for, typical_size
from .pairing import Pairing, one_microbatch, stage_arguments
from .watching import Key, Watch, left_as_found, snapshot, tensors_in


class Passes:
    """The two models, and in `comparison.right` the verdict on every tensor so far. At first, on the weights."""

    def __init__(
        self,
        split: nn.Module,
        whole: nn.Module,
        pairing: Pairing,
        mesh: Mesh,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        slack: float = 1,
    ) -> None:
        self.split = split
        self.whole = whole
        self.pairing = pairing
        self.mesh = mesh
        self.args, self.whole_kwargs, self.split_kwargs = args, kwargs, kwargs
        if isinstance(split, Stages):
            self.args, self.whole_kwargs, self.split_kwargs = stage_arguments(whole, args, kwargs)
        self._slack = slack
        self.comparison = Comparison(mesh, self._tolerance([]), map(layout_of, split.parameters()))

        theirs = dict(whole.named_parameters()) | dict(whole.named_buffers())
        pairs = {}
        for name, ours in (pairing.weights | pairing.buffers).items():
            pairs[Key("weight", name)] = Pair(snapshot(ours), theirs[name].detach(), _known_layout(ours))
        self.comparison.add(pairs)
        self.comparison.hear_from_all_stages()

    def _tolerance(self, results: list[Tensor]) -> float:
        in_use = [*self.whole.parameters(), *self.split.parameters(), *results]
        return min(self._slack * tolerance_for(in_use), 0.25)

    def run(self) -> None:
        self._split_was_training = self.split.training
        self.is_random = self._is_random()
        if self.is_random or self.split.training != self.whole.training:  # the split one draws other masks
            self.whole.eval()
            self.split.eval()
        with _one_seed():
            self._run_whole()
        self.comparison.tolerance = self._tolerance(self.results)
        with _one_seed():
            self._run_split()
        self._compare()

    def _run_whole(self) -> None:
        for name, weight in self.whole.named_parameters():
            weight.requires_grad_(name in self.pairing.trained)
        leaves = self._whole_forward()

        # Each replica has its own upstream gradient, or one that was never averaged would go unnoticed.
        source = torch.Generator().manual_seed(self.mesh["dp"].index)
        self.upstream = [_noise_like(y, source) if y.requires_grad else None for y in self.results]
        with ExitStack() as hooks:
            for name, weight in self.whole.named_parameters():
                if weight.requires_grad:  # only to learn the order in which the gradients come
                    hooks.enter_context(weight.register_hook(functools.partial(self._came, name)))
            _backward(_dot(self.results, self.upstream))
        for name, weight in self.whole.named_parameters():
            if weight.requires_grad:
                grad = torch.zeros_like(weight) if weight.grad is None else snapshot(weight.grad)
                self.theirs.seen[Key("gradient", name)] = comm.all_reduce(grad, self.mesh["dp"], op="mean")
            weight.grad = None
        for number, leaf in enumerate(leaves):
            self.theirs.note(Key("input gradient", "", number), leaf.grad)
        self._check_finite()

    def _came(self, name: str, grad: Tensor) -> None:
        self.theirs.seen[Key("gradient", name)] = None

    def _is_random(self) -> bool:
        generators = _generators()
        before = [generator.get_state() for generator in generators]
        args, kwargs, _ = _fresh_inputs(self.args, self.whole_kwargs)
        with left_as_found(self.whole), torch.no_grad():
            self.whole(*args, **kwargs)
            return not all(torch.equal(g.get_state(), state) for g, state in zip(generators, before))

    def _whole_forward(self) -> list[Tensor]:
        self.theirs = Watch({name: module for name, module in self.whole.named_modules() if name})
        args, kwargs, leaves = _fresh_inputs(self.args, self.whole_kwargs)
        with self.theirs.forward_pass():
            self.results = tensors_in(self.whole(*args, **kwargs))
        if isinstance(self.split, Stages) and hasattr(self.whole, "config"):
            del self.results[1:]  # a last stage gives just the logits, or the hidden states
        if not self.results:
            raise ValueError("the whole model returns no tensor, so there is nothing to compare")
        for number, y in enumerate(self.results):
            self.theirs.note(Key("output", "", number), y)
        return leaves

    def _check_finite(self) -> None:
        for key, tensor in self.theirs.seen.items():
            decides = key.kind == "gradient" or key[:2] == ("output", "")
            if decides and tensor is not None and tensor.isnan().any():
                raise ValueError(
                    f"the whole model's own {key.kind} {key.name} has NaN, so it is no oracle. "
                    "Check the inputs, or compare in float32 or float64."
                )

    def _run_split(self) -> None:
        self.ours = Watch(self.pairing.modules)
        args, kwargs, self.leaves = _fresh_inputs(self.args, self.split_kwargs)
        if isinstance(self.split, Stages):
            pipeline = one_microbatch(self.split, lambda output, _: self._loss(output))
            with self.ours.forward_pass():
                pipeline.step(*args, **kwargs)
            return
        with self.ours.forward_pass():
            output = self.split(*args, **kwargs)
        _backward(self._loss(output))

    def _loss(self, output: object) -> Tensor:
        """A number whose gradient, for each of the model's outputs, is this rank's block of the upstream one."""
        outputs = [y.full_tensor() if hasattr(y, "full_tensor") else y for y in tensors_in(output)]
        if len(outputs) != len(self.results):
            raise ValueError(
                f"the split model returns {len(outputs)} tensor(s), and the whole one {len(self.results)}"
            )
        keys = [Key("output", "", number) for number in range(len(outputs))]
        pairs = {key: Pair(snapshot(y), snapshot(want)) for key, y, want in zip(keys, outputs, self.results)}
        if not all(self.comparison.add(pairs).values()):
            return torch.zeros(())
        layouts = [self.comparison.pairs[key].layout for key in keys]
        return _dot(
            outputs, [g if g is None or not at else at.shard(g) for g, at in zip(self.upstream, layouts)]
        )

    def _compare(self) -> None:
        pairs = {}
        floors = _floors({key.name: g for key, g in self.theirs.seen.items() if key.kind == "gradient"})
        for name, weight in self.pairing.weights.items():
            want = self.theirs.seen.get(Key("gradient", name))
            if want is not None:
                grad = None if weight.grad is None else snapshot(weight.grad)
                pairs[Key("gradient", name)] = Pair(grad, want, _known_layout(weight), floors[name])
        has_the_inputs = not isinstance(self.split, Stages) or 0 in self.split.numbers
        for number, leaf in enumerate(self.leaves if has_the_inputs else ()):
            self.ours.note(Key("input gradient", "", number), leaf.grad)
        for key, ours in self.ours.seen.items():
            want = self.theirs.seen.get(key)
            if want is not None and self.ours.calls[key.name] == self.theirs.calls[key.name]:
                pairs[key] = Pair(ours, want)
        self.comparison.add(pairs)
        self.comparison.hear_from_all_stages()

    def outputs_in_training(self) -> dict[str, Tensor]:
        """With the masks on: each output of a module that ranks along "tp" should hold copies of."""
        watch = Watch(self.pairing.modules)
        args, kwargs, _ = _fresh_inputs(self.args, self.split_kwargs)
        self.split.train(self._split_was_training)
        with torch.no_grad(), watch.forward_pass():
            if isinstance(self.split, Stages):
                one_microbatch(self.split, lambda *_: torch.zeros(())).step(*args, **kwargs)
            else:
                for number, y in enumerate(tensors_in(self.split(*args, **kwargs))):
                    watch.note(Key("output", "", number), y)
        outputs: dict[str, Tensor] = {}
        for key, seen in watch.seen.items():
            pair = self.comparison.pairs.get(key)
            were_copies = pair and pair.layout and not pair.layout.spec.axes and self.comparison.right[key]
            if key.kind == "output" and were_copies and seen is not None:
                outputs.setdefault(key.name, seen)
        return outputs


def _known_layout(weight: Tensor) -> Layout | None:
    return layout_of(weight) if is_split(weight) else None


def _generators() -> list[torch.Generator]:
    return [generator_of(torch.device("cpu")), generator_of(world.device())]


@contextmanager
def _one_seed() -> Iterator[None]:
    """For a model that draws random numbers even in eval mode."""
    states = [generator.get_state() for generator in _generators()]
    for generator in _generators():
        generator.manual_seed(0)
    yield
    for generator, state in zip(_generators(), states):
        generator.set_state(state)


def _fresh_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any, list[Tensor]]:
    """Copies, and the leaves that collect their gradients: for the first input, and any other that asks."""
    first = next(iter(tensors_in([args, kwargs])), None)
    leaves: list[Tensor] = []

    def fresh(tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad or (tensor is first and tensor.is_floating_point())):
            return tensor.clone()
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1].clone()

    own_args, own_kwargs = tree_map_only(Tensor, fresh, (args, dict(kwargs)))
    return own_args, own_kwargs, leaves


def _noise_like(y: Tensor, source: torch.Generator) -> Tensor:
    """Of length one, so that a loss counts for as much as the logits beside it."""
    noise = torch.randn(y.shape, generator=source, dtype=torch.float64, device="cpu")
    return (noise / max(y.numel(), 1) ** 0.5).to(y)


def _dot(outputs: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Tensor:
    terms = [(y * g.to(y)).sum() for y, g in zip(outputs, upstream) if g is not None]
    return torch.stack([term.real.double() for term in terms]).sum() if terms else torch.zeros(())


def _backward(loss: Tensor) -> None:
    if loss.requires_grad:
        loss.backward()


def _floors(grads: Mapping[str, Tensor | None]) -> dict[str, float]:
    """A key's bias has no gradient but for rounding, which is in proportion to the gradients around it."""
    sizes = {name: typical_size(grad) for name, grad in grads.items() if grad is not None}
    by_module: dict[str, float] = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        by_module[module] = max(size, by_module.get(module, 0))
    largest = max(sizes.values(), default=0)
    return {name: max(by_module[name.rpartition(".")[0]] / 20, largest / 1000, 1e-9) for name in sizes}
