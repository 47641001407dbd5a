"""The layout of several heads in one row, where their sizes coincide."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.geometry.families.lookup import as_family
from tests import oracle
from tests.zoo import Net

MASK = torch.arange(4) < torch.tensor([[4], [2], [3]])


def masked_heads(second_head):
    def forward(model, x):
        return {"tags": model.tags(x), "other": second_head(model, x)}, MASK

    model = Net(None, tags=nn.Linear(3, 5), pooled=nn.Linear(3, 4), value=nn.Linear(3, 1))
    family = {"tags": "categorical", "other": "gaussian"}
    return im.fisher(model, [torch.randn(3, 4, 3)], family, forward=forward, estimator=im.Exact())


def test_features_that_are_as_many_as_the_tokens_are_not_masked_as_tokens():
    with pytest.raises(im.ShapeError, match="the head 'other' does not have them"):
        masked_heads(lambda model, x: model.pooled(x[:, 0]))


def test_a_value_for_each_token_is_masked():
    info = masked_heads(lambda model, x: model.value(x).squeeze(-1))
    assert float(info.diagonal()["value.bias"]) == pytest.approx(9 / 3)


def test_rows_keep_their_layout_when_another_has_the_same_width():
    family = as_family({"a": "categorical", "b": "gaussian"})
    results = [{"a": torch.randn(2, classes), "b": torch.randn(2, 6 - classes)} for classes in (2, 4)]
    all_rows = [family.read(result, None) for result in results]
    for result, rows in zip(results, all_rows, strict=True):
        p, means = result["a"].softmax(-1), result["b"]
        torch.testing.assert_close(family.trace(rows), (p * (1 - p)).sum(1) + means.shape[1])
        score = family.score(rows, {"a": p, "b": means + 1})
        assert score.shape == rows.shape
        torch.testing.assert_close(score.sum(1), torch.full((2,), float(means.shape[1])))


class Transposed(im.families.ExponentialFamily):
    """A normal matrix, whose mean is the output's transpose."""

    event_ndim = 2

    def log_partition(self, natural):
        return natural.square().sum((1, 2)) / 2

    def statistic(self, outcome):
        return outcome.mT

    def sample(self, natural):
        return (natural + torch.randn_like(natural)).mT


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"head": x}])
@pytest.mark.parametrize("family", [Transposed(), im.families.Categorical(dim=1)])
def test_labels_that_are_matrices_keep_their_axes(family, wrap):
    model, x = nn.Linear(3, 6).double(), torch.randn(5, 3).double()
    output = model(x).view(5, 2, 3)
    if isinstance(family, Transposed):
        y = torch.randn(5, 3, 2).double()
        losses = (y.mT - output).square().sum((1, 2)) / 2
    else:
        y = torch.randn(5, 2, 3).double().softmax(1)
        losses = (y * output.log_softmax(1)).sum((1, 2))

    info = im.fisher(
        model,
        [(x, y)],
        wrap(family),
        forward=lambda m, batch: wrap(m(batch[0]).view(-1, 2, 3)),
        estimator=im.Empirical(labels=lambda batch: wrap(batch[1])),
    )
    expected = oracle.jacobian(losses, list(model.parameters())).square().mean(0)
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-9
