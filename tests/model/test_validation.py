"""Outputs that are not what the family takes them for get a warning and a note. Their neighbours get none."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import infometric as im
from tests.zoo import Net, lin

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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
}


def after(function):
    return Net(lambda m, x: function(m.fc(x)), fc=lin())


@pytest.mark.parametrize("name", LINKED)
def test_an_output_that_has_been_through_its_link(name):
    family, function = LINKED[name]
    with pytest.warns(UserWarning, match="output looks like") as caught:
        info = im.fisher(after(function), torch.randn(9, 4), family, batch_size=3)
    assert info.notes == tuple(str(warning.message) for warning in caught)
    assert len(caught) == 1


@pytest.mark.parametrize("name", SOUND)
def test_a_natural_parameter_gets_no_warning(name):
    family, function = SOUND[name]
    assert not im.fisher(after(function), torch.randn(9, 4), family).notes


MAPS = {
    "indices": lambda: torch.randint(3, (2, 4, 5)),
    "bytes_with_a_channel": lambda: torch.randint(3, (2, 1, 4, 5), dtype=torch.uint8),
    "finer": lambda: torch.randint(3, (2, 16, 20)),
    "one_hot": lambda: F.one_hot(torch.randint(3, (2, 4, 5)), 3).movedim(-1, 1).float(),
}


@pytest.mark.parametrize("name", MAPS)
def test_labels_show_that_the_classes_are_channels(name):
    model, data = nn.Conv2d(1, 3, 1), [(torch.randn(2, 1, 4, 5), MAPS[name]())]
    with pytest.warns(UserWarning, match=r"Categorical\(dim=1\)"):
        assert im.fisher(model, data, "categorical").notes
    assert not im.fisher(model, data, im.families.Categorical(dim=1)).notes


def test_labels_show_that_the_classes_are_last():
    data = [(torch.randn(2, 5, 4), torch.randint(3, (2, 5)))]
    with pytest.warns(UserWarning, match=r"Categorical\(dim=2\)"):
        im.fisher(lin(4, 3), data, im.families.Categorical(dim=1))


def test_the_models_own_log_softmax_shows_the_axis():
    with pytest.warns(UserWarning, match=r"Categorical\(dim=1\)"):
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
    with pytest.warns(UserWarning, match=r"Categorical\(dim=1\)"):
        im.fisher(model, [batch], "categorical")


@pytest.mark.parametrize(
    "link",
    [lambda z: 1 / (1 + (-z).exp()), lambda z: z.sigmoid().flip(1)],
)
def test_a_sigmoid_is_seen_however_it_is_written(link):
    with pytest.warns(im.InputWarning, match="probabilities"):
        im.fisher(nn.Linear(3, 2), torch.randn(4, 3), "bernoulli", forward=lambda m, b: link(m(b)))
