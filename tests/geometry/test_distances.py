"""Distances, their checks, and the examples of Thomas et al., appendix D."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import infometric as im
from infometric.distances import (
    Euclidean,
    FisherInducing,
    Matrix,
    Ordinal,
    ZeroOne,
    euclidean_embedding,
    squared_energy_distance,
    violating_vector,
)

FIVE = torch.tensor(
    [[0, 1, 1, 1, 2], [1, 0, 2, 2, 1], [1, 2, 0, 2, 1], [1, 2, 2, 0, 1], [2, 1, 1, 1, 0]]
).double()
STAR = torch.tensor([[0, 1, 1, 1], [1, 0, 4, 4], [1, 4, 0, 4], [1, 4, 4, 0]]).double()


def is_metric(d):
    return all(d[i, k] <= d[i, j] + d[j, k] + 1e-12 for i, j, k in itertools.product(range(len(d)), repeat=3))


def shortest_paths(lengths, size):
    d = torch.tensor(lengths, dtype=torch.float64).view(size, size)
    d = (d + d.T).fill_diagonal_(0)
    for k in range(size):
        d = torch.minimum(d, d[:, k, None] + d[k])
    return d


def test_the_five_point_metric_is_a_counterexample():
    printed = torch.tensor([-3.0, 2, 2, 2, -3], dtype=torch.float64)
    assert is_metric(FIVE)
    assert printed @ FIVE @ printed == 12
    found = violating_vector(FIVE)
    torch.testing.assert_close(found / found[1], printed / 2)
    with pytest.raises(im.ArgumentError, match=r"not conditionally negative definite.*v\^T D v = 0.4"):
        Matrix(FIVE)


def test_a_root_that_is_a_metric_does_not_suffice_for_four_points():
    v = torch.tensor([-3.0, 1, 1, 1], dtype=torch.float64)
    assert is_metric(STAR.sqrt())
    assert v @ STAR @ v == 6
    slopes = torch.eye(4, dtype=torch.float64) / 4 - 1 / 16
    assert float(torch.linalg.eigvalsh(-slopes @ STAR @ slopes)[0]) == pytest.approx(-1 / 32)
    with pytest.raises(im.ArgumentError, match="not conditionally negative"):
        euclidean_embedding(STAR)


@given(st.lists(st.floats(0.01, 10), min_size=16, max_size=16))
def test_the_corrected_clause(lengths):
    assert violating_vector(shortest_paths(lengths, 4)) is None
    assert violating_vector(shortest_paths(lengths[:9], 3) ** 2) is None


@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_the_embedding_gives_the_distances_back(power):
    cloud = torch.randn(9, 3, dtype=torch.float64)
    table = (cloud[:, None] - cloud).norm(dim=-1) ** power
    points = euclidean_embedding(table)
    assert points.shape == (9, 3 if power == 2 else 8)
    torch.testing.assert_close((points[:, None] - points).square().sum(-1), table)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_rounding_is_no_violation_at_any_scale(scale):
    cloud = torch.randn(200, 3)
    assert violating_vector(scale * torch.cdist(cloud, cloud) ** 2) is None
    assert violating_vector(scale * torch.cdist(cloud, cloud)) is None
    assert violating_vector(scale * torch.cdist(cloud, cloud) ** 2.01) is not None


def test_whole_numbers_in_float32_get_no_allowance_for_cdist():
    def line(ends):
        return torch.tensor([[0.0, 2500, ends], [2500, 0, 2500], [ends, 2500, 0]])

    assert violating_vector(line(10_000)) is None
    assert violating_vector(line(10_001).to_sparse()) is not None


def test_the_epsilon_of_pairwise_distance_passes():
    cloud = torch.randn(50, 3, dtype=torch.float64)
    assert violating_vector(torch.pairwise_distance(cloud[:, None], cloud[None])) is None


@pytest.mark.parametrize("offset", [0, 10])
@pytest.mark.parametrize("features", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_cdist_makes_of_close_and_equal_points_passes(dtype, features, offset):
    cloud = offset + torch.randn(400, features, dtype=dtype)[torch.randint(400, (500,))]
    assert violating_vector(torch.cdist(cloud, cloud)) is None


@pytest.mark.parametrize(
    "distance",
    [Ordinal(), Ordinal(np.array([2, 0, 5, 5])), ZeroOne(), FisherInducing(), Euclidean([1, 4, 2, 8])],
)
def test_each_distance_agrees_with_its_matrix(distance):
    p, q = torch.randn(2, 4, dtype=torch.float64).softmax(-1)
    d = distance.matrix(p)
    assert is_metric(d)
    expected = 2 * p @ d @ q - p @ d @ p - q @ d @ q
    for form in (distance, d, distance.matrix):
        torch.testing.assert_close(squared_energy_distance(p, q, form), expected)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Matrix([[0, 1], [2, 0]]), r"not symmetric: d\(0, 1\) = 1, but d\(1, 0\) = 2"),
        (lambda: Matrix([[0, np.inf], [np.inf, 0]]), "NaN, infinite"),
        (lambda: Matrix(torch.ones(2, 3)), "square"),
        (lambda: Matrix(torch.eye(3)), "from itself"),
        (lambda: Matrix([[0.005, 1], [1, 0.005]]), "from itself"),
        (lambda: Matrix(torch.tensor([[0.0, 10_000], [10_001, 0]])), "not symmetric"),
        (lambda: Matrix([[0, -1], [-1, 0]]), "not conditionally negative"),
        (lambda: Matrix([[0, 1], [1]]), "array of numbers"),
        (lambda: Ordinal([0, np.nan]), "NaN"),
        (lambda: Ordinal(5), "one number per class"),
        (lambda: Ordinal(["low", "high"]), "array of numbers"),
        (lambda: Euclidean(torch.ones(2, 2, 2)), "a row for each class"),
    ],
)
def test_refusals(make, reason):
    with pytest.raises(im.ArgumentError, match=reason):
        make()


def test_unlike_distances_read_differently():
    assert repr(Ordinal([1, 2])) == "Ordinal([1.0, 2.0])"
    assert repr(Matrix(STAR.sqrt())) != repr(Matrix(2 * STAR.sqrt()))
