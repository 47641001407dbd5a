import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import infometric as im
from tests.oracle import distance, flat
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Network
from tests.zoo import ZOO, around

pytestmark = pytest.mark.filterwarnings("ignore::infometric.ErrorBarWarning")


def exact(model, inputs, family="categorical"):
    return im.fisher(model, inputs, family, structure="dense", estimator=im.Exact()).to_dense()


class Recording(im.families.Categorical):
    """Keeps the labels that it draws."""

    drawn = None

    def draw(self, output):
        self.drawn.append(super().draw(output))
        return self.drawn[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "name", ["layer_norm", "tied", "class_token", "conv2d", "gru_sequence_first", "lora"]
)
def test_an_estimate_is_the_formula_on_its_labels(name, device, monkeypatch):
    monkeypatch.setattr(Recording, "drawn", drawn := [])
    model, inputs = ZOO[name].make()
    model, inputs = model.to(device).eval(), inputs[:2].to(device)
    info = im.fisher(model, inputs, Recording(), structure="dense", estimator=im.Mixed(0.25, samples=2))
    expected = 0
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        for example, x in enumerate(inputs.split(1)):
            for draw in drawn:
                likelihood = (model(x).log_softmax(-1).flatten() * draw.view(2, -1)[example]).sum()
                score, hessian = labels.derivatives(
                    likelihood, [p for p in model.parameters() if p.requires_grad]
                )
                expected = expected + (0.25 * torch.outer(score, score) - 0.75 * hessian) / 4
    assert distance(info.to_dense(), expected) < 1e-9


@pytest.mark.parametrize("estimator", [im.NegativeHessian(), im.Mixed(0.5, samples=11)])
@pytest.mark.parametrize("name", ["categorical", "heteroscedastic", "bernoulli"])
def test_estimates_are_unbiased_and_their_error_bars_true(name, estimator):
    model, inputs = Network(LAWS[name]), torch.randn(2, 1, dtype=F64).repeat(4000, 1)
    args = (model, [inputs], LAWS[name].family)
    info = im.fisher(*args, structure="dense", estimator=estimator)
    truth = exact(model, inputs[:2], args[2])
    stderr = (im.variance(model, inputs[:2], args[2], estimator, structure="dense") / 4000).sqrt() + 1e-12
    assert ((info.to_dense() - truth) / stderr).abs().max() < 4.5
    assert ((info.to_dense() - 1.2 * truth) / stderr).abs().max() > 4.5
    assert distance(flat(info.stderr()), stderr.diagonal()) < 0.1


def test_population_error_bars_match_the_closed_form():
    model, inputs = Network(LAWS["categorical"]), [torch.randn(8000, 1, dtype=F64)]
    args = (model, inputs, "categorical")
    info = im.fisher(*args, estimator=im.NegativeHessian(), error="population")
    assert (
        distance(flat(info.stderr()) ** 2, flat(im.variance(*args, im.NegativeHessian(), error="population")))
        < 0.1
    )


def test_relu_networks_have_an_exact_diagonal_and_an_unbiased_rest():
    model = nn.Sequential(
        nn.Conv1d(1, 2, 2), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(2, 3), nn.LogSoftmax(-1)
    )
    model, x = model.double(), torch.randn(1, 1, 3, dtype=F64)
    nn.init.constant_(model[0].bias, 2)
    ((weights, _, second),) = labels.tables(LAWS["categorical"], model, x)
    assert distance(labels.mean(weights, second), exact(model, x)) < 1e-9
    info = im.fisher(model, x, "categorical", estimator=im.NegativeHessian())
    assert distance(flat(info.diagonal()), exact(model, x).diagonal()) < 1e-9
    assert (info.relative_error, info.provenance.passes) == (0, 2)
    dense = im.fisher(model, x, "categorical", structure="dense", estimator=im.NegativeHessian()).to_dense()
    assert min(distance(dense, matrix) for matrix in second) < 1e-9 < distance(dense, exact(model, x))


@pytest.mark.parametrize("structure", ["diagonal", "dense"])
def test_the_result_says_whether_it_is_indefinite(structure):
    def notes(model, estimator):
        info = im.fisher(
            model, torch.ones(1, 1, dtype=F64), "gaussian", structure=structure, estimator=estimator
        )
        return " ".join(info.notes), torch.linalg.eigvalsh(info.to_dense())[0]

    saturated = nn.Sequential(nn.Linear(1, 20), nn.Tanh()).double()
    nn.init.constant_(saturated[0].bias, 3)
    text, lowest = notes(saturated, im.NegativeHessian())
    assert lowest < 0
    assert "is indefinite" in text
    assert f"{lowest:.3g}" in text
    assert "None of" in notes(nn.Linear(1, 3).double(), im.NegativeHessian())[0]
    assert "indefinite" not in notes(saturated, im.Mixed(1))[0]


def test_a_linear_layer_costs_a_pass_per_unit_and_a_shared_one_is_refused_with_its_cost():
    model = nn.Sequential(nn.Linear(500, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3))
    info = im.fisher(model, torch.randn(4, 500), "categorical", estimator=im.NegativeHessian())
    assert info.provenance.passes == 2 + 7 + 7
    with pytest.raises(im.TooLargeError, match=r"3,500 for 0\.weight"):
        im.fisher(model, torch.randn(4, 2, 500), "categorical", estimator=im.NegativeHessian(max_passes=1000))


def test_a_confident_model_gets_no_flattering_error_bars():
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 2))
    with torch.no_grad():
        model[2].bias[0] = 14
    with pytest.warns(im.ErrorBarWarning):
        assert (
            im.fisher(model, torch.randn(50, 1), "categorical", estimator=im.NegativeHessian()).stderr()
            is None
        )


def test_a_model_without_second_derivatives_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Hardsigmoid(), nn.Linear(2, 2))
    with pytest.raises(im.ModelError, match="no second derivative"):
        im.fisher(model, torch.randn(2, 2), "categorical", estimator=im.NegativeHessian())


@pytest.mark.parametrize(
    "make", [lambda: im.Mixed(1.5), lambda: im.Mixed("a"), lambda: im.NegativeHessian(0)]
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(im.ArgumentError):
        make()


def sine(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.slope = x.cos()
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def recomputing(ctx, gradient):
    return gradient * ctx.saved_tensors[0].cos()


def with_activation(function, dtype):
    torch.manual_seed(0)
    model = around(lambda m, h: function(m.mid(h.relu())) + h.tanh(), mid=nn.Linear(4, 4))
    return model.to(dtype), torch.randn(3, 4, dtype=dtype), "categorical"


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("backward", [once_differentiable(recomputing), lambda ctx, g: g * ctx.slope])
def test_a_custom_function_that_loses_its_curvature_is_refused(backward, dtype):
    model, inputs, family = with_activation(sine(backward), dtype)
    for request in [
        lambda: im.fisher(model, inputs, family, estimator=im.NegativeHessian()),
        lambda: im.variance(model, inputs, family, im.NegativeHessian()),
        lambda: im.expand(model, inputs[:1], family),
    ]:
        with pytest.raises(im.ModelError, match=r"Sine.*finite differences"):
            request()
    assert "left out" in im.advise(model, inputs, family).notes[0]


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("params", [None, "stem.bias"])
def test_a_sound_custom_function_passes_and_the_weights_stay(dtype, params):
    custom, plain = (with_activation(function, dtype) for function in (sine(recomputing), torch.sin))
    actual, expected = (flat(im.variance(*args, im.Mixed(0.5), params=params)) for args in (custom, plain))
    assert distance(actual, expected) < 1e-5
    assert all(map(torch.equal, custom[0].parameters(), plain[0].parameters()))


def test_the_error_bars_of_a_mixture_allow_for_a_class_that_was_never_drawn():
    model, inputs = nn.Linear(1, 3).double(), [torch.randn(400, 1, dtype=F64)]
    with torch.no_grad():
        model.bias[2] = -12
    info = im.fisher(model, inputs, "categorical", estimator=im.Mixed(0.5))
    errors = flat(info.diagonal()) - exact(model, inputs).diagonal()
    assert (errors.abs() < 4 * flat(info.stderr())).all()
    expected = im.variance(model, inputs, "categorical", im.Mixed(0.5))["bias"][2].sqrt()
    assert distance(info.stderr()["bias"][2], expected) < 0.01
