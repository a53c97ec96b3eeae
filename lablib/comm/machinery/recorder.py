"""What `trace(ops=True)` runs: it writes down each operation, allocation, message and wait, in order."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...transport.observers import Delivery, observers, unseen
from ...transport.sites import is_called_by_optimizer
from ...transport.torch_internals import dispatch_modes, eager, running_backward_node
from ..ops import Allocation, Message, Op, Operation, Release, Synchronize, Wait
from .census import Census, Use, uses_in
from .ledger import Block, Ledger
from .operators import Operator, tensors_of
from .whereabouts import Place, Whereabouts


class Recorder(Ledger):
    """A block's kind shows only in what becomes of it, so blocks turn into `Allocation`s at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._log: list[Op | Block | list[Block]] = []
        self._held: list[Block] = []
        self._numbers = itertools.count()
        self._place = Place("", "", "forward", True)
        self._awaiting_backward: list[Block] = []  # made since the latest backward pass, with a graph
        with unseen:
            census = Census()
            self.sort(census.uses())
        self._whereabouts = Whereabouts(census.modules)
        self._optimizers = weakref.WeakSet(census.optimizers)

    @contextmanager
    def recording(self, ops: list[Op], held: list[Allocation]) -> Iterator[None]:
        """The two lists are filled when it ends, also if that is by an error."""
        steps = register_optimizer_step_post_hook(self._stepped)
        try:
            with steps, self._whereabouts.following(), self.watching(), self._noting_reads():
                yield
        finally:
            self._sort_what_is_left()
            self._entries.clear()
            held += [_allocation(block) for block in self._held if block.nbytes]
            ops += self._plain_log()

    @contextmanager
    def _noting_reads(self) -> Iterator[None]:
        """On the CPU these methods run no operator. With a GPU, the host would have to wait for it."""
        with ExitStack() as undo:
            for name in "tolist", "numpy":
                if name in vars(Tensor):
                    undo.callback(setattr, Tensor, name, vars(Tensor)[name])
                else:
                    undo.callback(delattr, Tensor, name)
                setattr(Tensor, name, self._noted(getattr(Tensor, name)))
            yield

    def _noted(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        @eager
        def noted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_cpu and self.is_here(tensor) and not unseen.depth and self in dispatch_modes():
                self.host_waits()
            return read(tensor, *args, **kwargs)

        return noted

    def host_waits(self) -> None:
        self._log.append(Synchronize(self._whereabouts.now().site))

    def message(self, event: int) -> Callable[[], None]:
        """It returns what records the wait."""
        self._log.append(Message(event))
        return lambda: self._log.append(Wait(event))

    def allocated(self, block: Block) -> None:
        self._log.append(self._number(block, self._place))

    def found(self, block: Block) -> None:
        block.number = next(self._numbers)
        block.is_held = True
        self._held.append(block)

    def released(self, block: Block) -> None:
        if block.nbytes:
            self._log.append(Release(block.number))

    def expect(self, in_place_of: Tensor | None) -> Delivery:
        """A call's result takes up memory from the start of the call."""
        taken = [] if in_place_of is None else self.enter([in_place_of], made=False)
        place = self._whereabouts.now()
        blocks: list[Block] = []
        self._log.append(blocks)

        def deliver(results: Sequence[Tensor]) -> None:
            if self._log:  # else the trace has ended
                blocks.extend(self._number(block, place) for block in self._enter_results(results, taken))

        return deliver

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        place = self._place = self._whereabouts.now()
        inputs = tensors_of(args, kwargs)
        blocks = self.enter(inputs, made=operator.lifts)
        result = operator.function(*args, **kwargs)
        outputs = tensors_of((result,))
        made = self.enter(outputs, made=True)
        if place.phase == "backward" and not place.builds_graph:
            place = self._used_by_backward(place, blocks, made)
        elif place.builds_graph and any(tensor.requires_grad for tensor in inputs):
            self._awaiting_backward += made
        if not (blocks or made) or (place.phase == "update" and _counts_steps(inputs)):
            return result
        if operator.launches and not _copies_onto_itself(operator, inputs, blocks):
            self._launched(operator, args, kwargs, result, inputs, outputs, place)
        if operator.waits_for_device(args, kwargs) or self._copies_to_host(operator, args, kwargs, outputs):
            self._log.append(Synchronize(place.site))
        return result

    def _launched(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        result: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
        place: Place,
    ) -> None:
        read, written = operator.traffic(args, kwargs, inputs, outputs)
        if read or written:
            flops = operator.flops(args, kwargs, result) if operator.flops else 0
            tensors = inputs + outputs if flops else outputs + inputs
            dtype = next((t.dtype for t in tensors if t.dtype.is_floating_point), tensors[0].dtype)
            name = str(dtype).removeprefix("torch.")
            self._log.append(Operation(operator.name, flops, read, written, name, *place[:3]))

    def _copies_to_host(self, operator: Operator, args: Any, kwargs: Any, outputs: list[Tensor]) -> bool:
        if operator.name not in ("_to_copy", "copy_") or operator.named(args, kwargs).get("non_blocking"):
            return False
        return outputs[0].device.type == "cpu" and not self.is_here(outputs[0])

    def _used_by_backward(self, place: Place, blocks: list[Block], made: list[Block]) -> Place:
        """What a node reads of the forward pass is what autograd has saved."""
        self._awaiting_backward.clear()
        leaf = getattr(running_backward_node(), "variable", None)
        if leaf is None:
            for block in blocks:
                if block.may_be_saved:
                    block.used_as("activations")
            return place
        for weight in self.enter([leaf], made=False):
            if isinstance(leaf, nn.Parameter) or weight.is_held:
                place = place._replace(module=weight.module)
                gradients = made if leaf.grad is None else self.enter([leaf.grad], made=False)
                for block in gradients:
                    block.used_as("gradients", weight.module)
        return place

    def _number(self, block: Block, place: Place) -> Block:
        block.number = next(self._numbers)
        block.module = block.module or place.module
        block.may_be_saved = place.builds_graph
        return block

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        self._optimizers.add(optimizer)
        with unseen:
            self.sort(self._named(uses_in((), [optimizer])))

    def _named(self, uses: Iterator[Use]) -> list[Use]:
        """An optimiser's tensors go by their weight's module."""
        named = []
        for tensor, kind, _, weight in uses:
            owners = self.enter([tensor if weight is None else weight], made=False)
            named.append(Use(tensor, kind, owners[0].module if owners else ""))
        return named

    def _sort_what_is_left(self) -> None:
        with unseen:
            for tensor, kind, module, _ in uses_in(list(self._whereabouts.names.items()), self._optimizers):
                for block in self.known([tensor]):
                    block.used_as(kind, module)
        for block in self._awaiting_backward:
            if block.storages:
                block.used_as("activations")

    def _plain_log(self) -> Iterator[Op]:
        log, self._log = self._log, []
        for entry in log:
            if isinstance(entry, tuple):
                yield entry
            else:
                blocks = entry if isinstance(entry, list) else [entry]
                yield from (_allocation(block) for block in blocks if block.nbytes)


def note(entry: Any) -> None:
    """Put a named tuple of the caller's own among the operations that are being recorded."""
    for observer in observers:
        if isinstance(observer, Recorder):
            observer._log.append(entry)


def _allocation(block: Block) -> Allocation:
    return Allocation(block.number, block.nbytes, block.kind, block.module)


def _copies_onto_itself(operator: Operator, inputs: list[Tensor], blocks: list[Block]) -> bool:
    """torch skips such a copy."""
    if operator.name != "copy_" or len(inputs) != 2 or len(blocks) != 2 or blocks[0] is not blocks[1]:
        return False
    views = {(x.storage_offset(), x.shape, x.stride(), x.dtype) for x in inputs}
    return len(views) == 1


def _counts_steps(inputs: list[Tensor]) -> bool:
    """torch's optimisers keep their count of steps on the host, whatever the device."""
    return bool(inputs) and not any(tensor.ndim for tensor in inputs) and is_called_by_optimizer()
