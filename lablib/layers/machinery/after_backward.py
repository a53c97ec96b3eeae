"""Run code at the end of a backward pass. torch has no public way to."""

from collections.abc import Callable

from ...transport.torch_internals import backward_pass_id, call_when_backward_ends, running_backward_node


class AfterBackward:
    """Calls a function once, when the outermost backward pass has ended."""

    def __init__(self) -> None:
        self._queued: set[int] = set()

    def call_once(self, function: Callable[[], None]) -> None:
        task = backward_pass_id()
        if task not in self._queued:
            self._queued.add(task)
            call_when_backward_ends(lambda: self._pass_ended(function))

    def _pass_ended(self, function: Callable[[], None]) -> None:
        # Reentrant checkpointing runs a whole backward pass inside one node of another.
        outer_node = running_backward_node()
        if outer_node is None:
            self._queued.clear()
            function()
            return

        def back_outside(*_: object) -> None:
            handle.remove()
            self.call_once(function)

        handle = outer_node.register_hook(back_outside)
