"""Five tasks on molecules, rivers, code and images. They shaped the optimizer's step on a wide layer."""

import inspect
from pathlib import Path

import torch
from pygments.lexers import PythonLexer
from sklearn import datasets
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, sequence_loss, squared_error, standard
from benchmarks.workloads import digits


def fingerprints(count=20_000, bits=2048, fragments=400, assays=6):
    """An MLP predicts a molecule's activity in six assays, from a fingerprint of 2,048 bits: a wide layer."""

    def model():
        layers = nn.Linear(bits, 128), nn.ReLU(), nn.Dropout(0.1)
        return nn.Sequential(*layers, *network(128, 64, assays)())

    random = generator()
    popularity = 1 / (torch.arange(fragments) + 10)
    parts = torch.multinomial(popularity.expand(count, -1), 6, generator=random)
    own = torch.randint(bits, (fragments, 6), generator=random)[parts].flatten(1)
    junctions = torch.randint(bits, (fragments, fragments), generator=random)[parts[:, :-1], parts[:, 1:]]
    inputs = torch.zeros(count, bits).scatter_(1, torch.cat([own, junctions], 1), 1.0)
    properties = torch.randn(fragments, 8, generator=random)[parts].mean(1)
    fits = (-(properties - 0.3 * torch.randn(8, generator=random)).square() / 0.5).exp()
    activities = torch.cat([properties, 2 * fits], 1) @ torch.randn(16, assays, generator=random)
    targets = standard(activities.numpy()) + 0.3 * torch.randn(count, assays, generator=random)
    return Task(inputs, targets, model, "gaussian", squared_error, options=MEAN, batch=64)


class Catchment(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.lstm = nn.LSTM(5, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 1))

    def forward(self, days):
        states, _ = self.lstm(days)
        return self.head(states[:, -1])


def runoff(count=20_000, days=40):
    """An LSTM predicts a river's flow from the weather and the basin's traits. Snow and soil hold water."""
    random = generator()
    capacity, drainage, seepage, climate = torch.rand(4, count, generator=random)
    storms, warmth = torch.randn(2, days, count, generator=random)
    rain = 8 * storms.relu() ** 1.5
    temperature = 20 * climate - 3 + warmth.cumsum(0)
    snow, soil, river = torch.zeros(3, count)
    for fallen, degrees in zip(rain, temperature, strict=True):
        snow = snow + fallen * (degrees < 0)
        melt = snow.minimum(3 * degrees.relu())
        water, wetness = fallen * (degrees >= 0) + melt, (soil / (30 + 100 * capacity)).clamp(0, 1)
        quick, slow = water * wetness.square(), 0.03 * seepage * soil
        snow, soil = snow - melt, soil + water - quick - slow - 0.15 * degrees.relu() * wetness
        river = river.lerp(quick + slow, 0.1 + 0.5 * drainage)
    gauged = rain * (0.2 * torch.randn(days, count, generator=random)).exp()
    series = torch.stack(torch.broadcast_tensors(gauged, temperature, capacity, drainage, seepage), 2)
    inputs = ((series - series.mean((0, 1))) / series.std((0, 1))).transpose(0, 1).contiguous()
    targets = standard(river.sqrt()[:, None].numpy())
    return Task(inputs, targets, Catchment, "gaussian", squared_error, batch=64, most_held=4000)


class Highlighter(nn.Module):
    def __init__(self, kinds, length, width=48):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, width), nn.Embedding(length, width)
        layers = [
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        ]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, kinds))

    def forward(self, letters):
        places = torch.arange(letters.shape[1]).expand_as(letters)
        return self.layers(self.letters(letters) + self.places(places))


def highlighting(length=24):
    """A transformer colours each character at the start of a line of Python, as Pygments would."""
    files = sorted(Path(inspect.__file__).parent.glob("[a-l]*.py"))
    lines, kinds = [[]], {}
    for file in files:
        for kind, text in PythonLexer().get_tokens(file.read_text("utf-8")):
            label = kinds.setdefault(kind[:2], len(kinds))
            for letter in text:
                if letter == "\n":
                    lines.append([])
                elif lines[-1] or letter != " ":
                    lines[-1].append((min(ord(letter), 127), label))
    starts = torch.tensor(sorted({tuple(line[:length]) for line in lines if len(line) >= length}))

    def model():
        return Highlighter(len(kinds), length)

    inputs, labels = starts.unbind(2)
    return Task(inputs, labels, model, "categorical", sequence_loss, options=MEAN, batch=16, most_held=1000)


class BasicBlock(nn.Module):
    """A block of a ResNet that halves the image."""

    def __init__(self, narrow, wide):
        super().__init__()
        first = nn.Conv2d(narrow, wide, 3, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU()
        self.branch = nn.Sequential(*first, nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide))
        self.shortcut = nn.Conv2d(narrow, wide, 1, 2)

    def forward(self, images):
        return (self.branch(images) + self.shortcut(images)).relu()


def blended_digits(side=14):
    """As in MNIST-M, a ResNet reads a digit that is blended into a patch of a colour photograph."""

    def model():
        stem = nn.Conv2d(3, 12, 3, padding=1), nn.ReLU()
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
        return nn.Sequential(*stem, BasicBlock(12, 16), BasicBlock(16, 32), *head)

    images, labels = digits()
    pictures = torch.stack([torch.tensor(picture) for picture in datasets.load_sample_images().images]) / 255
    patches = pictures.unfold(1, side, 9).unfold(2, side, 9).flatten(0, 2)
    backgrounds = patches[torch.randperm(len(patches), generator=generator())[: len(images)]]
    blends = (backgrounds - functional.adaptive_avg_pool2d(images, side)).abs()
    inputs = (blends - blends.mean()) / blends.std()
    return Task(inputs, labels, model, "categorical", functional.cross_entropy, batch=32)


class SchNet(nn.Module):
    """Atoms exchange messages through filters of their distances. The energy is a sum over the atoms."""

    def __init__(self, width=32, bases=16):
        super().__init__()
        self.elements = nn.Embedding(3, width)
        self.filters = nn.ModuleList(network(bases, width, width, activation=nn.SiLU)() for _ in range(2))
        self.updates = nn.ModuleList(network(width, width, width, activation=nn.SiLU)() for _ in range(2))
        self.head = network(width, width // 2, 1, activation=nn.SiLU)()
        self.register_buffer("centres", torch.linspace(0.5, 3, bases))

    def forward(self, atoms):
        states, places = self.elements(atoms[..., 0].long()), atoms[..., 1:]
        distances = (places[:, None] - places[:, :, None]).norm(dim=3, keepdim=True)
        bases = (-18 * (distances - self.centres).square().clamp(max=1)).exp()
        for weights, update in zip(self.filters, self.updates, strict=True):
            states = states + update((weights(bases) * (distances > 0) * states[:, None]).sum(2))
        return self.head(states).sum(1)


def clusters(count=20_000):
    """A SchNet gives the energy of eight atoms of three metals, under Gupta's many-body potential."""
    random = generator()
    corners = torch.cartesian_prod(*3 * [torch.tensor([0.0, 1.1])])
    places = corners + 0.4 * (torch.rand(count, 8, 3, generator=random) - 0.5)
    elements = torch.randint(3, (count, 8), generator=random)
    radii, strengths = torch.tensor([[0.46, 0.5, 0.54], [1.2, 0.9, 1.0]])[:, elements]
    strains = torch.cdist(places, places) / (radii[:, None] + radii[..., None]) - 1
    bonds = strengths[:, None] * strengths[..., None] * (1 - torch.eye(8))
    energies = 0.1 * (bonds * (-9 * strains).exp()).sum(2) - (bonds * (-5 * strains).exp()).sum(2).sqrt()
    targets = standard(energies.sum(1, keepdim=True).numpy()) + 0.15 * torch.randn(count, 1, generator=random)
    inputs = torch.cat([elements[..., None], places], 2)
    return Task(inputs, targets, SchNet, "gaussian", squared_error, batch=32, most_held=4000)


TASKS = [fingerprints, runoff, highlighting, blended_digits, clusters]
