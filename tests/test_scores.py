"""Metrics from sampled scores."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import infometric as im
from infometric.scores import from_scores, per_sample_scores
from tests import oracle


def draw(count, size):
    outcomes = torch.randn(count, 2, dtype=torch.float64)
    return torch.randn(count, size, dtype=torch.float64), torch.cdist(outcomes, outcomes)


def test_the_expectations_over_every_sample_of_four():
    probs, count = torch.tensor([0.2, 0.5, 0.3], dtype=torch.float64), 4
    table = torch.tensor([[0, 1, 3], [1, 0, 2], [3, 2, 0]], dtype=torch.float64)
    scores = torch.eye(3) - probs
    fisher = scores.T @ (probs[:, None] * scores)
    energetic, mean = -fisher @ table @ fisher, probs @ table @ probs
    found = torch.zeros(3, 3, 3, dtype=torch.float64)
    for sample in map(list, itertools.product(range(3), repeat=count)):
        drawn = scores[sample]
        apart = table[sample][:, sample]
        forms = [from_scores(drawn), from_scores(drawn, apart, unbiased=True), from_scores(drawn, apart)]
        found += probs[sample].prod() * torch.stack([form.to_dense() for form in forms])
        assert forms[2].eigh(3)[0][-1] >= 0
    weighted = scores.T @ ((probs * (2 * table @ probs - mean))[:, None] * scores)
    bias = (weighted - energetic) / count + (mean * fisher + energetic) / (count * (count - 1))
    torch.testing.assert_close(found, torch.stack([fisher, energetic, energetic + bias]), rtol=0, atol=1e-13)


@pytest.mark.parametrize("energetic", [False, True])
def test_error_bars_of_a_normal_distribution_are_calibrated(energetic):
    truth = torch.tensor([1, 0.5]) / math.sqrt(math.pi) if energetic else torch.tensor([1.0, 2.0])
    results = []
    for y in torch.randn(300, 100, 1, dtype=torch.float64):
        info = from_scores(torch.cat([y, y**2 - 1], 1), (y - y.T).abs() if energetic else None, unbiased=True)
        results.append(torch.stack([info.diagonal()["parameters"], info.stderr()["parameters"]]))
    estimates, bars = torch.stack(results).unbind(1)
    scores = (estimates.mean(0) - torch.stack([truth, 1.3 * truth])) / (estimates.std(0) / math.sqrt(300))
    assert scores[0].abs().max() < 3.5 < scores[1].abs().min()
    ratios = bars.square().mean(0).sqrt() / estimates.std(0)
    assert ((ratios > 0.8) & (ratios < 1.6)).all()


@pytest.mark.parametrize(("count", "size"), [(5, 12), (12, 5)])
def test_the_algebra_of_a_blend(count, size):
    scores, table = draw(count, size)
    centred, identity = scores - scores.mean(0), torch.eye(size, dtype=torch.float64)
    matrix = 0.5 * scores.T @ scores / count - 2 * centred.T @ table @ centred / (count - 1) ** 2
    blend, vector = from_scores(scores) / 2 + 2 * from_scores(scores, table), torch.randn(size).double()
    assert blend.structure == "sampled"
    torch.testing.assert_close(blend.to_dense(), matrix)
    torch.testing.assert_close(blend @ vector, matrix @ vector)
    torch.testing.assert_close(blend.solve(vector, damping=0.1), (matrix + 0.1 * identity).inverse() @ vector)
    assert blend.logdet(damping=0.1) == pytest.approx(float((matrix + 0.1 * identity).logdet()))
    values, vectors = blend.eigh(size)
    torch.testing.assert_close(vectors * values @ vectors.T, matrix)
    torch.testing.assert_close(vectors @ vectors.T, identity)


def test_a_solve_needs_no_matrix_over_the_parameters():
    scores, table = draw(6, 300_000)  # which would take 670 GiB
    info, vector = from_scores(scores, table), scores[0] + torch.randn(300_000)
    solution = info.solve(vector, damping=3.0)
    assert oracle.distance(info @ solution + 3 * solution, vector) < 1e-8
    with pytest.raises(im.InfometricError, match="singular"):
        info.solve(vector)


def test_named_scores_add_to_a_dense_metric():
    model, inputs = nn.Linear(2, 3).double(), torch.randn(9, 2, dtype=torch.float64)
    policy = torch.distributions.Categorical(logits=model(inputs))
    sampled = from_scores(per_sample_scores(policy.log_prob(policy.sample()), model))
    dense = im.fisher(model, inputs, "categorical", structure="dense")
    for total in (sampled + dense, dense + sampled):
        torch.testing.assert_close(total.to_dense(), sampled.to_dense() + dense.to_dense())
    assert "weight" in str(sampled)


def test_the_result_does_not_share_memory_with_the_scores():
    info = from_scores(scores := torch.ones(2, 3))
    scores.zero_()
    assert info.trace() == 3


class OutOfSight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.detach().numpy())


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("link", [torch.tanh, OutOfSight.apply, lambda h: h + OutOfSight.apply(h)])
def test_per_sample_scores_sum_an_episodes_steps(count, link):
    model = nn.Linear(2, 3).double()
    model.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    policy = torch.distributions.Categorical(logits=link(model(torch.randn(count, 4, 2).double())))
    log_probs = policy.log_prob(policy.sample())
    expected = oracle.jacobian(log_probs.sum(1), list(model.parameters()))
    torch.testing.assert_close(per_sample_scores(log_probs, model.parameters()), expected)
    torch.testing.assert_close(per_sample_scores(log_probs, model)["weight"], expected[:, :6].view(-1, 3, 2))
    assert model.weight.grad is None


class Work(TorchDispatchMode):
    """Counts the numbers that operations write."""

    numbers = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.numbers += 0 if op.is_view else getattr(result, "numel", int)()
        return result


def chosen(logits):
    policy = torch.distributions.Categorical(logits=logits)
    return policy.log_prob(policy.sample())


def normal(mean, model):
    policy = torch.distributions.Normal(mean, model.log_std.exp())
    return policy.log_prob(policy.sample())


LINEAR = {
    "a batch": lambda model, x: chosen(model(x[:, 0])),
    "episodes, time first": lambda model, x: chosen(model(x.transpose(0, 1))).T,
    "a learnt spread": lambda model, x: normal(model(x), model),
    "one input": lambda model, x: normal(model(x[0, 0]).expand(len(x), -1), model),
    "stacked runs": lambda model, x: torch.stack([chosen(model(example)) for example in x]),
    "joined runs": lambda model, x: torch.cat([chosen(model(example[:1])) for example in x]),
}
MIXED = {
    "centred": lambda model, x: chosen((logits := model(x[:, 0])) - logits.mean(0)),
    "reversed": lambda model, x: chosen(model(x[:, 0])).flip(0),
    "running": lambda model, x: chosen(model(x[:, 0]).cumsum(0)),
    "stacked steps": lambda model, x: torch.stack([chosen(model(x[:, 0])) for _ in x], 1),
}


def policy_network():
    model = nn.Sequential(nn.Linear(20, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 3))
    model.log_std = nn.Parameter(torch.zeros(3))
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LINEAR | MIXED)
def test_per_sample_scores_however_the_samples_were_computed(name, dtype):
    model = policy_network().to(dtype)
    log_probs = (LINEAR | MIXED)[name](model, torch.randn(20, 2, 20, dtype=dtype))
    expected = oracle.jacobian(log_probs.reshape(20, -1).sum(1), list(model.parameters()))
    assert oracle.distance(per_sample_scores(log_probs, model.parameters()), expected) < 1e-5
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", LINEAR)
def test_per_sample_scores_are_linear_in_the_samples(name):
    model, numbers = policy_network(), []
    for count in (40, 160):
        log_probs = LINEAR[name](model, torch.randn(count, 2, 20))
        with Work() as work:
            per_sample_scores(log_probs, model)
        numbers.append(work.numbers)
    assert numbers[1] < 4.2 * numbers[0]


def test_scores_for_a_tensor_inside_the_graph():
    shift = 2 * torch.randn(30, requires_grad=True)
    log_probs = chosen(torch.randn(20, 30) + shift)
    torch.testing.assert_close(per_sample_scores(log_probs, shift), oracle.jacobian(log_probs, [shift]))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: from_scores(torch.ones(3)), r"\(n, P\)"),
        (lambda: from_scores(torch.ones(0, 3)), r"\(n, P\)"),
        (lambda: from_scores({"a": torch.ones(3), "b": torch.ones(4)}), r"\(n, P\)"),
        (lambda: from_scores("scores"), "array of numbers"),
        (lambda: from_scores(torch.full((2, 2), torch.nan)), "NaN"),
        (lambda: from_scores(draw(4, 2)[0], draw(5, 2)[1]), "5 outcomes, but 4 scores"),
        (lambda: from_scores(draw(9, 2)[0], draw(9, 2)[1] ** 3), "conditionally negative"),
        (lambda: from_scores(*draw(3, 2), unbiased=True), "at least 4"),
        (lambda: per_sample_scores(torch.ones(3), nn.Linear(1, 1)), "depend on none"),
        (lambda: per_sample_scores(torch.ones(()), nn.Linear(1, 1)), "row for each sample"),
        (lambda: per_sample_scores(torch.ones(3), torch.ones(2)), "require a gradient"),
    ],
)
def test_refusals(call, reason):
    with pytest.raises(im.InfometricError, match=reason):
        call()
