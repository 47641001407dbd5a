"""Five tasks with varied architectures. Like those of tasks.py, they shaped the optimizer's defaults."""

import re
import sysconfig
from collections import Counter
from pathlib import Path

import torch
from matplotlib import cbook
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, sequence_loss, squared_error
from benchmarks.workloads import digits

PACKAGES = ["asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "urllib", "xml"]


def source(package):
    """The code of a package of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    return "\n".join(file.read_text("utf-8") for file in files)


def bag_of_words():
    """Which package four lines of code are from, by the tf-idf of 2,000 words: a wide layer."""
    passages, labels = [], []
    for label, package in enumerate(PACKAGES):
        lines = [line for line in source(package).splitlines() if line.strip()]
        starts = range(0, len(lines), 4)
        passages += [" ".join(lines[start : start + 4]) for start in starts]
        labels += [label] * len(starts)
    words = TfidfVectorizer(token_pattern="[a-z]{2,}", max_features=2000).fit_transform(passages)
    inputs = torch.tensor(words.toarray(), dtype=torch.float32)
    model = network(2000, 128, 64, len(PACKAGES))
    return Task(inputs, torch.tensor(labels), model, "categorical", functional.cross_entropy)


class RowReader(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.lstm = nn.LSTM(28, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        states, _ = self.lstm(images[:, 0])
        return self.head(states[:, -1])


def recurrent():
    """An LSTM reads an MNIST digit row by row."""
    return Task(*digits(), RowReader, "categorical", functional.cross_entropy, batch=64)


class Block(nn.Module):
    """A decoder layer as in Llama: RMS norms, a gated MLP, and no biases."""

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(2 * width, width, bias=False)

    def forward(self, states):
        projected = self.attention_in(self.attention_norm(states)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        gate, values = self.mlp_in(self.mlp_norm(states)).chunk(2, 2)
        return states + self.mlp_out(functional.silu(gate) * values)


class Decoder(nn.Module):
    def __init__(self, words=256, length=24, width=48):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(length, width)
        self.layers = nn.Sequential(Block(width), Block(width), nn.RMSNorm(width))
        self.head = nn.Linear(width, words, bias=False)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.layers(self.words(tokens) + self.places(places)))


def code(length=25):
    """A two-layer transformer predicts the next token of Python code. Rare tokens count as one."""
    words = re.findall(r"\w+|\S|\n", "\n".join(map(source, PACKAGES)))
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(255), 1)}
    tokens = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, length, length)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    return Task(inputs, targets, Decoder, "categorical", sequence_loss, options=MEAN, batch=16, most_held=500)


class Denoiser(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
        for _ in range(2):
            layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        self.noise = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, images):
        return images - self.noise(images)


def denoising(side=8):
    """A convolutional network with batch norm removes noise from patches of two photographs."""
    photographs = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images]) / 255
    patches = photographs.unfold(1, side, side).unfold(2, side, side).flatten(0, 2) - 0.5
    noisy = patches + 0.1 * torch.randn(patches.shape, generator=generator())
    return Task(noisy, patches, Denoiser, "gaussian", squared_error, options=MEAN, batch=32)


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, states):
        return states + super().forward(states)


def terrain():
    """A residual MLP fills a hole of 4 x 4 in an elevation map, from its surroundings."""

    def model():
        return nn.Sequential(nn.Linear(84, 96), Residual(96), Residual(96), nn.Linear(96, 16))

    heights = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"], dtype=torch.float32)
    patches = heights.unfold(0, 10, 2).unfold(1, 10, 2).flatten(0, 1)
    hole = functional.pad(torch.ones(4, 4, dtype=torch.bool), [3] * 4)
    patches = patches - patches[:, ~hole].mean(1)[:, None, None]
    patches = patches / patches.std()
    return Task(patches[:, ~hole], patches[:, hole], model, "gaussian", squared_error, options=MEAN)


TASKS = [bag_of_words, recurrent, code, denoising, terrain]
