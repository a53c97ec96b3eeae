"""torch's communication operators on the stand-in's tensors. gloo carries them all, as itself or as NCCL."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from . import nccl

# ProcessGroupGloo.cpp copies other operators' tensors to the host. These it takes to be there already.
HOST_ONLY = {"send", "recv_", "recv_any_source_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"}
_c10d = torch.library.Library("c10d", "IMPL")


def kernel(name, operator, *args, **kwargs):
    arguments = dict(zip([argument.name for argument in operator._schema.arguments], args)) | kwargs
    backend = nccl.backend_of(dist.ProcessGroup.unbox(arguments["process_group"]))
    launch = functools.partial(on_host, operator, arguments)
    no_work = torch.ops.stand_in.no_work()
    if backend is None:
        if name in HOST_ONLY:
            raise RuntimeError(f"gloo got a GPU's pointer in {name}: on a real one, this process would crash")
        return launch()
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    if name in ("send", "recv_"):
        work = getattr(backend, name.rstrip("_"))(args[0], *args[2:])
        return work.boxed() if work else no_work

    arguments["process_group"] = backend.as_cpu_group.boxed()
    result = backend.collective(launch)
    if result is not None:
        if arguments.get("async_op", True):
            return result
        nccl.wait(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result))
    return (
        (args[0], no_work) if len(operator._schema.returns) == 2 else no_work
    )  # as NCCL's synchronous calls


def on_host(operator, arguments):
    originals = {}

    def alias_of(tensor):
        alias = torch.ops.stand_in.on_host(tensor) if tensor.is_cuda else tensor
        originals[id(alias)] = tensor
        return alias

    aliases = tree_map_only(torch.Tensor, alias_of, arguments)
    result = operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), **aliases)
    return tree_map_only(torch.Tensor, lambda alias: originals[id(alias)], result)


def install():
    nccl.install()
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's timer for CUDA is not in a CPU build
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, name = full_name.split("::")
        if namespace == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            operator = getattr(torch.ops.c10d, name).default
            with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
                _c10d.impl(operator, functools.partial(kernel, name, operator), "CUDA", allow_override=True)
