"""Five tasks on 1-D and 2-D signals. Like those of tasks.py, they shaped the optimizer's defaults."""

import re
from pathlib import Path

import sklearn
import torch
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator


def spectra(count=20_000, channels=2048, compounds=24, shifts=15):
    """An MLP with batch norm tells the compounds in a mixture, from 2,048 spectral channels: a wide layer."""

    def model():
        first = nn.Linear(channels, 96), nn.BatchNorm1d(96), nn.SiLU()
        second = nn.Linear(96, 96), nn.BatchNorm1d(96), nn.SiLU()
        return nn.Sequential(*first, *second, nn.Linear(96, compounds))

    random = generator()
    axis = torch.linspace(0, 1, channels)
    centres, widths, heights = torch.rand(3, compounds, 6, 1, generator=random)
    pure = (heights / (1 + ((axis - centres) / (0.002 + 0.01 * widths)).square())).sum(1)
    present = (torch.rand(count, compounds, generator=random) < 0.2).float()
    amounts = present * torch.randn(count, compounds, generator=random).mul(0.7).exp()
    groups = enumerate(amounts.chunk(shifts))  # each from an instrument with its own calibration
    signals = torch.cat([group @ pure.roll(2 * shift, 1) for shift, group in groups])
    signals += torch.rand(count, 3, generator=random) @ torch.vander(axis, 3).T
    signals += 0.5 * torch.randn(signals.shape, generator=random)
    inputs = (signals - signals.mean(0)) / signals.std()
    loss = functional.binary_cross_entropy_with_logits
    return Task(inputs, present, model, "bernoulli", loss, options=MEAN, most_held=1000)


class Tagger(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.letters = nn.Embedding(26, 24)
        self.lstm = nn.LSTM(24, width, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(2 * width, 1))

    def forward(self, letters):
        states, _ = self.lstm(self.letters(letters))
        return self.head(states)


def word_breaks(length=24):
    """A bidirectional LSTM puts the spaces back into the prose of scikit-learn's docstrings."""
    files = sorted(Path(sklearn.__file__).parent.rglob("*.py"))
    docstrings = [text for file in files for text in file.read_text("utf-8").split('"""')[1::2]]
    lines = dict.fromkeys(line.strip().lower() for text in docstrings for line in text.splitlines())
    prose = " ".join(line for line in lines if re.fullmatch(r"[a-z ,.]{30,}", line))
    words = re.findall("[a-z]+", prose)
    letters = torch.tensor([ord(letter) - ord("a") for word in words for letter in word])
    starts = torch.tensor([float(place == 0) for word in words for place in range(len(word))])
    inputs, targets = letters.unfold(0, length, length), starts.unfold(0, length, length)[..., None]
    loss = functional.binary_cross_entropy_with_logits
    return Task(inputs, targets, Tagger, "bernoulli", loss, options=MEAN, batch=32, most_held=1000)


class VisionTransformer(nn.Module):
    def __init__(self, classes=24, width=40):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, stride=4)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(0.02 * torch.randn(1, 17, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2)]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images):
        patches = self.patches(images).flatten(2).mT
        states = torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.places
        return self.head(self.layers(states)[:, 0])


def textures(count=20_000, side=16):
    """A vision transformer tells a noisy texture's grain: one of eight directions and three scales."""
    random = generator()
    radii, angles = torch.cartesian_prod(torch.tensor([0.14, 0.24, 0.34]), torch.arange(8) * torch.pi / 8).T
    frequencies = torch.fft.fftfreq(side)
    plane, peaks = torch.complex(frequencies, frequencies[:, None]), torch.polar(radii, angles)
    filters = (-((plane - peaks[:, None, None]).abs() / 0.1).square()).exp()
    labels = torch.randint(len(filters), (count,), generator=random)
    white, noise = torch.randn(2, count, side, side, generator=random)
    images = torch.fft.ifft2(torch.fft.fft2(white) * filters[labels]).real
    images = images / images.std() + 0.5 * noise
    loss = functional.cross_entropy
    return Task(images[:, None], labels, VisionTransformer, "categorical", loss, batch=32, most_held=1000)


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()

        def block(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()

        self.encoder = nn.Sequential(*block(1, width))
        middle = *block(width, 2 * width), *block(2 * width, 2 * width)
        self.coarse = nn.Sequential(nn.MaxPool2d(2), *middle, nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.decoder = nn.Sequential(*block(2 * width, width), nn.Conv2d(width, 1, 1))

    def forward(self, images):
        fine = self.encoder(images)
        return self.decoder(torch.cat([fine, self.coarse(fine)], 1))


def segmentation(count=10_000, side=16):
    """A U-Net marks the pixels of two discs in a noisy image, and not those of two squares."""
    random = generator()
    rows, columns, sizes, shades = torch.rand(4, count, 4, 1, 1, generator=random)
    axis = torch.linspace(0, 1, side)
    down, across = (axis[:, None] - rows).abs(), (axis - columns).abs()
    round_ = torch.tensor([True, True, False, False])[:, None, None]
    shapes = torch.where(round_, down.hypot(across), 1.13 * down.maximum(across)) < 0.12 + 0.12 * sizes
    images = (shapes * (0.5 + shades)).sum(1, keepdim=True)
    images += 0.15 * torch.randn(images.shape, generator=random)
    masks = (shapes & round_).any(1, keepdim=True).float()
    loss = functional.binary_cross_entropy_with_logits
    return Task(images, masks, UNet, "bernoulli", loss, options=MEAN, batch=16, most_held=300)


class TemporalNetwork(nn.Module):
    """Residual, causal convolutions whose dilation doubles."""

    def __init__(self, horizon=7, width=24):
        super().__init__()
        self.embed = nn.Conv1d(1, width, 1)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, dilation=2**depth) for depth in range(4))
        self.head = nn.Linear(width, horizon)

    def forward(self, sales):
        states = self.embed(sales.log1p()[:, None])
        for layer in self.layers:
            update = layer(functional.gelu(states))
            states = states[..., -update.shape[2] :] + update
        return self.head(states[..., -1])


def demand(count=20_000, past=31, horizon=7):
    """A temporal convolutional network forecasts a week's daily sales, with a level, a trend and a cycle."""

    def deviance(log_rates, sales):
        return 2 * (log_rates.exp() - sales * log_rates + sales.xlogy(sales) - sales).mean()

    def loss(log_rates, sales):
        return functional.poisson_nll_loss(log_rates, sales)

    random = generator()
    days = torch.arange(past + horizon)
    level, trend = torch.randn(2, count, 1, generator=random)
    cycle = torch.randn(count, 7, generator=random)[:, days % 7]
    drift = torch.randn(count, len(days), generator=random).cumsum(1)
    log_rates = 1.5 + 0.7 * level + 0.01 * trend * days + 0.4 * cycle + 0.02 * drift
    inputs, targets = torch.poisson(log_rates.exp(), generator=random).split([past, horizon], 1)
    return Task(inputs, targets, TemporalNetwork, "poisson", loss, deviance, options=MEAN, batch=64)


TASKS = [spectra, word_breaks, textures, segmentation, demand]
