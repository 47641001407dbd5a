import pytest
import torch

import infometric as im
from tests import oracle
from tests.cases import compute


def test_the_standard_error_covers_the_truth():
    info, reference = compute("kfac"), compute("dense")
    truth = oracle.distance(info.to_dense(), reference.to_dense())
    values, bars = torch.tensor([im.approximation_error(info, reference, seed=s) for s in range(200)]).T
    assert ((values - truth).abs() < 2 * bars).double().mean() > 0.9
    assert ((values - 1.3 * truth).abs() < 2 * bars).double().mean() < 0.5
    assert 0.85 < bars.square().mean().sqrt() / values.std() < 1.25


def test_it_needs_only_products_and_is_exact_with_enough_of_them():
    info, dense = compute("kfac"), compute("dense")
    assert im.approximation_error(info, compute("implicit")) == pytest.approx(
        im.approximation_error(info, dense)
    )
    exact = im.approximation_error(info, dense, probes=53)
    assert exact == pytest.approx((oracle.distance(info.to_dense(), dense.to_dense()), 0))
    assert im.approximation_error(info, info) == (0, 0)


def test_bad_arguments_are_refused():
    info = compute("diagonal")
    with pytest.raises(im.ShapeError, match=r"The reference .* lacks '0\.weight'"):
        im.approximation_error(info, compute("dense", params="5.*"))
    with pytest.raises(im.ArgumentError, match="reference is zero"):
        im.approximation_error(info, 0 * info)
    with pytest.raises(im.ArgumentError, match="probes"):
        im.approximation_error(info, info, probes=1)
