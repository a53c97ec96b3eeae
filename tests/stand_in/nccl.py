"""gloo, with the habits of NCCL that make mistakes costly. They follow torch's ProcessGroupNCCL.cpp and NCCL's
group.cc and enqueue.cc. Where those leave it open, the worst happens.
"""

import atexit
import functools
import os
import queue
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from . import native

wait = dist.Work.wait  # torch's own, which lablib will wrap
WHOLE_GROUP = "all"  # the communicator for collectives and batches. Lone messages have one for each pair
_backends = []  # or torch would hand out plain gloo objects for them


class Message(NamedTuple):
    op: str
    tensor: torch.Tensor
    peer: int


class OpenGroup(threading.local):
    """Between ncclGroupStart and ncclGroupEnd, a thread's calls are only queued."""

    def __init__(self):
        self.depth = 0
        self.collectives = []
        self.messages = []


open_group = OpenGroup()


class Stream:
    """It runs one kernel after another."""

    def __init__(self):
        self.kernels = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()
        atexit.register(self._drain)

    def _drain(self):
        """If Python ends this thread while it is inside torch, the process aborts."""
        drained = threading.Event()
        self.kernels.put(drained.set)
        drained.wait(5)

    def _run(self):
        while True:
            with suppress(RuntimeError):  # a link was cut
                self.kernels.get()()


@functools.cache
def only_stream():
    """NCCL does not promise that a GPU's communicators run side by side, so here they never do."""
    return Stream()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self._store = store
        self._met = set()
        self._unfinished = {}  # the future of each kernel, and its messages
        self._aborted = False
        _backends.append(self)
        self.as_cpu_group = dist.ProcessGroup(
            store, rank, size
        )  # for torch's CPU kernels, which want a group
        self.as_cpu_group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)

    def collective(self, launch):
        """What `launch` returns, or None if an open group has swallowed the call."""
        self._use(WHOLE_GROUP)
        if open_group.depth:
            open_group.collectives.append(launch)
            return None
        while any(backend._unfinished for backend in _backends):
            time.sleep(0.001)
        native().stand_in_keep_busy(int(os.environ.get("STAND_IN_COLLECTIVE_MILLISECONDS", 0)))
        return launch()

    def send(self, tensors, peer, tag):
        return self._message(Message("send", tensors[0], peer))

    def recv(self, tensors, peer, tag):
        return self._message(Message("recv", tensors[0], peer))

    def _start_coalescing(self):
        open_group.depth += 1

    def _end_coalescing(self):
        if not open_group.depth:
            raise RuntimeError("NCCL error: ncclGroupEnd: not in a group call.")
        open_group.depth -= 1
        if open_group.depth:
            return None
        messages = open_group.messages
        collectives = open_group.collectives
        open_group.__init__()
        for launch in collectives:
            launch()
        return self._launch(messages, WHOLE_GROUP) if messages else None

    def abort(self):
        """It ends the kernels, with no error and whatever was in their tensors."""
        if os.environ.get("STAND_IN_ABORT_FAILS"):
            raise RuntimeError("NCCL error: unhandled cuda error")
        self._aborted = True
        only_stream.cache_clear()  # its thread may never leave gloo
        for future in list(self._unfinished):
            self._finish(future)

    def _group_start(self):
        if os.environ.get("STAND_IN_ABORT_FAILS"):
            raise RuntimeError("NCCL error: unhandled cuda error")

    def _group_end(self):
        pass

    def _message(self, message):
        message = message._replace(tensor=torch.ops.stand_in.on_host(message.tensor))
        if open_group.depth:
            self._use(WHOLE_GROUP)
            open_group.messages.append(message)
            return None
        pair = tuple(sorted([self.rank(), message.peer]))
        self._use(pair)
        return self._launch([message], pair)

    def _use(self, communicator):
        if self._aborted:
            raise RuntimeError("NCCL communicator was aborted")
        members = range(self.size()) if communicator == WHOLE_GROUP else communicator
        self._meet({f"communicator {communicator}": members})

    def _meet(self, meetings):
        """Making a communicator, or a connection within one, blocks in C++. No signal or abort ends that."""
        new = {name: members for name, members in meetings.items() if name not in self._met}
        if not new:
            return
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for name in new:
                self._store.set(f"{name}/{self.rank()}", "")
            while not self._store.check([f"{name}/{rank}" for name in new for rank in new[name]]):
                time.sleep(0.005)
            self._met.update(new)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _launch(self, messages, communicator):
        """One kernel. It ends when each message has met its partner, on the same communicator, whatever its tag."""
        ends = [(self.rank(), m.peer) if m.op == "send" else (m.peer, self.rank()) for m in messages]
        self._meet({f"connection {communicator} {pair}": pair for pair in ends})
        future = torch.futures.Future()
        self._unfinished[future] = messages

        def kernel():
            tag = int(communicator == WHOLE_GROUP)
            gloo = dist.ProcessGroupGloo
            for work in [getattr(gloo, m.op)(self, [m.tensor], m.peer, tag) for m in messages]:
                wait(work)
            self._finish(future)

        only_stream().kernels.put(kernel)
        return torch._C._distributed_c10d._create_work_from_future(future)

    def _finish(self, future):
        if self._unfinished.pop(future, None):
            future.set_result([])


def backend_of(group):
    """The group's NCCL, if it has one."""
    backends = [group._get_backend(device) for device in group._device_types]
    return next((backend for backend in backends if isinstance(backend, ProcessGroupNCCL)), None)


def _pass_on(method):
    """torch's C++ would call gloo's method, and not ours."""
    torchs = getattr(dist.ProcessGroup, method)

    def passed_on(group, *args):
        nccl = backend_of(group)
        return getattr(nccl, method)() if nccl else torchs(group, *args)

    setattr(dist.ProcessGroup, method, passed_on)


def install():
    dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    is_nccl = property(lambda backend: isinstance(backend, ProcessGroupNCCL))
    torch._C._distributed_c10d.Backend.supports_coalescing = is_nccl
    for method in "_start_coalescing", "_end_coalescing", "abort":
        _pass_on(method)
