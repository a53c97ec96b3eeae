"""The one seam under `comm`: every call comes through `run`, which picks what carries it."""

import operator

from torch import Tensor

from . import startup, tap
from .requests import Definition, Request

_FIRST: Definition = operator.itemgetter(0)


def run(request: Request, definition: Definition = _FIRST) -> Tensor:
    """This rank's result. `definition` computes it from every rank's tensor.

    A route that has all the tensors at hand applies the definition. gloo and NCCL reach the same result
    by algorithms of their own, which send less.
    """
    if request.needs_no_peer:
        return request.without_peers(definition)
    startup.join()
    if request.x.is_cuda:
        tap.install()  # ranks that share a GPU rely on its detour through the host
    with request:  # a trace records it, and the guard diagnoses it, as one call
        everyones = request.through_shared_memory()
        if everyones is None:
            return request.through_backend()
        return definition(everyones)
