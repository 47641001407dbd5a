import dataclasses
import json

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle


@pytest.fixture
def case():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 6)).double(), torch.randn(20, 3).double()


def test_each_option_is_the_least_that_reaches_rtol(case):
    advice = im.advise(*case, "categorical", rtol=0.1)
    exact = im.fisher(*case, "categorical", estimator=im.Exact()).diagonal()

    def error(option, samples):
        arguments = [samples] if option.alpha is None else [option.alpha, samples]
        variance = im.variance(*case, "categorical", getattr(im, option.estimator)(*arguments))
        names = list(exact) if option.parameter == "total" else [option.parameter]
        return float(
            (sum(variance[n].sum() for n in names) / sum(exact[n].square().sum() for n in names)) ** 0.5
        )

    assert len(advice.options) == 5 * 5
    for option in advice.options:
        if option.estimator != "Exact" and option.parameter in ("0.weight", "total"):
            assert option.error == pytest.approx(error(option, 1))
            assert error(option, option.samples) <= 0.1
            assert option.samples == 1 or error(option, option.samples - 1) > 0.1


@pytest.mark.filterwarnings("ignore::infometric.ErrorBarWarning")
def test_predictions_come_true(case):
    advice, truth = im.advise(*case, "categorical", rtol=0.2), oracle.fisher(*case).diagonal()
    totals = {option.estimator: option for option in advice.options if option.parameter == "total"}
    for title in ("Probe", "Score", "NegativeHessian"):
        runs = [
            im.fisher(*case, "categorical", estimator=getattr(im, title)(1), seed=seed) for seed in range(100)
        ]
        squares = torch.tensor([oracle.distance(oracle.flat(run.diagonal()), truth) ** 2 for run in runs])
        stderr = squares.std() / 10
        assert (
            abs(squares.mean() - totals[title].error ** 2)
            < 4 * stderr
            < abs(squares.mean() - 2 * totals[title].error ** 2)
        )
    second = totals["NegativeHessian"]
    assert (
        im.fisher(*case, "categorical", estimator=im.NegativeHessian(second.samples)).provenance.passes
        == second.passes
    )
    assert im.fisher(*case, "categorical", estimator=advice.estimator).provenance.passes == min(
        o.passes for o in totals.values()
    )
    population = im.fisher(*case, "categorical", estimator=im.Exact(), error="population")
    assert advice.population_error == pytest.approx(
        float(oracle.flat(population.stderr()).norm() / truth.norm())
    )


def test_several_positions_and_one_shot_data(case):
    model, inputs = case[0], torch.randn(8, 5, 3).double()
    advice = im.advise(model, iter(inputs.split(4)), "categorical", rtol=0.2)
    assert isinstance(advice.estimator, im.Probe | im.Score)
    variance = oracle.flat(im.variance(model, inputs, "categorical", advice.estimator))
    assert variance.sum().sqrt() <= 0.2 * oracle.fisher(model, inputs).diagonal().norm()


def test_costly_second_derivatives_are_left_out_with_a_note(case):
    advice = im.advise(*case, "categorical", rtol=1e-4, max_passes=10)
    assert {option.estimator for option in advice.options} == {"Exact", "Probe", "Score"}
    assert "Recommended: im.Exact" in str(advice)
    assert "left out" in str(advice)
    assert json.loads(json.dumps(dataclasses.asdict(advice)))["examples"] == 20
    with pytest.raises(im.ArgumentError, match="rtol"):
        im.advise(*case, "categorical", rtol=0)


def test_a_model_without_second_derivatives_still_gets_advice():
    model = nn.Sequential(nn.Linear(2, 3), nn.Hardsigmoid(), nn.Linear(3, 3))
    advice = im.advise(model, iter(torch.randn(5, 2).split(3)), "categorical")
    assert {option.estimator for option in advice.options} == {"Exact", "Probe", "Score"}
    assert advice.examples == 5
    assert "no second derivative" in advice.notes[0]


def test_the_passes_of_the_mixture_come_true(case):
    option = im.advise(*case, "categorical", rtol=0.1).options[-1]
    assert 0 < option.alpha < 1
    info = im.fisher(*case, "categorical", estimator=im.Mixed(option.alpha, option.samples), error=None)
    assert info.provenance.passes == option.passes


def test_a_parameter_named_total_has_options_of_its_own(case):
    class Scaled(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name, self.body = name, case[0]
            self.register_parameter(name, nn.Parameter(torch.ones(6).double()))

        def forward(self, inputs):
            return self.body(inputs) * getattr(self, self.name).square()

    actual, expected = (
        im.advise(Scaled(name), case[1], "categorical", rtol=0.3) for name in ("total", "gain")
    )
    renamed = [dataclasses.replace(option, parameter="total") for option in expected.options[:5]]
    assert actual == dataclasses.replace(expected, options=(*renamed, *expected.options[5:]))
