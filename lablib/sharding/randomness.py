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

_REMEMBERED = 4096  # uses of one stream that activation checkpointing can replay


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@eager
def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def agreed_seed(axis: Axis) -> int:
    """A seed drawn by the first rank of `axis`. Every rank of it must call this."""
    return int(comm.broadcast(torch.tensor(_draw(), device=world.device()), check_axis(axis)))


class RandomStream:
    """Inside `with stream():`, the ranks of `shared` draw the same numbers, and all other ranks their own.

    Use number k is seeded by (seed, k, where we are off `shared`), so using the stream sends nothing.
    Making it agrees on the seed, unless one is given. `shared=mesh[()]` shares with nobody.
    """

    def __init__(self, shared: Axis, *, seed: object = None) -> None:
        seed = agreed_seed(shared) if seed is None else seed
        self.state: list[Any] = [repr(seed), 0]  # and the uses so far
        self._place = [c for dim, c in enumerate(shared.mesh.coords()) if dim not in shared.dims]
        self._past: dict[int, int] = {}

    @contextmanager
    def __call__(self, device: torch.device | None = None) -> Iterator[None]:
        key = repr((self.state[0], self._place, self._this_use())).encode()
        generator = generator_of(device or world.device())
        own = generator.get_state()
        generator.manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:8]) >> 1)
        try:
            yield
        finally:
            generator.set_state(own)

    def _this_use(self) -> int:
        # Checkpointing rewinds torch's own generator before it recomputes, so a ticket drawn from that
        # generator comes up again in the backward pass, and tells us which use to repeat.
        ticket = _draw()
        if in_backward_pass() and ticket in self._past:
            return self._past[ticket]
        self.state[1] += 1
        self._past.pop(ticket, None)
        self._past[ticket] = self.state[1]
        if len(self._past) > _REMEMBERED:
            del self._past[next(iter(self._past))]
        return self.state[1]
