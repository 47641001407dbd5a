"""The sweep against an obvious loop, and what its feedback and the choice of damping achieve."""

import itertools

import pytest
import torch

from infometric.quantization import rounding
from infometric.quantization.damping import choose_damping, damp_
from infometric.quantization.factors import Factors
from infometric.quantization.grid import Grid, GroupSearch
from infometric.quantization.rounding import Piece, round_tensor
from infometric.quantization.sweep import sweep, tile_height

SYMMETRIC = Grid(range(-8, 8), 8, torch.float16)
WITH_OFFSETS = Grid(range(16), 8, torch.float16, torch.float16)


def block_triangular(size, block):
    """A lower triangular matrix whose diagonal blocks are identities."""
    index = torch.arange(size) // block
    return torch.eye(size) + 0.1 * torch.randn(size, size) * (index[:, None] > index)


def tile_by_tile(weight, grid, importance, left, right, height):
    """Round ``W + left E right^T - E``, a row of tiles after another and each from the right."""
    search = GroupSearch(grid, weight.device)
    error = torch.zeros_like(weight)
    width = grid.group_size
    for top, start in itertools.product(
        range(0, len(weight), height), range(0, weight.shape[1], width)[::-1]
    ):
        tile = slice(top, top + height), slice(start, start + width)
        target = (weight + left @ error @ right.T - error)[tile]
        fit = search.fit(target, importance[tile[1]].expand_as(target), torch.zeros(height, 2))
        error[tile] = weight[tile] - (fit.scales * fit.levels + fit.offsets)
    return weight - error


@pytest.mark.parametrize(
    ("rows", "columns", "grid", "sides"),
    [
        (64, 24, SYMMETRIC, "lr"),
        (3, 48, WITH_OFFSETS, "lr"),
        (10, 24, SYMMETRIC, "l"),
        (10, 24, SYMMETRIC, "r"),
    ],
)
def test_the_sweep_is_a_loop_over_tiles(rows, columns, grid, sides):
    weight = torch.randn(2, rows, columns)
    importance = torch.rand(2, columns) + 0.1
    height = tile_height(rows)
    left = torch.stack([block_triangular(rows, height if "l" in sides else rows) for _ in weight])
    right = torch.stack([block_triangular(columns, 8 if "r" in sides else columns).T for _ in weight])

    units = torch.zeros(2, rows, columns // 8, 2)
    given = (left if "l" in sides else None, right if "r" in sides else None)
    values = sweep(weight, grid, importance, units, *given).values(grid)
    for index in range(2):
        expected = tile_by_tile(weight[index], grid, importance[index], left[index], right[index], height)
        torch.testing.assert_close(values[index], expected)


def correlated(mixing, count):
    """Vectors ``(1, count, n)`` that mostly lie in the span of a few."""
    return torch.randn(1, count, len(mixing)) @ mixing + 0.2 * torch.randn(1, count, mixing.shape[1])


def rounded_values(weight, rows=None, columns=None):
    def read(matrices, some_rows):
        return Piece(weight[matrices, some_rows], torch.ones_like(weight[matrices, 0]))

    def factors_of(matrices):
        return Factors(tuple(None if side is None else side[matrices] for side in (rows, columns)))

    return round_tensor(weight.shape, SYMMETRIC, read, factors_of).values(SYMMETRIC)


def test_the_feedback_of_each_side_lowers_the_kl_of_a_model_with_correlated_features():
    weight = 0.1 * torch.randn(1, 48, 64)
    head = 0.2 * torch.randn(6, 48)
    mixing = torch.randn(8, 64) / 8**0.5
    inputs = correlated(mixing, 500)
    unseen = correlated(mixing, 500)
    columns = damp_(inputs.mT @ inputs, 0.05)
    rows = damp_((head.T @ head)[None], 0.05)

    def kl(values):
        log_p, log_q = ((unseen @ matrix.mT @ head.T).double().log_softmax(-1) for matrix in (weight, values))
        return float((log_p.exp() * (log_p - log_q)).sum())

    plain = kl(rounded_values(weight))
    one_sided = [kl(rounded_values(weight, rows=rows)), kl(rounded_values(weight, columns=columns))]
    assert max(one_sided) < 0.6 * plain
    assert kl(rounded_values(weight, rows, columns)) < 0.6 * min(one_sided)


def test_the_pieces_of_a_tensor_and_the_neighbours_of_a_matrix_do_not_matter(monkeypatch):
    weight = torch.randn(3, 12, 32)
    vectors = torch.randn(3, 8, 32)
    vectors[1] = 0  # as for an expert without tokens
    columns = damp_(vectors.mT @ vectors, 0.1)
    whole = rounded_values(weight, columns=columns)
    assert whole[1].equal(rounded_values(weight)[1])
    assert not whole[2].equal(rounded_values(weight)[2])

    monkeypatch.setattr(rounding, "_PIECE", 5 * 32)
    assert rounded_values(weight, columns=columns).equal(whole)


def test_a_factor_gets_feedback_only_if_other_examples_bear_it_out():
    mixing = torch.randn(4, 64)
    vectors = correlated(mixing, 100)
    factor = vectors.mT @ vectors
    before = factor.clone()
    assert choose_damping(factor, correlated(mixing, 64)).cost < 0.5
    assert factor.equal(before)

    noise = torch.randn(1, 100, 64)
    assert choose_damping(noise.mT @ noise, torch.randn(1, 64, 64)) is None
    assert choose_damping(factor, torch.randn(1, 64, 64)) is None
    assert choose_damping(factor, torch.zeros(1, 64, 64)) is None
