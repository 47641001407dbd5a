"""Training that a release began goes on with the same steps."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import infometric as im
from tests.released import cases

pytestmark = pytest.mark.parametrize("fixture", **cases.recorded("optimizers/*.pt"))


def next_steps(name, saved, load=True):
    model = cases.Net()
    model.load_state_dict(saved["model"])
    optimizer = cases.new_optimizer(name, model)
    if load:
        optimizer.load_state_dict(saved["optimizer"])
    return cases.train(name, model, optimizer, cases.STEPS_AFTER)


def test_a_released_state_gives_the_released_steps(fixture):
    saved = torch.load(fixture, weights_only=True)
    released = torch.tensor(cases.read_json(fixture.with_suffix(".json")), dtype=torch.float64)
    torch.testing.assert_close(next_steps(fixture.stem, saved), released, rtol=1e-8, atol=1e-9)
    assert (next_steps(fixture.stem, saved, load=False) - released).abs().max() > 1e-5  # the state matters


def test_todays_state_loads_with_weights_only(fixture, tmp_path):
    name, model = fixture.stem, cases.Net()
    optimizer = cases.new_optimizer(name, model)
    cases.train(name, model, optimizer, cases.STEPS_BEFORE)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "state.pt")
    resumed = next_steps(name, torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(resumed, cases.train(name, model, optimizer, cases.STEPS_AFTER))


def test_a_released_state_without_a_named_structure_trains_on_with_the_default(fixture):
    saved = torch.load(fixture, weights_only=True)
    saved["optimizer"]["state"]["natural"]["chooses"] = True  # as a release wrote it without a structure
    model = cases.Net()
    model.load_state_dict(saved["model"])
    options = cases.OPTIMIZERS[fixture.stem][1] | {"structure": None, "estimator": None}
    optimizer = im.optim.NaturalGradient(model, "categorical", **options)
    optimizer.load_state_dict(saved["optimizer"])

    before = cross_entropy(model(cases.INPUTS), cases.LABELS)
    cases.train("kfac", model, optimizer, range(6))
    assert cross_entropy(model(cases.INPUTS), cases.LABELS) < before
