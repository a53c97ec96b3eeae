"""Random numbers that agree where a tensor is replicated, and are independent where it is split."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import comm
from ..comm import Axis
from ..transport import world
from ..transport.groups import check_axis
from ..transport.torch_internals import eager, in_backward_pass

_SEED = 0  # where `RandomStream.state` keeps the seed, as text,
_USES = 1  # and the number of uses so far
_REMEMBERED = 4096  # uses of one stream that activation checkpointing can replay


class RandomStream:
    """Inside `with stream():`, the ranks of `shared` draw the same numbers, and all other ranks their own.

    Each use is seeded from the stream's seed, the number of that use, and this rank's coordinates on the
    other mesh axes. So using the stream sends nothing. Making it agrees on the seed, unless one is given.
    `shared=mesh[()]` shares with nobody.
    """

    def __init__(self, shared: Axis, *, seed: object = None) -> None:
        if seed is None:
            seed = agreed_seed(shared)
        self.state: list[Any] = [repr(seed), 0]  # a plain list, because a saved checkpoint holds it
        coords = shared.mesh.coords()
        self._other_coords = [coord for dim, coord in enumerate(coords) if dim not in shared.dims]
        self._past_uses: dict[int, int] = {}  # by marker, the oldest first

    @contextmanager
    def __call__(self, device: torch.device | None = None) -> Iterator[None]:
        """Seed torch's generator for the length of a `with` block, and then put it back as it was."""
        key = (self.state[_SEED], self._other_coords, self._this_use())  # equal on the ranks that share
        digest = hashlib.sha256(repr(key).encode()).digest()
        seed = int.from_bytes(digest[:8]) >> 1  # 63 bits
        generator = generator_of(device or world.device())
        saved_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(saved_state)

    def _this_use(self) -> int:
        """The number of this use. A forward pass that is being recomputed gets its old number again."""
        # Activation checkpointing rewinds torch's own generator before it recomputes. So a marker drawn
        # from that generator comes up a second time, and tells us which use to repeat.
        marker = _random_integer()
        if in_backward_pass() and marker in self._past_uses:
            return self._past_uses[marker]
        self.state[_USES] += 1
        self._remember(marker, self.state[_USES])
        return self.state[_USES]

    def _remember(self, marker: int, use: int) -> None:
        self._past_uses.pop(marker, None)  # so that it counts as the newest
        self._past_uses[marker] = use
        if len(self._past_uses) > _REMEMBERED:
            oldest = next(iter(self._past_uses))
            del self._past_uses[oldest]


def agreed_seed(axis: Axis) -> int:
    """A seed drawn by the first rank of `axis`. Every rank of it must call this."""
    own_seed = torch.tensor(_random_integer(), device=world.device())
    return int(comm.broadcast(own_seed, check_axis(axis)))


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that torch's random functions use on `device`."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@eager
def _random_integer() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
