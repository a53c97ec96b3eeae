"""A dispatch mode that keeps count of the memory of a rank's tensors, real or fake."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...transport import world
from ...transport.observers import Delivery, is_exempt, observers, unseen
from ...transport.torch_internals import (
    EagerMode,
    active_fake_mode,
    eager,
    inner_tensors,
    run_in_parts,
    storage_id,
    wraps_tensors,
)
from .census import KINDS, Use
from .operators import Operator, operator_of, tensors_of


@dataclass(slots=True, eq=False)
class Block:
    """The memory of a tensor and its views."""

    nbytes: int
    number: int = -1
    kind: str = "temporary"
    module: str = ""
    may_be_saved: bool = True  # it was not made by a backward pass or an update
    origin: str = ""  # what made it
    is_held: bool = False  # it is older than the ledger
    storages: int = 0  # that live. There are two if a call's result has taken the place of its input

    def used_as(self, kind: str, module: str = "") -> None:
        if KINDS.index(kind) < KINDS.index(self.kind):
            self.kind = kind
            self.module = module or self.module


class _Entry(weakref.ref):
    __slots__ = "block", "key", "nbytes"
    block: Block
    key: int
    nbytes: int  # of the storage, of which a call's result may be only a part


class Ledger(EagerMode):
    """Only tensors on the rank's device count. A subclass hears of each block, and of each operator."""

    def __init__(self) -> None:
        super().__init__()
        self._device = world.device().type
        self._fake_mode = active_fake_mode()
        self._entries: dict[int, _Entry] = {}

    def allocated(self, block: Block) -> None: ...

    def found(self, block: Block) -> None:
        """No operator was seen to make it."""
        self.allocated(block)

    def released(self, block: Block) -> None: ...

    def host_waits(self) -> None: ...

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        self.enter(tensors_of(args, kwargs), made=operator.lifts)
        result = operator.function(*args, **kwargs)
        self.enter(tensors_of((result,)), made=True)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        _watch_resizes()
        observers.append(self)
        try:
            with self:
                yield
        finally:
            observers.remove(self)

    @eager
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = operator_of(func)
        # DTensor works out shapes by running operators under a fake mode of its own.
        if operator is None or unseen.depth or active_fake_mode() is not self._fake_mode:
            return func(*args, **kwargs)
        if types and any(map(wraps_tensors, types)):
            return NotImplemented  # we see the operators that it then runs on its plain tensors
        if operator.has_parts:  # under inference_mode, `linear` has not yet become `addmm`
            with self:
                return run_in_parts(func, args, kwargs)
        return self.run(operator, args, kwargs)

    def enter(self, tensors: Iterable[Tensor], made: bool) -> list[Block]:
        """Their blocks, which are entered if they are new."""
        blocks = []
        for storage in self._storages(tensors):
            entry = self._entries.get(storage_id(storage))
            if entry is None:
                entry = self._keep(storage, Block(0 if is_exempt(storage) else storage.nbytes()))
                (self.allocated if made else self.found)(entry.block)
            elif entry.nbytes != storage.nbytes():
                entry = self._replace(entry, storage)
            blocks.append(entry.block)
        return blocks

    def sort(self, uses: Iterable[Use]) -> None:
        for tensor, kind, module, _ in uses:
            for block in self.enter([tensor], made=False):
                block.used_as(kind, module)

    def known(self, tensors: Iterable[Tensor]) -> list[Block]:
        entries = [self._entries.get(storage_id(storage)) for storage in self._storages(tensors)]
        return [entry.block for entry in entries if entry is not None]

    def used_as(self, tensor: Tensor, kind: str) -> None:
        for block in self.known([tensor]):
            block.used_as(kind)

    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(entry.block for entry in list(self._entries.values())))

    def is_here(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device

    def expect(self, in_place_of: Tensor | None) -> Delivery:
        taken = [] if in_place_of is None else self.enter([in_place_of], made=False)

        def deliver(results: Sequence[Tensor]) -> None:
            for block in self._enter_results(results, taken):
                self.allocated(block)

        return deliver

    def resized(self, storage: UntypedStorage) -> None:
        entry = self._entries.get(storage_id(storage))
        if entry is not None and entry.nbytes != storage.nbytes():
            self._replace(entry, storage)

    def _enter_results(self, results: Sequence[Tensor], taken: list[Block]) -> list[Block]:
        """A result counts with its own size, whatever buffer of the route's it is a view of."""
        new: dict[int, Block] = {}
        for result in results:
            for storage in self._storages([result]):
                key = storage_id(storage)
                if key in new:
                    new[key].nbytes += result.nbytes
                elif key not in self._entries and taken:
                    self._keep(storage, taken[0])
                elif key not in self._entries:
                    new[key] = self._keep(storage, Block(result.nbytes)).block
        return list(new.values())

    def _storages(self, tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
        for tensor in tensors:
            if tensor.layout is not torch.strided or wraps_tensors(type(tensor)):
                with unseen:
                    parts = inner_tensors(tensor)
                yield from self._storages(parts)
            elif self.is_here(tensor):
                try:
                    storage = tensor.untyped_storage()
                except (RuntimeError, ValueError):  # a lazy parameter, or one of torch.func's wrappers
                    continue
                yield storage

    def _keep(self, storage: UntypedStorage, block: Block) -> _Entry:
        entry = _Entry(storage, self._drop)
        entry.block = block
        entry.key = storage_id(storage)
        entry.nbytes = storage.nbytes()
        block.storages += 1
        self._entries[entry.key] = entry
        return entry

    def _drop(self, entry: Any) -> None:
        is_current = self._entries.get(entry.key) is entry
        if is_current:
            del self._entries[entry.key]
            entry.block.storages -= 1
            if not entry.block.storages:
                self.released(entry.block)

    def _replace(self, entry: _Entry, storage: UntypedStorage) -> _Entry:
        old = entry.block
        self._drop(entry)
        entry = self._keep(storage, Block(storage.nbytes(), kind=old.kind, module=old.module))
        self.allocated(entry.block)
        return entry


@functools.cache
def _watch_resizes() -> None:
    """FSDP frees a weight by resizing its storage, which is no operator."""
    storages: Any = UntypedStorage
    resize = storages.resize_

    @functools.wraps(resize)
    def watched_resize(storage: UntypedStorage, size: int) -> Any:
        with unseen:
            result = resize(storage, size)
        for observer in observers:
            if isinstance(observer, Ledger):
                observer.resized(storage)
        return result

    storages.resize_ = watched_resize
