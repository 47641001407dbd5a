"""Accumulators take gradients in as small parts as they say, and keep their sums with each parameter."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch import nn

import infometric as im
from infometric.accumulate.base import Accumulator
from infometric.run import differentiation
from tests import oracle
from tests.cases import STRUCTURES, compute

GROUP_OF = {
    "parameter": lambda name: name,
    "module": lambda name: name.rpartition(".")[0],
    "factors": lambda name: name.rpartition(".")[0],
    "all": lambda name: "",
}


@pytest.fixture
def stream(monkeypatch):
    """From its call on, gradients come from the last layer to the first, as in a backward pass."""
    pull_back = differentiation.pull_back

    def start(together=None):
        def in_parts(step, directions, update, keep_whole, _, **options):
            def consume(term):
                groups = defaultdict(dict)
                for name in reversed(step.parameters):
                    groups[GROUP_OF[together or update.__self__.grouping](name)][name] = term.gradients[name]
                for gradients in groups.values():
                    update(replace(term, gradients=gradients))

            pull_back(step, directions, consume, keep_whole)

        monkeypatch.setattr(differentiation, "pull_back", in_parts)

    return start


@pytest.mark.parametrize("error", ["dataset", "population"])
@pytest.mark.parametrize("estimator", [im.Exact(), im.Probe(1)], ids=repr)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_gradients_may_come_layer_by_layer(stream, structure, estimator, error):
    whole = compute(structure, estimator=estimator, error=error)
    expected = whole.to_dense()
    stream()
    found = compute(structure, estimator=estimator, error=error)
    torch.testing.assert_close(found.to_dense(), expected, rtol=1e-12, atol=1e-15)
    torch.testing.assert_close(found.stderr(), whole.stderr(), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(("structure", "together"), [("dense", "module"), ("block", "parameter")])
def test_smaller_parts_would_be_noticed(stream, structure, together):
    expected = compute(structure).to_dense()
    stream(together)
    assert oracle.distance(compute(structure).to_dense(), expected) > 0.01


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.last(self.first(inputs).tanh().to(self.last.weight.device))


@pytest.mark.cuda
@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_sums_live_with_their_parameters(monkeypatch, structure):
    model, inputs, homes = Spread().double(), torch.randn(10, 4, dtype=torch.float64), set()
    expected = im.fisher(model, inputs, "categorical", structure=structure, estimator=im.Exact())
    close_batch = Accumulator.close_batch

    def watching(self, examples):
        homes.update(
            ("last" in key, total.buffer.device.type) for key, total in self.sums.items() if total.buffer.ndim
        )
        close_batch(self, examples)

    monkeypatch.setattr(Accumulator, "close_batch", watching)
    model.last.cuda()
    found = im.fisher(model, inputs, "categorical", structure=structure, estimator=im.Exact())
    assert homes == {(False, "cpu"), (True, "cuda")}
    torch.testing.assert_close(found.to_dense(), expected.to_dense())
