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


@pytest.mark.parametrize("structure", [*STRUCTURES, "margins"])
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
    anchor, model[5] = copy.deepcopy(model), torch.nn.Linear(5, 7)
    with pytest.raises(im.ShapeError, match=r"The model .* '5.weight' of shape \(7, 5\) instead of \(3, 4\)"):
        im.ewc_penalty(model, anchor, info)


def test_the_anchor_may_be_the_state_of_a_wrapped_model():
    info, anchor = compute("dense"), network()[0]
    model, change = moved(anchor, 1)
    penalty = im.ewc_penalty(model, torch.nn.DataParallel(anchor).cpu().state_dict(), info)
    assert penalty.item() == pytest.approx(float(change @ info.to_dense() @ change / 2), rel=1e-10)


@pytest.mark.parametrize("structure", [*STRUCTURES, "margins"])
@pytest.mark.parametrize("copied_after_growth", [False, True])
def test_the_new_rows_of_a_grown_head_are_free(structure, copied_after_growth):
    info, anchor = compute(structure), network()[0]
    model, change = moved(anchor, 1)
    for net in (model, anchor)[: 1 + copied_after_growth]:
        old, net[5] = net[5], torch.nn.Linear(4, 7).double()
        net[5].weight.data[:3], net[5].bias.data[:3] = old.weight.data, old.bias.data
    penalty = im.ewc_penalty(model, anchor, info)
    penalty.backward()
    assert penalty.item() == pytest.approx(float(change @ info.to_dense() @ change / 2), rel=1e-10)
    torch.testing.assert_close(model[5].bias.grad[:3], (info.to_dense() @ change)[-3:])
    assert not model[5].weight.grad[3:].any()


@pytest.mark.parametrize("structure", ["diagonal", "margins", "kfac"])
def test_it_keeps_no_tensor_of_its_own_and_has_second_derivatives(structure):
    info, anchor = compute(structure), network()[0]
    (model, change), saved = moved(anchor, 1), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()) or x, lambda x: x):
        penalty = im.ewc_penalty(model, anchor, info)
    assert saved <= {weight.data_ptr() for weight in (*model.parameters(), *anchor.parameters())}
    gradient = parameters_to_vector(torch.autograd.grad(3 * penalty, model.parameters(), create_graph=True))
    product = parameters_to_vector(torch.autograd.grad(gradient @ change, model.parameters()))
    assert oracle.distance(product, 3 * info.to_dense() @ change) < 1e-10


def test_a_half_precision_model_gets_its_penalty_in_float32():
    anchor = torch.nn.Linear(3, 2).bfloat16()
    info, model = im.fisher(anchor, torch.ones(2, 3).bfloat16(), "gaussian"), copy.deepcopy(anchor)
    anchor.bias.data.zero_(), model.bias.data.fill_(3)
    with torch.autocast("cpu"):
        penalty = im.ewc_penalty(model, anchor, info)
    penalty.backward()
    assert (penalty.item(), penalty.dtype, model.bias.grad.tolist()) == (9, torch.float32, [3, 3])


def test_the_penalty_under_vmap_and_jvp():
    class Penalty(torch.nn.Linear):
        def forward(self):
            return im.ewc_penalty(self, {"weight": torch.zeros(1, 2)}, info)

    def penalty(weight):
        return torch.func.functional_call(model, {"weight": weight}, ())

    model, ones = Penalty(2, 1, bias=False), torch.ones(1, 2)
    info = im.fisher(torch.nn.Linear(2, 1, bias=False), 2 * torch.eye(2), "gaussian")
    assert torch.func.vmap(penalty)(torch.stack([ones, 2 * ones])).tolist() == pytest.approx([2, 8])
    assert torch.func.jvp(penalty, (ones,), (ones,))[1].item() == pytest.approx(4)
