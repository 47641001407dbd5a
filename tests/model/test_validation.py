"""Outputs that are not what the family takes them for are refused. Their neighbours are not."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import infometric as im
from tests import oracle
from tests.zoo import Net, lin

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HETEROSCEDASTIC = im.families.HeteroscedasticGaussian()
LINKED = {
    "softmax": ("categorical", lambda h: h.softmax(-1)),
    "reshaped": ("categorical", lambda h: h.view(-1, 2, 2).softmax(1).transpose(1, 2).contiguous()),
    "clamped": ("categorical", lambda h: F.dropout(h.softmax(-1), training=False).clamp(0.1, 0.9) + 1e-8),
    "cut": ("categorical", lambda h: h.softmax(-1)[:, :3].double()),
    "ensemble": ("categorical", lambda h: torch.stack([h.softmax(-1), (2 * h).softmax(-1)]).mean(0)),
    "by_hand": ("categorical", lambda h: h.exp() / h.exp().sum(-1, keepdim=True)),
    "uniform": ("categorical", lambda h: (0 * h).softmax(-1)),
    "sigmoid_of_classes": ("categorical", torch.sigmoid),
    "sigmoid": ("bernoulli", lambda h: h[:, :1].sigmoid().squeeze(1)),
    "one_column": ("bernoulli", lambda h: h.softmax(-1)[:, 1]),
    "complement": ("bernoulli", lambda h: 1 - h.sigmoid()),
    "exp_of_log": ("bernoulli", lambda h: h.log_softmax(-1).exp()),
    "log_sigmoid": ("bernoulli", F.logsigmoid),
    "rate": ("poisson", torch.exp),
    "softplus": ("poisson", lambda h: 3 * F.softplus(h) + 1e-6),
    "evidence": ("categorical", lambda h: F.softplus(h) + 1),
    "unnormalised": ("categorical", torch.exp),
    "odds": ("bernoulli", torch.exp),
    "logistic_by_hand": ("bernoulli", lambda h: h.exp() / (1 + h.exp())),
    "tanh": ("bernoulli", lambda h: (h.tanh() + 1) / 2),
    "probit": ("bernoulli", torch.special.ndtr),
    "elu": ("poisson", lambda h: F.elu(h) + 1),
    "softplus_by_hand": ("poisson", lambda h: h.exp().log1p()),
    "shares_of_a_total": ("poisson", lambda h: 50 * h.softmax(-1)),
    "std": (HETEROSCEDASTIC, lambda h: torch.stack([h[:, 0], F.softplus(h[:, 1]) + 1e-3], -1)),
    "joined_std": (HETEROSCEDASTIC, lambda h: torch.cat([h[:, :1], h[:, 1:2].exp()], 1)),
    "gamma": (im.families.Gamma(), lambda h: F.softplus(h[:, :2])),
    "gamma_shape": (im.families.Gamma(), lambda h: torch.stack([h[:, 0].exp(), h[:, 1]], 1)),
    "floored": ("categorical", lambda h: h.softmax(-1).maximum(torch.tensor(0.2))),
    "top_classes": ("categorical", lambda h: h.softmax(-1).topk(2).values),
    "mixture": ("bernoulli", lambda h: h[:, None, :2].softmax(-1) @ h[:, 2:, None].sigmoid()),
    "noisy_or": ("bernoulli", lambda h: 1 - (1 - h.sigmoid()).prod(1)),
    "assigned": ("bernoulli", lambda h: assigned(h.sigmoid())),
    "hazard": ("bernoulli", lambda h: 1 - (-h.exp()).exp()),
    "root_of_variance": (HETEROSCEDASTIC, lambda h: torch.stack([h[:, 0], h[:, 1].exp().sqrt()], -1)),
    "head": ({"a": "gaussian", "b": "bernoulli"}, lambda h: {"a": h[:, 0], "b": h[:, 1].sigmoid()}),
}
SOUND = {
    "log_softmax": ("categorical", lambda h: h.log_softmax(-1)),
    "log_of_softmax": ("categorical", lambda h: (h.softmax(-1) + 1e-9).log()),
    "attention": ("categorical", lambda h: h.softmax(-1) * h.square().tanh()),
    "capped": ("categorical", lambda h: 30 * h.sigmoid()),
    "small_and_equal": ("categorical", lambda h: 0 * h + 0.25),
    "logit": ("bernoulli", lambda h: (h.sigmoid() / (1 - h.sigmoid())).log()),
    "log_odds": ("bernoulli", lambda h: F.logsigmoid(h - 9) - F.logsigmoid(9 - h)),
    "bounded_mean": ("gaussian", torch.sigmoid),
    "log_rate": ("poisson", lambda h: F.softplus(h).log()),
    "relu": ("categorical", lambda h: h.relu()),
    "temperature": ("categorical", lambda h: h[:, :1].exp() * torch.arange(1.0, 5)),
    "tanh_logits": ("bernoulli", lambda h: (h.square() + 1).tanh()),
    "positive_mean": (HETEROSCEDASTIC, lambda h: torch.stack([h[:, 0].exp(), h[:, 1]], -1)),
    "bounded_log_std": (HETEROSCEDASTIC, lambda h: torch.stack([h[:, 0], F.softplus(h[:, 1]) - 5], -1)),
    "large_log_std": (HETEROSCEDASTIC, lambda h: torch.stack([h[:, 0], F.softplus(h[:, 1] + 9) - 5], -1)),
    "small_logits": ("categorical", lambda h: h.sigmoid() @ torch.eye(4)),
    "known_std": (im.families.Gaussian(std=lambda batch: 2.0), torch.exp),
}


def assigned(values):
    output = torch.zeros(len(values), 5)
    output[:, 1:] = values
    return output


def after(function):
    return Net(lambda m, x: function(m.fc(x)), fc=lin())


@pytest.mark.parametrize("name", LINKED)
def test_an_output_that_has_been_through_its_link(name):
    family, function = LINKED[name]
    with pytest.raises(im.ModelError, match=r"(?s)output holds.*validate=False"):
        im.fisher(after(function), torch.randn(9, 4), family, batch_size=3)


def test_probabilities_are_logits_if_the_user_says_so():
    model, inputs = after(lambda h: h.softmax(-1)).double(), torch.randn(5, 4).double()
    info = im.fisher(model, inputs, im.families.Categorical(validate=False), estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


def test_probabilities_in_a_later_batch():
    model = after(lambda h: (h.softmax(-1) if len(h) == 1 else h).clone())
    with pytest.raises(im.ModelError, match="probabilities"):
        im.fisher(model, torch.randn(16, 4), "categorical", batch_size=3)


@pytest.mark.parametrize("name", SOUND)
def test_a_natural_parameter_is_accepted(name):
    family, function = SOUND[name]
    assert im.fisher(after(function), torch.randn(9, 4), family).examples == 9


def test_a_temperature_on_a_single_logit():
    model = nn.ParameterList([torch.tensor(0.5)])
    assert im.fisher(model, torch.ones(1, 1), "bernoulli", forward=lambda m, x: x * m[0].exp()).trace() > 0


MAPS = {
    "indices": lambda: torch.randint(3, (2, 4, 5)),
    "bytes_with_a_channel": lambda: torch.randint(3, (2, 1, 4, 5), dtype=torch.uint8),
    "finer": lambda: torch.randint(3, (2, 16, 20)),
    "one_hot": lambda: F.one_hot(torch.randint(3, (2, 4, 5)), 3).movedim(-1, 1).float(),
}


@pytest.mark.parametrize("name", MAPS)
def test_labels_show_that_the_classes_are_channels(name):
    model, data = nn.Conv2d(1, 3, 1), [(torch.randn(2, 1, 4, 5), MAPS[name]())]
    with pytest.raises(im.ShapeError, match=r"Categorical\(dim=1\)"):
        im.fisher(model, data, "categorical")
    assert not im.fisher(model, data, im.families.Categorical(dim=1)).notes


CHANNELS_FIRST = {
    "convolution": lambda m, x: m.conv(x),
    "log_of_softmax": lambda m, x: m.conv(x).softmax(1).log(),
    "upsampled": lambda m, x: F.interpolate(m.conv(x).relu(), scale_factor=2)[..., 1:-1],
    "residual": lambda m, x: x + m.conv(x),
    "flattened": lambda m, x: m.conv(x).flatten(2),
    "pooled_rows": lambda m, x: m.conv(x).mean(2),
    "ensemble": lambda m, x: torch.stack([m.conv(x), m.conv(-x)]).mean(0),
    "einsum": lambda m, x: torch.einsum("cd,bdhw->bchw", m.fc.weight, x),
    "for_cross_entropy": lambda m, x: m.fc(x[:, 0]).transpose(1, 2).contiguous(),
}
CLASSES_LAST = {
    "tokens": lambda m, x: m.fc(x[:, 0]),
    "pixels": lambda m, x: m.fc(m.conv(x).permute(0, 2, 3, 1)),
    "permuted": lambda m, x: m.conv(x).permute(0, 2, 3, 1),
    "patches": lambda m, x: m.conv(x).flatten(2).transpose(1, 2),
    "sequence_first": lambda m, x: m.fc(x[:, 0].transpose(0, 1)).transpose(0, 1),
    "weight_on_the_left": lambda m, x: (m.fc.weight @ m.conv(x).view(-1, 4).T).T.reshape(len(x), -1, 4),
    "pointer": lambda m, x: m.fc(x[:, 0]) @ m.conv(x)[:, 0].mT,
    "pooled_channels": lambda m, x: m.conv(x).mean(1),
    "two_logits": lambda m, x: torch.stack([-m.conv(x), m.conv(x)], -1),
    "einsum": lambda m, x: torch.einsum("bdhw,cd->bhwc", x, m.fc.weight),
    "heat_map": lambda m, x: m.conv(x)[:, :1].flatten(1),
}


def on_square_images(function):
    """A model whose sizes are all 4, so that only its graph tells the axes apart."""
    return Net(function, conv=nn.Conv2d(4, 4, 1), fc=lin(4, 4)), torch.randn(3, 4, 4, 4)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", CHANNELS_FIRST)
def test_the_last_layer_shows_that_the_classes_are_channels(name, batch_size):
    model, images = on_square_images(CHANNELS_FIRST[name])
    with pytest.raises(im.ShapeError, match=r"Categorical\(dim=1\)"):
        im.fisher(model, images, "categorical", batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", CLASSES_LAST)
def test_classes_on_the_last_axis_are_accepted(name, batch_size):
    assert im.fisher(*on_square_images(CLASSES_LAST[name]), "categorical", batch_size=batch_size).trace() > 0


def test_a_map_with_one_channel_has_no_classes():
    with pytest.raises(im.ShapeError, match="channels on axis 1"):
        im.fisher(nn.Conv2d(2, 1, 1), torch.randn(3, 2, 4, 4), "categorical")


def test_an_axis_that_the_user_names_is_believed():
    model, images = on_square_images(CHANNELS_FIRST["flattened"])
    model, images = model.double(), images.double()
    info = im.fisher(model, images, im.families.Categorical(dim=-1), estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, images).diagonal()) < 1e-9


def test_labels_show_that_the_classes_are_last():
    data = [(torch.randn(2, 5, 4), torch.randint(3, (2, 5)))]
    with pytest.raises(im.ShapeError, match=r"Categorical\(dim=2\)"):
        im.fisher(lin(4, 3), data, im.families.Categorical(dim=1))


def test_the_models_own_log_softmax_shows_the_axis():
    with pytest.raises(im.ShapeError, match=r"Categorical\(dim=1\)"):
        im.fisher(nn.Sequential(nn.Conv1d(1, 3, 1), nn.LogSoftmax(1)), torch.randn(2, 1, 5), "categorical")
    transcript = torch.randint(3, (2, 3))  # as long as the alphabet, by chance
    speech = nn.Sequential(lin(4, 3), nn.LogSoftmax(-1))
    assert not im.fisher(speech, [(torch.randn(2, 5, 4), transcript)], "categorical").notes


def test_a_hugging_face_segmenter():
    sizes = {"hidden_sizes": [4], "depths": [1], "num_attention_heads": [1], "decoder_hidden_size": 4}
    model = hf.SegformerForSemanticSegmentation(
        hf.SegformerConfig(**sizes, num_encoder_blocks=1, sr_ratios=[1], num_labels=3)
    )
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(3, (2, 16, 16))}
    with pytest.raises(im.ShapeError, match=r"Categorical\(dim=1\)"):
        im.fisher(model, [batch], "categorical")


@pytest.mark.parametrize(
    "link",
    [lambda z: 1 / (1 + (-z).exp()), lambda z: z.sigmoid().flip(1)],
)
def test_a_sigmoid_is_seen_however_it_is_written(link):
    with pytest.raises(im.ModelError, match="probabilities"):
        im.fisher(nn.Linear(3, 2), torch.randn(4, 3), "bernoulli", forward=lambda m, b: link(m(b)))
