"""Take derivatives whatever the caller has switched off."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def variable(value: Tensor) -> Iterator[Tensor]:
    """Turn autograd on, under ``torch.inference_mode`` too, and give a float64 copy to differentiate by."""
    with torch.inference_mode(False), torch.enable_grad():
        yield value.detach().to(torch.float64, copy=True).requires_grad_()
