"""Compile the kernels for a GPU that need not be there: ``python -m tests.kernels.compilation 80 90``.

It prints a line of JSON for each variant, with its registers and shared memory, and fails if one has a fault.
It needs a process of its own, because Triton either interprets or compiles, as it was told at its import.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from infometric.engine.kernels import products
from infometric.engine.kernels.operands import Lookup, Operands
from infometric.geometry import softmax_kernel

PRECISIONS = ("bfloat16", "float16", "TF32", "float32")
FORMS = ("plain", "routed", "tied")
JOBS = ("squares", "noise", "population", "margins")


def compile_instead_of_launching(capability):
    """Have each launch only compile, exactly as it would on such a GPU. Returns the list of the results."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps each device's programs apart
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    compiled = []

    def launcher(program, grid):
        return lambda *args, **keywords: compiled.append(program.warmup(*args, grid=grid, **keywords))

    triton.JITFunction.__getitem__ = launcher
    return compiled


def launch(job, precision, form, shape):
    directions, examples, positions, height, width = shape
    if job == "probe":
        signs = torch.ones(examples, 4096, dtype=torch.int8)
        softmax_kernel.probe(torch.zeros(examples, 4096), torch.ones(examples, 10 + directions), signs, -1e30)
        return

    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "TF32" else "ieee"
    dtype = getattr(torch, precision, torch.float32)
    rows, columns = (torch.zeros(directions, examples, 1, positions, n, dtype=dtype) for n in (height, width))
    offsets = torch.zeros(1, examples + 1, dtype=torch.int64) if form == "routed" else None
    lookup = Lookup(columns[:, :, 0].float(), torch.zeros(examples, height, dtype=torch.int32))
    scales = torch.ones(directions, examples) if precision == "float16" and form != "routed" else None
    operands = Operands(rows, columns, offsets, lookup if form == "tied" else None, scales)
    if job == "margins":
        products.margins(operands)
        return

    noise = torch.ones(directions, examples) if job == "noise" else None
    sums = torch.zeros(1 if job == "squares" else 2, height * width).unbind()
    products.add_powers(operands, 1.0, noise, sums, [0.0] * len(sums))


def resources(program):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.cubin")
        path.write_bytes(program.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = program.asm["ptx"]
    return {
        "registers": int(registers),
        "spilled": int(stack),
        "shared": program.metadata.shared,
        "tensor_cores": any(product in ptx for product in ("mma.sync", "wgmma", "tcgen05.mma")),
        "prefetches": "cp.async" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def report(capability, job, precision, form):
    compiled = compile_instead_of_launching(int(capability))
    for shape in [(2, 16, 64, 32, 48), (1, 1, 1, 1, 7), (3, 5, 77, 131, 16)]:
        launch(job, precision, form, shape)
    return {"binaries": len({program.hash for program in compiled}), **resources(compiled[0])}


def faults(job, precision, found):
    is_product = job != "probe"
    checks = {
        "spills registers": found["spilled"] > 0,
        "has too much shared memory for sm_86 and sm_89": found["shared"] > 99 * 1024,
        "compiles again for another shape": found["binaries"] > 1,
        "adds by atomics": found["atomics"],
        "does not prefetch": is_product and not found["prefetches"],
        "uses the wrong arithmetic units": found["tensor_cores"] != (precision != "float32"),
    }
    return [fault for fault, applies in checks.items() if applies]


def variants_of(argument):
    """An argument is one ``capability/job/precision/form``, or a capability for all its variants."""
    if "/" in argument:
        return [argument.split("/")]
    return [*product([argument], JOBS, PRECISIONS, FORMS), (argument, "probe", "float32", "plain")]


def main(arguments):
    failed = False
    for variant in chain.from_iterable(map(variants_of, arguments)):
        found = report(*variant)
        found["faults"] = faults(*variant[1:3], found)
        failed |= bool(found["faults"])
        print(json.dumps({"variant": "/".join(variant), **found}), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
