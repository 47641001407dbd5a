"""Five tasks on cells, words, traffic, photographs and search results. They shaped the defaults too."""

import re
from collections import Counter
from importlib.resources import files

import torch
from matplotlib import cbook, image
from sklearn import datasets
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, sequence_loss, squared_error, standard


def cell_types(count=20_000, genes=2000, lineages=4, types=16, programs=24):
    """An MLP with layer norm tells a cell's type, from the RNA counts of 2,000 genes: a wide layer."""

    def model():
        first = nn.Linear(genes, 96), nn.LayerNorm(96), nn.SiLU(), nn.Dropout(0.1)
        return nn.Sequential(*first, nn.Linear(96, 96), nn.LayerNorm(96), nn.SiLU(), nn.Linear(96, types))

    random = generator()
    labels = torch.multinomial(1 / (torch.arange(types) + 3), count, replacement=True, generator=random)
    centres = torch.randn(lineages, programs, generator=random).repeat(types // lineages, 1)
    centres += 0.6 * torch.randn(types, programs, generator=random)
    states = centres[labels] + torch.randn(count, programs, generator=random)
    used = torch.rand(programs, genes, generator=random) < 0.1
    loadings = 0.4 * used * torch.randn(programs, genes, generator=random)
    shares = torch.addmm(torch.randn(genes, generator=random), states, loadings).softmax(1)
    depths = 1500 * (0.5 * torch.randn(count, 1, generator=random)).exp()
    counts = torch.poisson(shares.mul_(depths), generator=random)
    inputs = counts.mul_(1500 / counts.sum(1, keepdim=True)).log1p_()
    return Task(inputs, labels, model, "categorical", functional.cross_entropy, batch=64, most_held=4000)


class WordModel(nn.Module):
    def __init__(self, words=600, width=64):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, words))

    def forward(self, tokens):
        states, _ = self.gru(self.words(tokens))
        return self.head(states)


def next_word(words=600, length=13):
    """A GRU predicts the next word of statsmodels' docstrings. Rare words count as one."""
    sources = [file.read_text("utf-8") for file in sorted(files("statsmodels").rglob("*.py"))]
    docstrings = [text for source in sources for text in source.split('"""')[1::2]]
    lines = dict.fromkeys(line.strip() for text in docstrings for line in text.lower().splitlines())
    text = re.findall(r"[a-z]+|[.,:]", " ".join(lines))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(text).most_common(words - 1), 1)}
    tokens = torch.tensor([ranks.get(word, 0) for word in text]).unfold(0, length, length)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    return Task(
        inputs, targets, WordModel, "categorical", sequence_loss, options=MEAN, batch=32, most_held=1000
    )


class PatchForecaster(nn.Module):
    """As in PatchTST: each series is scaled by itself, and cut into patches that are the tokens."""

    def __init__(self, past=96, horizon=24, patch=8, width=40):
        super().__init__()
        self.patch, self.embedding = patch, nn.Linear(patch, width)
        self.places = nn.Parameter(0.02 * torch.randn(past // patch, width))
        layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True) for _ in range(2)]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(past // patch * width, horizon))

    def forward(self, series):
        mean, spread = series.mean(1, keepdim=True), series.std(1, keepdim=True)
        patches = ((series - mean) / spread).unflatten(1, (-1, self.patch))
        return mean + spread * self.layers(self.embedding(patches) + self.places)


def traffic(count=30_000, past=96, horizon=24):
    """A transformer forecasts a day of a road's hourly traffic, with two rush hours and quiet weekends."""
    random = generator()
    hours = torch.randint(168, (count, 1), generator=random) + torch.arange(past + horizon)

    def peak(hour, width):
        height, delay = torch.rand(2, count, 1, generator=random)
        return (0.5 + height) * (-((hours % 24 - hour - 2 * delay) / width).square()).exp()

    working = hours % 168 < 120
    usual = 0.2 + 0.5 * peak(12, 6) + torch.where(working, peak(7, 1.5) + peak(16, 2), 0.4 * peak(13, 3))
    drift, noise = torch.randn(2, *hours.shape, generator=random)
    flows = usual * (0.02 * drift.cumsum(1) + 0.1 * noise).exp()
    inputs, targets = ((flows - flows.mean()) / flows.std()).split([past, horizon], 1)
    return Task(inputs, targets, PatchForecaster, "gaussian", squared_error, options=MEAN, batch=32)


class Upscaler(nn.Module):
    """As in ESPCN: convolutions at the low resolution, then a pixel shuffle. It corrects a plain resize."""

    def __init__(self, width=24):
        super().__init__()
        first = nn.Conv2d(3, width, 5, padding=2), nn.PReLU(width)
        second = nn.Conv2d(width, width, 3, padding=1), nn.PReLU(width)
        self.layers = nn.Sequential(*first, *second, nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, images):
        return functional.interpolate(images, scale_factor=2) + self.layers(images)


def upscaling(side=12):
    """A convolutional network doubles the resolution of patches of three colour photographs."""
    portrait = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    pictures = map(torch.tensor, [*datasets.load_sample_images().images, portrait])
    tiles = [picture.unfold(0, side, side).unfold(1, side, side).flatten(0, 1) for picture in pictures]
    patches = torch.cat(tiles).float()
    sharp = (patches - patches.mean()) / patches.std()
    blurred = functional.avg_pool2d(sharp, 2)
    return Task(blurred, sharp, Upscaler, "gaussian", squared_error, options=MEAN, batch=32)


class CrossRanker(nn.Module):
    """As in DCN-V2: layers that multiply the features by a map of their state, then an MLP."""

    def __init__(self, features=32):
        super().__init__()
        self.crosses = nn.ModuleList(nn.Linear(features, features) for _ in range(2))
        self.head = network(features, 64, 32, 1)()

    def forward(self, documents):
        states = documents
        for cross in self.crosses:
            states = states + documents * cross(states)
        return self.head(states)[..., 0]


def ranking(count=50_000, documents=8, features=32, rules=60):
    """A ranker tells which of eight search results is chosen. Relevance is a sum of rules with thresholds."""
    random = generator()
    traits = torch.randn(count, documents, 12, generator=random)
    traits += 0.7 * torch.randn(count, 1, 12, generator=random)  # what a query's results share
    signals = traits @ torch.randn(12, features, generator=random) / 4
    signals += 0.3 * torch.randn(signals.shape, generator=random)
    relevance = torch.zeros(count, documents)
    for pair in torch.randint(features, (rules, 2), generator=random):
        thresholds, weight = (0.7 * torch.randn(3, generator=random)).split([2, 1])
        relevance += 1.5 * weight * (signals[..., pair] > thresholds).all(2)
    chosen = torch.multinomial(relevance.softmax(1), 1, generator=random)[:, 0]
    inputs = standard(functional.softplus(2 * signals).flatten(0, 1).numpy()).view_as(signals)
    return Task(inputs, chosen, CrossRanker, "categorical", functional.cross_entropy, most_held=5000)


TASKS = [cell_types, next_word, traffic, upscaling, ranking]
