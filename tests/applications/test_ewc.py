import copy

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import infometric as im
from tests import oracle
from tests.cases import STRUCTURES, compute, network


def moved(anchor, size):
    model, change = copy.deepcopy(anchor), size * torch.randn(53).double()
    vector_to_parameters(parameters_to_vector(anchor.parameters()).detach() + change, model.parameters())
    return model, change


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_penalty_and_its_gradient(structure):
    info, anchor = compute(structure), network()[0]
    model, change = moved(anchor, 1)
    penalty = im.ewc_penalty(model, anchor.state_dict(), info)
    penalty.backward()
    assert penalty.item() == pytest.approx(float(change @ info.to_dense() @ change / 2), rel=1e-10)
    gradient = oracle.flat({name: parameter.grad for name, parameter in model.named_parameters()})
    assert oracle.distance(gradient, info.to_dense() @ change) < 1e-10


def test_it_is_the_kl_divergence_for_a_small_change():
    anchor, inputs = network()
    model, _ = moved(anchor, 1e-5)
    before, after = anchor(inputs).log_softmax(1), model(inputs).log_softmax(1)
    divergence = (before.exp() * (before - after)).sum(1).mean().item()
    assert im.ewc_penalty(model, anchor, compute("dense")).item() == pytest.approx(
        divergence, rel=1e-3, abs=0
    )


def test_parameters_outside_the_metric_are_free():
    anchor, _ = network()
    model, _ = moved(anchor, 1)
    im.ewc_penalty(model, anchor, compute("kfac", params="5.*")).backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["5.weight", "5.bias"]


def test_an_anchor_that_follows_the_model_and_mismatches_are_refused():
    info, model = compute("diagonal"), network()[0]
    with pytest.raises(im.ArgumentError, match="shares its memory"):
        im.ewc_penalty(model, model.state_dict(), info)
    with pytest.raises(im.ShapeError, match=r"The anchor .* lacks '5.weight', '5.bias'"):
        im.ewc_penalty(model, model[:5], info)
    anchor, model[5] = copy.deepcopy(model), torch.nn.Linear(4, 7)
    with pytest.raises(im.ShapeError, match=r"The model .* '5.weight' of shape \(7, 4\) instead of \(3, 4\)"):
        im.ewc_penalty(model, anchor, info)


def test_the_anchor_may_be_the_state_of_a_wrapped_model():
    info, anchor = compute("dense"), network()[0]
    model, change = moved(anchor, 1)
    penalty = im.ewc_penalty(model, torch.nn.DataParallel(anchor).cpu().state_dict(), info)
    assert penalty.item() == pytest.approx(float(change @ info.to_dense() @ change / 2), rel=1e-10)
