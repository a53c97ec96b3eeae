"""The functions of `torch.cuda` that a CPU build lacks."""

import ctypes
import os
from types import SimpleNamespace

import torch

from . import native

GPUS = int(os.environ["STAND_IN_GPUS"])
MEMORY = int(os.environ.get("STAND_IN_MEMORY", 15 << 30))
MAJOR, MINOR = map(int, os.environ.get("STAND_IN_CAPABILITY", "7.5").split("."))  # a T4's: too old for Triton
PROPERTIES = SimpleNamespace(
    name="stand-in for a GPU", major=MAJOR, minor=MINOR, total_memory=MEMORY, multi_processor_count=40
)
_initialized_in = None  # a process id


def initialize():
    global _initialized_in
    if _initialized_in == os.getpid():
        return
    if _initialized_in is not None:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if os.environ.get("STAND_IN_OLD_DRIVER"):  # the devices can still be counted, since NVML does that
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
    _initialized_in = os.getpid()
    torch.cuda._initialized = True
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{i}") for i in range(GPUS))
    for i, generator in enumerate(torch.cuda.default_generators):
        native().stand_in_set_default_generator(i, ctypes.c_void_p(generator._cdata))
    for seed, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
        seed()


def exchange_device(index):
    if index < 0:
        return -1
    initialize()
    if index >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    before = native().stand_in_current_device()
    native().stand_in_set_device(index)
    return before


def get_device_properties(device=None):
    initialize()
    return PROPERTIES


def mem_get_info(device=None):
    initialize()
    return MEMORY, MEMORY


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **_):
        initialize()
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event("cuda", enable_timing=enable_timing)  # its elapsed_time refuses a subclass


def set_sync_debug_mode(mode):
    native().stand_in_set_sync_debug_mode({"default": 0, "warn": 1, "error": 2}.get(mode, mode))


def copy_storage(storage, device, non_blocking=False):
    as_tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_tensor.to(device, copy=True).untyped_storage()


def resize_storage(storage, nbytes):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, nbytes)
    native().stand_in_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(nbytes))
    return storage


_plain_attention = torch.nn.functional.scaled_dot_product_attention


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
    """A GPU fuses causal attention, and so keeps no scores for the backward pass. torch's CPU build would not."""
    on_the_device = type(query) is torch.Tensor and query.is_cuda and query.dtype == torch.float32
    simple = is_causal and attn_mask is None and dropout_p == 0 and query.ndim == 4
    if on_the_device and simple and query.shape == key.shape == value.shape and query.requires_grad:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, is_causal=True, scale=scale)[0]
    return _plain_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)


REPLACEMENTS = {
    "is_available": lambda: not os.environ.get("STAND_IN_OLD_DRIVER"),
    "device_count": lambda: GPUS,
    "init": initialize,
    "_lazy_init": initialize,
    "_exchange_device": exchange_device,
    "_maybe_exchange_device": exchange_device,
    "get_device_properties": get_device_properties,
    "Stream": Stream,
    "Event": Event,
    "current_stream": Stream,
    "default_stream": Stream,
    "set_stream": lambda stream: None,
    "synchronize": lambda device=None: Stream(device).synchronize(),
    "set_sync_debug_mode": set_sync_debug_mode,
    "is_current_stream_capturing": lambda: False,
    "mem_get_info": mem_get_info,
    "memory_reserved": lambda device=None: 0,
    "memory_allocated": lambda device=None: 0,
    "empty_cache": lambda: None,
}
_aten = torch.library.Library("aten", "IMPL")


def install():
    for module in torch.cuda, torch.cuda.random, torch.cuda.graphs, torch.cuda.memory:
        vars(module).update({name: new for name, new in REPLACEMENTS.items() if name in vars(module)})
    torch._C._cuda_getDevice = lambda: native().stand_in_current_device()
    torch._C._cuda_setDevice = exchange_device
    torch.nn.functional.scaled_dot_product_attention = attention
    torch.storage._to = copy_storage
    torch.UntypedStorage.clone = lambda storage: copy_storage(storage, storage.device)
    torch.UntypedStorage.resize_ = resize_storage
    _aten.impl("record_stream", lambda tensor, stream: None, "CUDA")
