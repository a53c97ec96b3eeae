"""What replicas cost: the messages that average their gradients, under each stage of ZeRO, and the update."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from ..comm import Axis, Mesh
from ..comm.mesh import REPLICAS
from ..comm.ops import Operation
from ..layers.machinery.bucketing import bucket_limit
from .hardware import Hardware
from .levels import seconds_by_level
from .machinery.dealing import Load
from .machinery.recording import Recording, Weight, record_update
from .machinery.spreads import group_of
from .memory import replicas_of, share_of


class Traffic(NamedTuple):
    """The collectives in which all of a rank's weights, or their gradients, travel."""

    forward: tuple[str, ...] = ()  # beside each microbatch's forward pass
    backward: tuple[str, ...] = ()  # and beside its backward pass
    averaging: tuple[str, ...] = ()  # once in a step
    after_update: tuple[str, ...] = ()


TRAFFIC = [  # by the stage of ZeRO
    Traffic(averaging=("all_reduce",)),
    Traffic(averaging=("reduce_scatter",), after_update=("all_gather",)),
    Traffic(backward=("reduce_scatter",), after_update=("all_gather",)),
    Traffic(forward=("all_gather",), backward=("all_gather", "reduce_scatter")),
]


class Cost(NamedTuple):
    seconds: float
    nbytes: int  # passed to calls


class Replicated:
    """One rank's weights, and the ranks that have copies of them."""

    def __init__(self, load: Load, recording: Recording, hardware: Hardware, mesh: Mesh, zero: int) -> None:
        self.hardware = hardware
        self.mesh = mesh
        self.zero = zero
        self.parts = sum(count for stage in load.stages for _, count in stage.parts)
        alike: Counter[Weight] = Counter()
        for name, count in load.weights:
            alike[recording.weights[name]] += count
        self.weights = list(alike.items())
        self.by_replicas: dict[Axis, list[tuple[Weight, int]]] = defaultdict(list)
        for weight, count in self.weights:
            replicas = replicas_of(weight, mesh)
            if replicas.size > 1:
                self.by_replicas[replicas].append((weight, count))

    def cost(self, ops: tuple[str, ...], beside: float = 0) -> Cost:
        """The time that these collectives add, if they can hide behind `beside` seconds of other work."""
        seconds = 0.0
        can_hide = 0.0
        nbytes = 0
        for op, (replicas, weights) in itertools.product(ops, self.by_replicas.items()):
            whole = sum(count * weight.numbers * weight.itemsize for weight, count in weights)
            passed = whole // replicas.size if op == "all_gather" else whole
            buckets = self._buckets(weights, whole)
            levels = seconds_by_level(op, passed / buckets, group_of(replicas), self.hardware).values()
            # While one bucket is on the slower level, the next is on the other. Nothing hides the last.
            overlapping = (buckets - 1) * max(levels)
            copying = buckets * self._kernel(4 * whole / buckets)  # into a bucket, and out of it
            seconds += overlapping + sum(levels) + copying
            nbytes += passed
            # Only two buckets travel at a time, so the small ones after an expert's make the device wait for it.
            if self.zero == 3 or not any(weight.is_expert for weight, _ in weights):
                can_hide += overlapping
        hidden = 0 if self.hardware.synchronous else min(beside, can_hide)
        return Cost(seconds - hidden, nbytes)

    def _buckets(self, weights: list[tuple[Weight, int]], whole: int) -> int:
        if self.zero == 3:  # a layer's weights travel together
            return self.parts
        limit = bucket_limit(whole)
        return math.ceil(
            sum(count * min(1, weight.numbers * weight.itemsize / limit) for weight, count in weights)
        )

    def updated(self, weight: Weight) -> int:
        """How many of its numbers this rank updates."""
        if not weight.trained:
            return 0
        return share_of(weight, self.mesh) if self.zero else weight.numbers

    @functools.cached_property
    def updating(self) -> int:
        """The bytes that the update adds: gradients in float32. At stage 1, the whole ones have gone by then."""
        nbytes = 0
        for weight, count in self.weights:
            if weight.itemsize < 4:
                nbytes += count * 4 * self.updated(weight)
            if self.zero == 1 and weight.trained:
                nbytes -= count * weight.itemsize * (weight.numbers - self.updated(weight))
        return nbytes

    @functools.cached_property
    def gathered(self) -> int:
        """The bytes that stages 2 and 3 hold whole: two layers' gradients, and at stage 3 their weights too."""
        if self.zero < 2 or self.mesh[REPLICAS].size == 1:
            return 0
        sizes = [(weight.numbers * weight.itemsize, count) for weight, count in self.weights]
        layer = sum(count * nbytes for nbytes, count in sizes) // self.parts
        largest = max(nbytes for nbytes, _ in sizes)
        return 2 * max(layer, largest) * (self.zero - 1)

    def update_seconds(self) -> float:
        """Each weight takes a few elementwise kernels, and the host may be slower to launch them."""
        launches = 0
        nbytes = 0
        for weight, count in self.weights:
            kernels = record_update(weight.itemsize)
            launches += count * len(kernels)
            nbytes += count * self.updated(weight) * sum(op.read + op.written for op in kernels)
        host = launches * self.hardware.launch
        device = launches * self._kernel(nbytes / launches)
        return host + device if self.hardware.synchronous else max(host, device)

    def _kernel(self, nbytes: float) -> float:
        """An elementwise one, which reads and writes that much in all."""
        seconds, _ = self.hardware.kernel(Operation("", 0, int(nbytes), 0, "", "", "", "update"))
        return seconds
