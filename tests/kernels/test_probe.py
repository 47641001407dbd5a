"""The kernel for a softmax's probe, against the reference in float64 with the same signs."""

import pytest
import torch

from infometric.core.dispatch import Dispatcher
from infometric.geometry import softmax
from infometric.geometry.softmax import SoftmaxFactor


def awkward_logits(classes):
    logits = 3 * torch.randn(9, classes)
    logits[1] = logits[1].round()  # sorted classes tie with merged ones, as they do in bfloat16
    logits[2] = 0
    logits[3, 7] += 80  # a confident model
    logits[4, 5:] = -torch.inf
    logits[5, 11:] = torch.finfo(torch.float32).min
    logits[6, 1:] = -torch.inf
    logits[7] += 1e4
    logits[8, ::2] = -torch.inf
    return logits


@pytest.mark.parametrize(("classes", "skip"), [(1024, 0), (5003, 1), (1100, 21)])
def test_the_probe_is_the_reference_with_the_same_seed(triton_device, monkeypatch, classes, skip):
    logits = awkward_logits(classes).T.contiguous().T.to(triton_device)
    dispatcher = Dispatcher()
    with dispatcher.active():
        fused = SoftmaxFactor(logits).probe(skip, torch.Generator(triton_device).manual_seed(1))
    assert dispatcher.ran["probe"] in ("triton", "interpreter"), dispatcher.notes

    # Signs are drawn in float32 again, since a GPU's stream for float64 is another.
    draw = softmax.signs_like
    monkeypatch.setattr(softmax, "signs_like", lambda like, generator: draw(like.float(), generator).double())
    exact = SoftmaxFactor(logits.double()).probe(skip, torch.Generator(triton_device).manual_seed(1))
    assert ((fused - exact).abs().amax(1) <= 2e-5 * exact.abs().amax(1)).all()


@pytest.mark.parametrize(
    ("logits", "skip"),
    [(torch.zeros(2, 100), 0), (torch.zeros(2, 2000).double(), 0), (torch.zeros(2, 2000), 22)],
)
def test_few_classes_float64_and_many_sorted_columns_are_left_to_pytorch(triton_device, logits, skip):
    dispatcher = Dispatcher()
    with dispatcher.active():
        SoftmaxFactor(logits.to(triton_device)).probe(skip, torch.Generator(triton_device))
    assert dispatcher.ran == {}
