"""TF32 is off wherever a solve needs every digit, and the user's settings come back."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.processes import ROOT
from tests.simulated_cuda.tf32 import Rounding


@pytest.mark.cuda
@pytest.mark.parametrize("products", ["highest", "high"])
def test_an_implicit_solve_on_a_cnn_converges(products, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(products)
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Conv2d(3, 3, 3), nn.Flatten())
    inputs, vector = torch.randn(8, 1, 5, 5), torch.randn(114)
    expected = torch.linalg.solve(oracle.fisher(model, inputs) + 0.01 * torch.eye(114), vector.double())
    with Rounding():
        info = im.fisher(model.cuda(), inputs, "categorical", structure="implicit", estimator=im.Exact())
        found = info.solve(vector, damping=0.01)
    assert oracle.distance(found, expected) < 2e-4
    assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, products)


# Each way to set the flags in turn, in a process of its own, since some of their states cannot be left.
SETTINGS = """
import torch
from torch.backends import cuda, cudnn, mkldnn
from infometric.core.precision import full_float32, tensor_core_products

def read(flag):
    try:
        return eval(flag)
    except RuntimeError:
        return "refused"

kernels = [f"{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")]
older = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32", "torch.get_float32_matmul_precision()"]
flags = [*kernels, *older, "torch.backends.fp32_precision", "cudnn.fp32_precision"]
flags.append("cuda.matmul.allow_bf16_reduced_precision_reduction")
torch.cuda.is_initialized = lambda: True
for setting in [
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'none'; assert cuda.matmul.fp32_precision == 'none'",
    "cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "cuda.matmul.allow_tf32 = cudnn.allow_tf32 = False",
    "cudnn.conv.fp32_precision = cuda.matmul.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = {flag: read(flag) for flag in flags}
    with full_float32(convolutions=True):
        assert set(map(read, kernels)) <= {"none", "ieee"}, setting
        assert all(read(flag) != "refused" for flag in older if before[flag] != "refused"), setting
    assert {flag: read(flag) for flag in flags} == before, setting
    with tensor_core_products(True):
        assert cuda.matmul.fp32_precision == "tf32", setting
    assert {flag: read(flag) for flag in flags} == before, setting
"""


def test_the_settings_come_back_however_they_were_made():
    done = subprocess.run([sys.executable, "-c", SETTINGS], cwd=ROOT / "src", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
