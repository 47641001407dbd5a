"""Run Triton's kernels in tests: on a real GPU if there is one, and otherwise in its interpreter."""

import os
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

# Importing these needs Triton, and fixes whether it interprets their kernels. They have no doctests.
NOT_COLLECTED = ("kernels/compilation.py", "kernels/products.py", "kernels/programs.py", "softmax_kernel.py")


def has_real_gpu():
    return torch.backends.cuda.is_built() and torch.cuda.is_available()


def pytest_configure():
    """Import Triton as an interpreter before transformers imports it. No kernel runs without the fixture."""
    if not has_real_gpu():
        with patch.dict(os.environ, TRITON_INTERPRET="1"), suppress(ImportError):
            import triton  # noqa: F401


def pytest_ignore_collect(collection_path):
    return any(map(collection_path.match, NOT_COLLECTED)) or None


@pytest.fixture
def triton_device(monkeypatch):
    """A device on which the kernels run."""
    pytest.importorskip("triton")
    if has_real_gpu():
        return torch.device("cuda", 0)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before
