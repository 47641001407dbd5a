"""Bad input gets an error that names the cause."""

from types import SimpleNamespace as Box

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import infometric as im
from tests.zoo import Net, around, lin

X, Y = torch.linspace(-1, 1, 24).view(6, 4).sin(), torch.zeros(6, dtype=torch.long)


def call(model=None, data=X, family="categorical", **options):
    return im.fisher(around(lambda m, h: h) if model is None else model, data, family, **options)


def after(function):
    return Net(lambda m, x: function(m.fc(x)), fc=lin())


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        grad_input = ctx.x.grad
        ctx.x.grad = None
        return grad_input, None


CASES = [
    (im.NonFiniteError, "NaN", lambda: call(data=X * torch.nan)),
    (im.NonFiniteError, r"\+inf", lambda: call(after(lambda h: h + torch.inf))),
    (im.NonFiniteError, "every class", lambda: call(after(lambda h: h - torch.inf))),
    (im.NonFiniteError, "infinite", lambda: call(after(lambda h: h - torch.inf), family="gaussian")),
    (im.NonFiniteError, "gradient of fc", lambda: call(after(lambda h: (h * 0).sqrt()))),
    (
        im.NonFiniteError,
        "not negative",
        lambda: call(after(lambda h: h[:, :2].abs()), X, im.families.NaturalGaussian()),
    ),
    (im.DataError, "no examples", lambda: call(data=[])),
    (im.DataError, "no examples", lambda: call(data=X[:0])),
    (im.DataError, "used up", lambda: call(data=iter([]))),
    (im.DataError, r"\[\(X, y\)\]", lambda: call(data=(X, Y))),
    (im.DataError, r"\[\(X, y\)\]", lambda: call(data=(X, X + 1))),
    (im.DataError, r"\[\(X, y\)\]", lambda: call(data=[X, Y])),
    (im.DataError, "is a str", lambda: call(data="texts.txt")),
    (im.DataError, "differ in length", lambda: call(data={"x": X, "labels": Y[:3]})),
    (im.DataError, "No position", lambda: call(forward=lambda m, x: (m(x), torch.zeros(len(x))))),
    (im.ShapeError, "bernoulli", lambda: call(lin(4, 1))),
    (im.ShapeError, "2 classes", lambda: call(after(lambda h: h[:, 0]))),
    (im.ShapeError, "size 2", lambda: call(family=im.families.Gamma())),
    (im.ShapeError, "batch axis", lambda: call(after(torch.sum), family="gaussian")),
    (im.ShapeError, "Axis 0", lambda: call(after(lambda h: h.view(-1, 2)))),
    (im.ShapeError, "Axis 0", lambda: call(after(lambda h: h.flatten(0, 1)), [X[None]])),
    (im.ShapeError, "Axis 0", lambda: call(after(lambda h: h.transpose(0, 1)), X.view(2, 3, 4))),
    (im.ShapeError, "be one example", lambda: call(lin(), list(X), "gaussian")),
    (
        im.MixingError,
        "batch norm",
        lambda: call(MIXERS["batch_statistics"](), [Box(x=X)], forward=lambda m, b: m(b.x)),
    ),
    (im.ShapeError, "a tuple", lambda: call(nn.LSTM(4, 4))),
    (im.ShapeError, "int64", lambda: call(after(lambda h: h.argmax(-1)))),
    (im.ShapeError, "mask", lambda: call(forward=lambda m, x: (m(x), m(x)))),
    (im.TooLargeError, "1,002,000 parameters needs", lambda: call(lin(500, 2000), structure="dense")),
    (im.ModelError, "different outputs", lambda: call(after(F.dropout))),
    (im.ModelError, "none of the parameters", lambda: call(after(torch.detach))),
    (im.ModelError, "backward", lambda: call(around(lambda m, h: Reversible.apply(h, m.mid), mid=lin()))),
    (im.ModelError, "no values yet", lambda: call(nn.LazyLinear(3))),
    (im.ModelError, "inference_mode", lambda: call(torch.inference_mode()(lin)())),
    (im.ModelError, "complex64", lambda: call(lin(dtype=torch.complex64))),
    (im.ArgumentError, "stem.weight", lambda: call(params=["stem"])),
    (im.ArgumentError, "Parameter", lambda: call(params=list(lin().parameters()))),
    (im.ArgumentError, "No parameter", lambda: call(lin().requires_grad_(False))),
    (im.ArgumentError, "torch.nn.Module", lambda: call(torch.sin)),
    (im.ArgumentError, "not a family", lambda: call(family="softmax")),
    (im.ArgumentError, "structure", lambda: call(structure="diag")),
    (im.ArgumentError, "error", lambda: call(error=True)),
    (im.ArgumentError, "seed", lambda: call(seed=0.5)),
    (im.ArgumentError, "not an estimator", lambda: call(estimator=im.Exact)),
    (im.ArgumentError, "forward", lambda: call(forward="logits")),
    (im.ArgumentError, "batch_size", lambda: call(data=[X], batch_size=2)),
    (im.ArgumentError, "batch_size", lambda: call(batch_size=0)),
    (im.ArgumentError, "passes", lambda: im.Probe(0)),
    (im.ArgumentError, "samples", lambda: im.Score(1.5)),
    (im.ArgumentError, "std", lambda: im.families.Gaussian(0)),
]


@pytest.mark.parametrize(("error", "cause", "action"), CASES, ids=[case[1] for case in CASES])
def test_refused(error, cause, action):
    with pytest.raises(error, match=cause):
        action()


MIXERS = {
    "batch_statistics": lambda: around(
        lambda m, h: m.norm(h), norm=nn.BatchNorm1d(4, track_running_stats=False)
    ),
    "mean": lambda: around(lambda m, h: h - h.mean(0)),
    "detached_mean": lambda: around(lambda m, h: h - h.mean(0).detach()),
    "mean_of_inputs": lambda: Net(lambda m, x: m.fc(x - x.mean(0)), fc=lin()),
    "mirrored": lambda: after(lambda h: h + h.flip(0)),
    "softmax": lambda: after(lambda h: h.log_softmax(0)),
    "running_sum": lambda: after(lambda h: h.cumsum(0)),
    "reversed_running_sum": lambda: after(lambda h: h.flip(0).cumsum(0).flip(0)),
    "attention": lambda: around(lambda m, h: m.attend(h, h, h)[0], attend=nn.MultiheadAttention(4, 1)),
}


@pytest.mark.parametrize("sizes", [[2, 4], [6], [1, 5]])
@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_examples_is_refused(name, sizes):
    if name == "batch_statistics" and sizes[0] == 1:
        sizes = [3, 3]  # batch norm itself refuses one example
    with pytest.raises(im.MixingError, match="batches of one"):
        call(MIXERS[name](), X.split(sizes))
