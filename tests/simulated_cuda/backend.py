"""Compile and load ``backend.cpp``, and tell it which operators to serve."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")
# These pick a backend by themselves, and so have no kernel under the CPU's name.
UNLISTED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# The CPU lacks the products with an ``out_dtype``, which ``backend.cpp`` computes itself.
WIDENING = {
    f"aten::{op}.{form}" for op in ("mm", "bmm", "addmm", "baddbmm") for form in ("dtype", "dtype_out")
}


@cache
def load():
    """The compiled backend. It is built once, into ``build/``, for each source and version of torch."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = SOURCE.parents[2] / "build" / f"simulated_cuda-{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # one worker compiles, and the others wait
        if not path.exists():
            _compile(path)
    library = ctypes.CDLL(str(path))
    for function in (library.kernels_launched, library.allocated_bytes, library.peak_bytes):
        function.restype = ctypes.c_int64
    return library


def _compile(path):
    partial = path.with_suffix(".partial")
    home = Path(torch.__file__).parent
    flags = ["-O2", "-std=c++20", "-shared", "-fPIC", "-isystem", home / "include", "-L", home / "lib"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, SOURCE, "-o", partial, "-lc10", "-ltorch_cpu"], check=True)
    partial.replace(path)


def serve_operators():
    """Give CUDA each operator that has a CPU kernel. Composite ones reach those by themselves."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        wanted = name in UNLISTED | WIDENING or (name.startswith("aten::") and has_kernel(name, "CPU"))
        if wanted and not has_kernel(name, "CUDA"):
            load().serve(name.encode())
