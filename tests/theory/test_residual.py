import pytest
import torch

import infometric as im
from tests.oracle import distance
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Waiting
from tests.zoo import Net


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
def test_a_sound_family_passes(law):
    result = im.residual(law.family, law.adapt(torch.randn(2, *law.event)), samples=20_000)
    assert result.ok
    assert result.z > 0.05
    assert "zero within" in str(result)


class WrongRate(Waiting):
    def sample(self, natural):
        return 1.1 * super().sample(natural)


class WrongSpread(Waiting):
    def sample(self, natural):
        return torch.distributions.Gamma(2.0, -2 * natural).sample()  # the right mean


class WrongPartition(Waiting):
    def log_partition(self, natural):
        return 1.1 * super().log_partition(natural)


@pytest.mark.parametrize("family", [WrongRate(), WrongSpread(), WrongPartition()])
def test_a_faulty_family_fails(family):
    result = im.residual(family, torch.zeros(1))
    assert not result.ok
    assert "do not describe one distribution" in str(result)


@pytest.mark.parametrize(
    ("activation", "weight"), [(lambda z: z, 0.4), (torch.tanh, 0.4), (torch.relu, 0.4), (torch.relu, 0.0)]
)
def test_the_residual_of_one_neuron_is_zero_even_at_a_kink(activation, weight):
    model = Net(lambda m, x: activation(m.w * x), w=torch.nn.Parameter(torch.tensor([weight], dtype=F64)))
    at = im.expand(model, torch.tensor([[2.0]], dtype=F64), "poisson")
    counts, weights = LAWS["poisson"].outcomes(at.output[0])
    gaps = torch.stack([at.estimate(y, alpha=1) - at.estimate(y, alpha=0) for y in counts[:30].split(1)])
    assert labels.mean(weights[:30], gaps).abs() < 1e-9


def test_appendix_i_drops_a_factor_of_the_input():
    model, x = Net(lambda m, x: (m.w * x).tanh(), w=(1,)).double(), torch.tensor([[2.0]], dtype=F64)
    value = model(x).detach()
    printed = x * -2 * value * (1 - value**2)
    assert distance(im.expand(model, x, "poisson").hessian.flatten(), (x * printed).flatten()) < 1e-9
    assert distance(im.expand(model, x, "poisson").hessian.flatten(), printed.flatten()) > 0.5
