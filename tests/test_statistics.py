"""Standard errors as a statistician's package gives them, whatever the units."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.test_docs import BLOCKS, ROOT


def dense(model, inputs, family="gaussian", **options):
    return im.fisher(model, inputs, family, **{"structure": "dense"} | options)


def test_the_manual_agrees_with_statsmodels():
    page = {}
    exec("\n".join(BLOCKS[ROOT / "docs" / "statistics.md"]), page)
    glm = sm.GLM(page["y"].numpy()[:, 0], sm.add_constant(page["x"].numpy(), False), sm.families.Poisson())
    clusters = {"groups": page["clusters"].numpy(), "use_correction": False}
    for name, options in [
        ("covariance", {}),
        ("robust", {"cov_type": "HC0"}),
        ("clustered", {"cov_type": "cluster", "cov_kwds": clusters}),
    ]:
        np.testing.assert_allclose(page[name], glm.fit(tol=1e-13, **options).cov_params(), rtol=1e-6)
    predicted = glm.fit(tol=1e-13).get_prediction([[5e4, 0.5, 1]])
    assert float(page["least_variance"]) == pytest.approx(predicted.var_pred_mean[0], rel=1e-6)


def test_longleys_covariates_in_their_own_units():
    table = sm.datasets.longley.load()
    fit = sm.OLS(np.asarray(table.endog), inputs := sm.add_constant(np.asarray(table.exog))).fit()
    family = im.families.Gaussian(std=fit.scale**0.5)
    info = len(inputs) * dense(nn.Linear(7, 1, bias=False).double(), torch.tensor(inputs), family)
    np.testing.assert_allclose(info.solve(torch.eye(7).double()).diagonal().sqrt(), fit.bse, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("structure", ["dense", "block", "sampled"])
def test_units_change_no_solve_determinant_or_draw(structure, dtype):
    plain, units = torch.randn(40, 4).double() + 1, torch.tensor([1e-7, 1, 1e7, 30]).double()
    inputs, matrix = (plain * units).to(dtype), plain.T @ plain / 40
    if structure == "sampled":
        info = im.from_scores(inputs)
    else:
        info = dense(nn.Linear(4, 1, bias=False, dtype=dtype), inputs, structure=structure)
    for damping in (0.0, 1e-14):
        damped = matrix + (damping / units**2).diag()
        inverse = info.solve(torch.eye(4), damping=damping) * units * units[:, None]
        assert oracle.distance(inverse, damped.inverse()) < 1e-5
        assert info.logdet(damping=damping) == pytest.approx(float(damped.logdet() + 2 * units.log().sum()))
        draws = info.sample(4000, damping=damping) * units
        assert oracle.distance(draws.T.cov(), damped.inverse()) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("examples", [10, 3000])
def test_collinear_covariates_are_singular_in_any_units(examples, dtype):
    for _ in range(5):
        plain = torch.randn(examples, 2, dtype=dtype) + 1
        inputs = torch.cat([plain, plain.sum(1, keepdim=True)], 1) * 10 ** (3 * torch.randn(3))
        info = dense(nn.Linear(3, 1, dtype=dtype), inputs, batch_size=1000)
        with pytest.raises(im.SolveError, match="singular") as caught:
            info.solve(torch.ones(4))
        assert "estimator" not in str(caught.value)


@pytest.mark.parametrize("structure", ["dense", "block"])
def test_a_rank_that_the_estimator_has_cut_is_noted(structure):
    model, inputs = nn.Linear(5, 8).double(), torch.randn(10, 5).double()
    exact, probed, enough = (
        dense(model, x, structure=structure, estimator=estimator)
        for x, estimator in [
            (inputs, im.Exact()),
            (inputs, im.Probe()),
            (torch.randn(50, 5).double(), im.Probe()),
        ]
    )
    assert [int(torch.linalg.matrix_rank(info.to_dense())) for info in (exact, probed, enough)] == [
        48,
        20,
        48,
    ]
    assert exact.notes == enough.notes == ()
    assert "summed 20 gradients" in probed.notes[0]
    assert "may have 48" in probed.notes[0]
    with pytest.raises(im.SolveError, match=r"estimator may be the cause.*\nUse im\.Exact"):
        probed.solve(torch.ones(48))


def test_a_rank_that_the_data_has_cut_is_not_laid_to_the_estimator():
    assert dense(nn.Linear(20, 1), torch.randn(5, 20)).notes == ()
