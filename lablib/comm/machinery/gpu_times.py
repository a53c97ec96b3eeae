"""When did a call run on the GPU? NCCL returns at the launch, so the host's clock cannot say."""

import time
from typing import Protocol

import torch

from ...transport import world


class Timed(Protocol):
    start: float
    end: float


class GPUTimes:
    """Marks in the GPU's streams, read only at the end: a wait at each call would undo the overlap of DDP and FSDP."""

    def __init__(self) -> None:
        self._calls: list[tuple[Timed, torch.cuda.Event, torch.cuda.Event]] = []

    def mark(self) -> torch.cuda.Event:
        mark = torch.cuda.Event(enable_timing=True)
        mark.record(torch.cuda.current_stream(world.device()))
        return mark

    def ended(self, call: Timed, began: torch.cuda.Event) -> None:
        """In a future's callback too, the current stream is one that follows the call's kernel."""
        self._calls.append((call, began, self.mark()))

    def settle(self) -> None:
        """Put the GPU's times in place of the host's. A call that is still running ends now."""
        if not self._calls:
            return
        last = self.mark()
        last.synchronize()
        now = time.time()

        def when(mark: torch.cuda.Event) -> float:
            return min(now, now - mark.elapsed_time(last) / 1000) if mark.query() else now

        for call, began, ended in self._calls:
            call.start = when(began)
            call.end = max(call.start, when(ended))
