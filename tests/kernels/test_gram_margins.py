"""The margins' reference keeps the digits of every margin, where the positions cancel or differ in size."""

import pytest
import torch

from infometric.engine.gradients import LinearGradient, products
from tests.simulated_cuda.tf32 import Rounding


def keys(grad_output, input):
    """The gradients sum to zero over the positions, and the inputs share a large mean."""
    return grad_output - grad_output.mean(3, keepdim=True), input + 40


def attention_sink(grad_output, input):
    """One position has a massive activation and next to no gradient."""
    input[..., 0, :4] = 3000
    grad_output[..., 0, :] *= 1e-4
    return grad_output, input


def padding(grad_output, input):
    """Some features fire only where there is no gradient, so their margins are zero."""
    grad_output[..., 8:, :] = 0
    input[..., :8, :4] = 0
    return grad_output, input


def assert_true_margins(grad_output, input, rtol):
    squares = (grad_output.double().mT @ input.double()).square()
    gradient = LinearGradient(grad_output, input, transposed=False)
    found = gradient.margins(squares.shape[2:], lambda factor: factor.abs().max().item())
    for margin, true in zip(found, (squares.sum(4), squares.sum(3)), strict=True):
        torch.testing.assert_close(margin.double(), true, rtol=rtol, atol=0)


@pytest.mark.parametrize("has_hardware", [False, True])
@pytest.mark.parametrize("case", [keys, attention_sink, padding])
def test_in_bfloat16(monkeypatch, case, has_hardware):
    monkeypatch.setattr(products, "has_bfloat16_hardware", lambda device: has_hardware)
    monkeypatch.setattr(products, "tile_size", lambda device: 1000)
    factors = case(torch.randn(2, 2, 1, 12, 64), torch.randn(1, 2, 1, 12, 80))
    assert_true_margins(*(factor.bfloat16() for factor in factors), rtol=1e-2)


@pytest.mark.cuda
def test_where_torch_is_set_to_tf32(tf32):
    factors = keys(torch.randn(2, 2, 1, 12, 64), torch.randn(1, 2, 1, 12, 80))
    with Rounding():
        assert_true_margins(*(factor.cuda() for factor in factors), rtol=1e-2)
