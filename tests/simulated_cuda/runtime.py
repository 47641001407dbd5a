"""What ``torch.cuda`` asks of the CUDA runtime: the current device, random states, memory and storages."""

import ctypes
import sys
from types import SimpleNamespace

import torch

from tests.simulated_cuda import backend

DEVICES = 2
MEMORY = 2 * 2**30  # that each device reports
PROPERTIES = SimpleNamespace(  # an A100's, but for its name and memory
    name="Simulated CUDA",
    major=8,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=108,
    memory_clock_rate=1_215_000,
    memory_bus_width=5120,
)


def install():
    library, cuda = backend.load(), torch.cuda
    cuda._initialized = True
    cuda.is_available = lambda: True
    cuda.device_count = cuda.random.device_count = lambda: DEVICES
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.is_current_stream_capturing = lambda: False
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # without its warning
    cuda.get_device_properties = lambda device=None: PROPERTIES
    cuda.mem_get_info = lambda device=None: (MEMORY - cuda.memory_allocated(device), MEMORY)
    cuda._exchange_device = lambda index: _exchange_device(index)  # dynamo wants a function for each name
    cuda._maybe_exchange_device = _exchange_device
    torch._C._cuda_getDevice = lambda: library.get_device()
    torch._C._cuda_setDevice = lambda index: library.set_device(index)
    torch._C._cuda_synchronize = lambda: None
    torch._C._cuda_emptyCache = lambda: None
    torch._C._cuda_memoryStats = _memory_stats
    torch._C._cuda_resetPeakMemoryStats = lambda index: library.reset_peak(index)

    sys.modules["bitsandbytes"] = None  # it would load its own CUDA kernels

    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in cuda.default_generators:
        library.set_default_generator(ctypes.c_void_p(generator._cdata))

    # This build cannot make a bare CUDA storage, as `copy.deepcopy` and `torch.load` would have it do.
    torch.UntypedStorage.clone = lambda storage: _bytes(storage).clone().untyped_storage()
    torch.UntypedStorage.to = lambda storage, *, device, non_blocking=False: (
        _bytes(storage).to(device).untyped_storage()
    )


def _exchange_device(index):
    if index < 0:
        return index
    before = backend.load().get_device()
    backend.load().set_device(index)
    return before


def _memory_stats(index):
    figures = {
        "all": {"current": backend.load().allocated_bytes(index), "peak": backend.load().peak_bytes(index)}
    }
    return {"allocated_bytes": figures, "reserved_bytes": figures}


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
