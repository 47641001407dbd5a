import copy

import pytest
import torch
from torch import nn

import infometric as im
from tests.oracle import distance
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Network, covariance, mean

LAW = LAWS["categorical"]


def test_everything_transforms_as_enumeration_in_the_new_coordinates_says():
    """Equation A.3, and Theorems A.2 and A.3, for a map that lowers the dimension."""
    model, x, mix = Network(LAW), torch.randn(1, 1, dtype=F64), torch.randn(15, 4, dtype=F64)
    xi = torch.randn(4, dtype=F64, requires_grad=True)

    def function(xi):
        return (mix @ xi).sin()

    nn.utils.vector_to_parameters(function(xi).detach(), model.parameters())
    stem, norm, head = function(xi).split([3, 3, 9])
    values = {"stem.weight": stem.view(3, 1), "norm.weight": norm, "head.weight": head.view(3, 3)}
    weights, first, second = labels.enumerate_labels(
        LAW, torch.func.functional_call(model, values, x)[0], [xi]
    )

    at, change = im.expand(model, x, "categorical"), im.ChangeOfCoordinates(function, xi)
    new, drawn = change.expansion(at), torch.tensor([0, 2, 2])
    score = at.residuals(drawn).mean(0)[0] @ at.jacobian[0]
    for actual, expected in [
        (change.matrix(at.fisher()), mean(weights, first)),
        (change.matrix(at.estimate(drawn, alpha=1)), first[drawn].mean(0)),
        (change.negative_hessian(at.estimate(drawn, alpha=0), score), second[drawn].mean(0)),
        (new.estimate(drawn, alpha=0), second[drawn].mean(0)),
        (change.covariance(at.covariance(im.Score())), covariance(weights, first, first)),
        (new.covariance(im.NegativeHessian()), covariance(weights, second, second)),
    ]:
        assert distance(actual, expected) < 1e-9
    assert (
        distance(change.covariance(at.covariance(im.NegativeHessian())), covariance(weights, second, second))
        > 0.1
    )


def test_weight_norm_is_torchs():
    model, x = (
        nn.Sequential(nn.Linear(2, 3, bias=False), nn.LayerNorm(3), nn.Linear(3, 3, bias=False)).double(),
        torch.randn(1, 2, dtype=F64),
    )
    normalised = copy.deepcopy(model)
    for index in (0, 2):
        nn.utils.parametrizations.weight_norm(normalised[index])
    actual = im.ChangeOfCoordinates.weight_norm(model).expansion(im.expand(model, x, "categorical"))
    expected = im.variance(normalised, x, "categorical", im.Mixed(0.5), structure="dense")
    assert distance(actual.variance(im.Mixed(0.5)), expected) < 1e-9


def test_a_map_that_does_not_fit_is_refused():
    at = im.expand(nn.Linear(1, 1), torch.ones(1, 1), "gaussian")
    with pytest.raises(im.ArgumentError, match="does not give"):
        im.ChangeOfCoordinates(torch.exp, torch.ones(2)).expansion(at)
    with pytest.raises(im.ShapeError):
        im.ChangeOfCoordinates(torch.exp, torch.ones(3)).matrix(at.fisher())
    with pytest.raises(im.ArgumentError, match="Autograd"):
        im.ChangeOfCoordinates(torch.Tensor.detach, torch.ones(2))
    with pytest.raises(im.NonFiniteError):
        im.ChangeOfCoordinates(torch.sqrt, torch.zeros(2))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_callers_may_have_autograd_off(context):
    law = LAWS["waiting"]
    model, x = Network(law), torch.randn(1, 1, dtype=F64)

    def results():
        at = im.ChangeOfCoordinates.weight_norm(model).expansion(im.expand(model, x, law.family))
        return [at.estimate(at.draw(3), 0.5), im.residual(law.family, x, samples=10).value]

    expected = results()
    with context():
        assert all(map(torch.equal, results(), expected))
