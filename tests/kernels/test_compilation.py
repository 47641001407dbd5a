"""The kernels compile for an A100 and an H100, once for all shapes, and keep their tiles in registers."""

import json
import os
import subprocess
import sys

import pytest

from tests.processes import ROOT

# Each job, precision and form on each card, with the variants that need the most registers. Compiling them
# all takes minutes: `python -m tests.kernels.compilation 80 90`.
VARIANTS = [
    "80/noise/bfloat16/plain",
    "80/population/float16/tied",
    "80/squares/float32/tied",
    "80/margins/TF32/tied",
    "80/probe/float32/plain",
    "90/noise/bfloat16/tied",
    "90/population/TF32/tied",
    "90/squares/float16/routed",
    "90/margins/bfloat16/plain",
    "90/margins/float32/routed",
    "90/probe/float32/plain",
]


def test_the_kernels_compile_without_spills(tmp_path):
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "-m", "tests.kernels.compilation", *VARIANTS]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert [json.loads(line)["variant"] for line in finished.stdout.splitlines()] == VARIANTS
