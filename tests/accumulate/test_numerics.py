import copy

import mpmath
import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle


def with_logits(logits, dtype=torch.float32):
    model = nn.Linear(1, len(logits), dtype=dtype)
    model.weight.data.zero_()
    model.bias.data = torch.tensor(logits, dtype=dtype)
    return model


def softmax_variances(logits):
    with mpmath.workdps(200):
        weights = [mpmath.exp(logit) for logit in logits]
        return torch.tensor(
            [float(w / sum(weights) * (1 - w / sum(weights))) for w in weights], dtype=torch.float64
        )


@pytest.mark.parametrize(
    "logits",
    [
        [100, -100, 0],
        [100, 99, -100, -100],
        [100, 20, 21, -100],
        [-100, -40, -100, -45],
        [100, 70, 60, 50, 40, 30, 25, 22, 21, 20, 20, 20, -100],
        [3, -torch.inf, 1, -torch.inf],
        [-torch.inf, 5, -torch.inf],
        [1, 0, torch.finfo(torch.float32).min],
    ],
)
def test_extreme_logits_in_float32(logits):
    model, inputs = with_logits(logits), torch.ones(3, 1)
    for structure in ("diagonal", "dense"):
        exact = im.fisher(model, inputs, "categorical", estimator=im.Exact(), structure=structure).diagonal()
        for found in exact.values():
            torch.testing.assert_close(
                found.double().flatten(), softmax_variances(logits), rtol=3e-5, atol=3e-45
            )
    for estimator in (im.Probe(1), im.Probe(2), im.Score()):
        info = im.fisher(model, inputs, "categorical", estimator=estimator, error=None)
        assert (oracle.flat(info.diagonal()) >= 0).all()
        assert oracle.flat(info.diagonal()).isfinite().all()


def test_extreme_bernoulli_logits():
    info = im.fisher(
        with_logits([80, -80, -torch.inf, 60]), torch.ones(1, 1), "bernoulli", estimator=im.Exact()
    )
    expected = torch.tensor([-80, -80, -torch.inf, -60]).exp()
    torch.testing.assert_close(info.diagonal()["bias"], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("error", ["dataset", "population"])
@pytest.mark.parametrize("shape", [(50, 3), (50, 2, 3)])
@pytest.mark.parametrize("scale", [2.0**-55, 2.0**55])
def test_error_bars_scale_where_fourth_powers_would_not_fit(scale, shape, error):
    model, inputs = nn.Linear(3, 4, bias=False), torch.randn(shape)
    plain = im.fisher(model, inputs, "categorical", error=error)
    model.weight.data /= scale
    scaled = im.fisher(model, inputs * scale, "categorical", error=error)
    assert oracle.distance(oracle.flat(scaled.stderr()) / scale**2, oracle.flat(plain.stderr())) < 1e-5
    assert scaled.relative_error == pytest.approx(plain.relative_error, rel=1e-4)


@pytest.mark.parametrize("error", ["dataset", "population"])
def test_sums_follow_batches_of_very_different_size(error):
    model = nn.Linear(3, 4)
    batches = [torch.randn(5, 3) * scale for scale in (1e-12, 1, 1e12, 1e-3)]
    options = {"family": "gaussian", "error": error, "estimator": im.Probe(1)}
    single = im.fisher(model, batches, **options)
    double = im.fisher(model.double(), [batch.double() for batch in batches], **options)
    assert oracle.distance(oracle.flat(single.diagonal()), oracle.flat(double.diagonal())) < 1e-5
    assert oracle.distance(oracle.flat(single.stderr()), oracle.flat(double.stderr())) < 1e-5


def test_a_result_beyond_float32_is_refused():
    with pytest.raises(im.NonFiniteError, match=r"(?s)weight.*double"):
        im.fisher(nn.Linear(1, 1), torch.full((2, 1), 1e25), "gaussian")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_over_a_thousand_batches(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3)).to(dtype)
    inputs = torch.randn(4000, 8).to(dtype)
    info = im.fisher(model, inputs, "categorical", batch_size=4)
    truth = im.fisher(copy.deepcopy(model).double(), [inputs.double()], "categorical")
    assert info.diagonal()["0.weight"].dtype == torch.float32
    assert "general" not in info.paths.values()
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.flat(truth.diagonal())) < 0.02


def test_float16_keeps_a_confident_models_gradients():
    info = im.fisher(with_logits([40, 0], torch.float16), torch.ones(2, 1).half(), "categorical")
    torch.testing.assert_close(
        info.diagonal()["bias"].double(), softmax_variances([40, 0]), rtol=2e-3, atol=0
    )


def test_small_terms_are_not_lost_after_a_large_one():
    batches = [torch.tensor([[4096.0]])] + [torch.tensor([[0.9]])] * 1500
    found = float(im.fisher(nn.Linear(1, 1, bias=False), batches, "gaussian").diagonal()["weight"])
    assert found * 1501 - 4096**2 == pytest.approx(0.81 * 1500, rel=0.1)  # one float32 sum would give 0
