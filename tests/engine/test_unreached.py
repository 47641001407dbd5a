import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import infometric as im
from tests import oracle


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.spare = nn.Linear(3, 4), nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.last(self.first(inputs).tanh())


def rebinding(model, inputs):
    model.first.weight = nn.Parameter(model.first.weight.clamp(-0.3, 0.3))
    return model(inputs)


def detaching(model, inputs):
    return functional_call(model, {"first.weight": model.first.weight.detach()}, inputs)


def copying(model, inputs):
    return model.last(copy.deepcopy(model.first)(inputs))


def test_an_unused_parameter_has_zeros_and_a_note():
    info = im.fisher(Spare(), torch.randn(5, 3), "categorical")
    assert not info.diagonal()["spare.weight"].any()
    assert [note for note in info.notes if "does not depend on spare.weight, spare.bias," in note]
    assert not im.fisher(Spare(), torch.randn(5, 3), "categorical", params="first.*").notes


@pytest.mark.parametrize("params", [None, "first.weight"])
@pytest.mark.parametrize("forward", [rebinding, detaching, copying])
def test_a_swapped_parameter_is_refused(forward, params):
    model = Spare()
    weight = model.first.weight
    with pytest.raises(im.ModelError, match=r"other tensors in place of first\.weight"):
        im.fisher(model, torch.randn(5, 3), "categorical", forward=forward, params=params)
    assert model.first.weight is weight


@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.RMSNorm(4), nn.PReLU()])
def test_a_copy_of_a_layer_whose_parameters_are_constants_is_refused(layer):
    model, twin = nn.Sequential(nn.Linear(3, 4), layer), copy.deepcopy(layer)
    with pytest.raises(im.ModelError, match=r"other tensors in place of 1\.weight"):
        im.fisher(model, torch.randn(5, 3), "categorical", forward=lambda model, x: twin(model[0](x)))


def test_a_function_of_a_parameter_or_another_modules_is_no_swap():
    model, inputs, head = Spare().double(), torch.randn(5, 3).double(), nn.Linear(3, 3).double()
    nn.init.zeros_(head.bias), nn.init.zeros_(model.spare.bias)

    def forward(model, inputs):
        return head(functional_call(model, {"first.weight": model.first.weight.tril()}, inputs))

    info = im.fisher(model, inputs, "categorical", forward=forward, estimator=im.Exact())
    assert (
        oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs, call=forward).diagonal())
        < 1e-12
    )


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_the_padding_row_drops_a_gradient_that_is_not_finite(table):
    class Scaled(nn.Module):  # as Gemma 3n, whose root has no derivative at the padding row's zeros
        def __init__(self):
            super().__init__()
            self.table, self.head = table(9, 4, padding_idx=0), nn.Linear(4, 3)

        def forward(self, tokens):
            rows = self.table(tokens).view(len(tokens), -1, 4)
            return self.head((rows * rows.square().mean(-1, keepdim=True).sqrt()).sum(1))

    model, tokens = Scaled().double(), torch.tensor([[1, 2, 0], [0, 0, 0], [3, 4, 5]])
    found = im.fisher(model, tokens, "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(found.diagonal()), oracle.fisher(model, tokens).diagonal()) < 1e-9
