"""Normal vectors under the Euclidean distance, against slices of the plane and against the definition."""

import math

import pytest
import torch
from torch import nn

import infometric as im
from infometric.distances import Euclidean, gaussian_information
from infometric.families import Gaussian, HeteroscedasticGaussian, NaturalGaussian
from infometric.geometry.energetic.information import energetic_geometry
from tests import oracle
from tests.geometry.test_energetic import information

JOINT = Euclidean(joint=True)
MOMENTS = {
    Gaussian(0.3): lambda h: (h, 0.09 * torch.eye(len(h)).double()),
    HeteroscedasticGaussian(): lambda h: (h[:, 0], (2 * h[:, 1]).exp().diag()),
    NaturalGaussian(): lambda h: (-h[:, 0] / h[:, 1] / 2, (-0.5 / h[:, 1]).diag()),
}


def sliced(moments, point):
    """In the plane ``|z|`` is pi / 2 times the mean of ``|z . u|``, and each ``y . u`` is a scalar normal."""
    angles = torch.arange(400, dtype=torch.float64) * math.pi / 400
    units = torch.stack([angles.cos(), angles.sin()], 1)

    def slices(point):
        mean, covariance = moments(point)
        return torch.stack([units @ mean, (units @ covariance * units).sum(1).sqrt()])

    slopes, std = torch.func.jacfwd(slices)(point).flatten(2), slices(point)[1]
    weights = torch.stack([1 / std, 0.5 / std]) * math.sqrt(math.pi) / 2 / len(angles)
    return torch.einsum("ka,kai,kaj->ij", weights, slopes, slopes)


def outputs(family, *shape):
    values = torch.randn(*shape, 2, dtype=torch.float64)
    values[..., 1] = -(values[..., 1] / 2).exp()
    return values[..., 0] if isinstance(family, Gaussian) else values


@pytest.mark.parametrize("family", MOMENTS, ids=repr)
def test_each_gaussian_matches_its_slices(family):
    output = outputs(family, 3, 2)
    expected = torch.stack([sliced(MOMENTS[family], row) for row in output])
    assert oracle.distance(information(family, JOINT, output), expected) < 1e-7


@pytest.mark.parametrize("family", MOMENTS, ids=repr)
def test_one_coordinate_is_the_scalar_case(family):
    output = outputs(family, 3, 1)
    scalar = information(family, Euclidean(), output[:, 0])
    assert oracle.distance(information(family, JOINT, output), scalar) < 1e-12


@pytest.mark.parametrize(("size", "log_std"), [(3, 0.0), (200, -30.0), (5, 30.0)])
def test_equal_spreads_give_the_isotropic_form_in_float32(size, log_std):
    output = torch.tensor([100.0, log_std]).expand(1, size, 2)
    found = information(HeteroscedasticGaussian(), JOINT, output)[0]
    ratio, std = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2)), math.exp(log_std)
    assert float(found[0, 0]) == pytest.approx(ratio / (size * std), rel=1e-5, abs=0)
    assert float(found[1::2, 1::2].sum()) == pytest.approx(ratio * std / 2, rel=1e-5, abs=0)
    fixed = information(Gaussian(std), JOINT, output[..., 0])[0]
    assert oracle.distance(fixed, found[::2, ::2]) < 1e-5


def test_a_far_narrower_axis_leaves_the_other_alone():
    output = torch.tensor([[[0.0, 0.0], [0.0, -40.0]]])
    found = information(HeteroscedasticGaussian(), JOINT, output)[0].diagonal() * math.sqrt(math.pi)
    assert found[:3].tolist() == pytest.approx([1, 0.5, 39 + math.log(4)], rel=1e-5)


def test_probes_match_the_definition_in_four_dimensions():
    count, family = 40_000, HeteroscedasticGaussian()
    output = outputs(family, 4)
    noise, std = torch.randn(2, count, 4, dtype=torch.float64), output[:, 1].exp()
    first, second = torch.stack([noise / std, noise.square() - 1], -1).flatten(2)
    apart = ((noise[0] - noise[1]) * std).norm(dim=1, keepdim=True)
    probes = energetic_geometry(family, JOINT).factor(output.expand(2000, 4, 2)).probe(0, torch.Generator())
    pairs, squares = -(apart - apart.mean()) * first * second, probes.flatten(1).square()
    stderr = (pairs.var(0) / count + squares.var(0) / len(squares)).sqrt()
    summed = information(family, Euclidean(), output).diagonal(dim1=1, dim2=2).flatten()
    assert ((pairs.mean(0) - squares.mean(0)).abs() / stderr).max() < 4
    assert ((pairs.mean(0) - summed).abs() / stderr).max() > 4


def test_a_full_covariance_matches_its_slices():
    def moments(point):
        root = point[2:].view(2, 2)
        return point[:2], root @ root.T

    point = torch.tensor([1, -2, 1.5, 0.2, -0.8, 0.6], dtype=torch.float64)
    of_mean, of_covariance = gaussian_information(moments(point)[1])
    means, covariances = torch.func.jacfwd(moments)(point)
    found = means.T @ of_mean @ means + torch.einsum(
        "abi,abcd,cdj->ij", covariances, of_covariance, covariances
    )
    assert oracle.distance(found, sliced(moments, point)) < 1e-12


def test_the_matrix_and_the_optimizer_sum_over_the_vectors_of_an_example():
    family, inputs = HeteroscedasticGaussian(), torch.randn(2, 3, 1, dtype=torch.float64)
    model = nn.Sequential(nn.Linear(1, 4), nn.Unflatten(-1, (2, 2))).double()
    output = model(inputs).flatten(0, 1)
    slopes = oracle.jacobian(output.flatten(), list(model.parameters())).view(6, 4, -1)
    expected = sum(j.T @ sliced(MOMENTS[family], h) @ j for j, h in zip(slopes, output.detach(), strict=True))
    info = im.energetic(model, inputs, family, distance=JOINT, structure="dense", estimator=im.Exact())
    assert oracle.distance(info.to_dense(), expected / 2) < 1e-10
    optimizer = im.optim.NaturalGradient(model, family, distance=JOINT, structure="dense", reduction="sum")
    output.sum().backward()
    optimizer.observe(inputs)
    optimizer.step()
    assert oracle.distance(optimizer.metric.to_dense(), expected / 2) < 1e-10


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: Euclidean(torch.eye(3), joint=True), "not for classes"),
        (lambda: energetic_geometry(im.families.Bernoulli(), JOINT), "Gaussians alone"),
        (
            lambda: im.energetic(nn.Linear(1, 2), torch.ones(3, 1), NaturalGaussian(), distance=JOINT),
            "no vector",
        ),
        (lambda: information(HeteroscedasticGaussian(), JOINT, torch.full((1, 2, 2), 1e4)), "infinite"),
        (lambda: gaussian_information([1.0, 2.0]), "square"),
        (lambda: gaussian_information([[1, 2], [2, 1]]), "positive definite"),
        (lambda: gaussian_information([[2, 0], [1, 2]]), "symmetric"),
    ],
)
def test_refusals(call, reason):
    with pytest.raises(im.InfometricError, match=reason):
        call()
