"""Collectives on the stand-in's tensors. gloo carries them all, and also poses as NCCL."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

_c10d = torch.library.Library("c10d", "IMPL")


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def kernel(operator, torchs_kernel, keys, *args, **kwargs):
    arguments = dict(zip([argument.name for argument in operator._schema.arguments], args)) | kwargs
    originals = {}

    def on_host(tensor):
        alias = torch.ops.stand_in.on_host(tensor) if tensor.is_cuda else tensor
        originals[id(alias)] = tensor
        return alias

    aliases = tree_map_only(torch.Tensor, on_host, arguments)
    result = torchs_kernel.call_boxed(keys, **aliases)
    return tree_map_only(torch.Tensor, lambda alias: originals[id(alias)], result)


def install():
    dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's timer for CUDA is not in a CPU build
    dist.ProcessGroupGloo._group_start = dist.ProcessGroupGloo._group_end = lambda self: None
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            ours = functools.partial(kernel, operator, torch.library.get_kernel(operator, "CUDA"))
            with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
                _c10d.impl(operator, ours, "CUDA", with_keyset=True, allow_override=True)
