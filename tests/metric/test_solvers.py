import pytest
import torch

import infometric as im
from infometric.metric.solvers import ConjugateGradients


def solve(values, rows, **options):
    return ConjugateGradients(**options).solve(lambda vectors: vectors * values, rows, 0.0)


def test_it_takes_one_step_per_distinct_eigenvalue_and_one_with_the_inverse():
    values, rows = torch.tensor([1.0, 2, 2, 5, 5, 5]).double(), torch.randn(2, 6).double()
    found = solve(values, rows)
    torch.testing.assert_close(found.value, rows / values)
    assert found.iterations == 3
    assert solve(values, rows, precondition=lambda vectors: vectors / values).iterations == 1


def test_failures_raise():
    with pytest.raises(im.SolveError, match="negative curvature"):
        solve(torch.tensor([1.0, -3]), torch.ones(1, 2))
    with pytest.raises(im.SolveError, match=r"only reached .* after 2 iterations"):
        solve(torch.logspace(0, 4, 20), torch.ones(1, 20), max_iterations=2)
    with pytest.raises(im.SolveError, match="stalled"):
        solve(torch.logspace(0, 2, 20), torch.randn(1, 20), rtol=1e-12)
