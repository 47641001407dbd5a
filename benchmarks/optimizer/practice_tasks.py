"""Five small versions of models that are used in practice. They shaped the optimizer's budget."""

import re
import string
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import scipy
import torch
from matplotlib import cbook
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, sequence_loss, squared_error

END, START = 0, 27


def arm_pose(count=20_000, side=32, links=3):
    """A convolutional network finds a robot arm's joints. Its dense head has 2,048 inputs: a wide layer."""

    def model():
        first = nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()
        second = nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()
        head = nn.Linear(32 * (side // 4) ** 2, 96), nn.ReLU(), nn.Linear(96, 2 * links)
        return nn.Sequential(*first, *second, nn.Flatten(), *head)

    random = generator()
    turns = torch.rand(links, count, 1, 1, generator=random) - 0.5
    angles = (turns * torch.tensor([2 * torch.pi, 4, 4]).view(-1, 1, 1, 1)).cumsum(0)
    bones = torch.polar(torch.tensor(0.32), angles)
    joints = bones.cumsum(0)
    axis = torch.linspace(-1, 1, side)
    pixels = torch.complex(axis, axis[:, None])
    images = torch.zeros(count, side, side)
    for bone, joint in zip(bones, joints, strict=True):
        along = ((joint - pixels) / bone).real.clamp(0, 1)
        images = images.maximum((joint - along * bone - pixels).abs().lt(0.07))
    images += 0.4 * torch.randn(images.shape, generator=random)
    places = torch.view_as_real(joints.flatten(1).T).flatten(1)
    targets = places / places.std()
    return Task(images[:, None], targets, model, "gaussian", squared_error, options=MEAN, batch=32)


class Basecaller(nn.Module):
    """As in Bonito: strided convolutions, then LSTMs that read in turn backwards and forwards."""

    def __init__(self, width=48):
        super().__init__()
        first = nn.Conv1d(1, 8, 5, padding=2), nn.SiLU()
        self.stem = nn.Sequential(*first, nn.Conv1d(8, width, 5, stride=2, padding=2), nn.SiLU())
        self.lstms = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.head = nn.Linear(width, 4)

    def forward(self, currents):
        states = self.stem(currents[:, None]).mT
        for lstm in self.lstms:
            states, _ = lstm(states.flip(1))
        return self.head(states)


def basecalling(count=20_000, length=48):
    """LSTMs name the base in a nanopore. The current depends on three bases, which advance at random."""
    random = generator()
    strands = torch.randint(4, (count, length + 3), generator=random)
    places = (torch.rand(count, length, generator=random) < 0.2).cumsum(1)
    before, base, after = (strands.gather(1, places + offset) for offset in range(3))
    effects = torch.tensor([-1.3, -0.4, 0.4, 1.3])
    interactions = 0.2 * torch.randn(4, 4, 4, generator=random)
    currents = (
        0.4 * effects[before] + effects[base] - 0.3 * effects[after] + interactions[before, base, after]
    )
    currents += 0.2 * torch.randn(currents.shape, generator=random)
    labels = base[:, ::2]
    return Task(
        currents, labels, Basecaller, "categorical", sequence_loss, options=MEAN, batch=32, most_held=1000
    )


class Speller(nn.Module):
    """An encoder and a decoder with cross-attention. It reads the typed word and the right one so far."""

    def __init__(self, length=10, width=48):
        super().__init__()
        self.letters = nn.Embedding(START + 1, width)
        self.places = nn.Embedding(length, width)
        self.transformer = nn.Transformer(width, 4, 1, 1, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, START)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, pairs):
        places = torch.arange(pairs.shape[2], device=pairs.device)
        typed, written = (self.letters(pairs) + self.places(places)).unbind(1)
        return self.head(self.transformer(typed, written, tgt_mask=self.mask, tgt_is_causal=True))


def mistype(word, random):
    """The word with a letter dropped, added or replaced, or with two swapped."""
    place = random.randrange(len(word) - 1)
    first, second = word[place : place + 2]
    stray = random.choice(string.ascii_lowercase)
    slip = random.choice([second, first + stray + second, stray + second, second + first])
    return word[:place] + slip + word[place + 2 :]


def spelling(count=50_000, length=10):
    """An encoder-decoder transformer corrects a typing error in one of 3,000 words of SciPy's source."""

    def encode(words):
        rows = [[ord(letter) - 96 for letter in word] + [END] * (length - len(word)) for word in words]
        return torch.tensor(rows)

    files = sorted(Path(scipy.__file__).parent.glob("*/*.py"))
    found = Counter(word for file in files for word in re.findall(r" ([a-z]{5,9}) ", file.read_text("utf-8")))
    random = Random(0)
    words = random.choices([word for word, _ in found.most_common(3000)], k=count)
    typed, right = encode(mistype(word, random) for word in words), encode(words)
    pairs = torch.stack([typed, functional.pad(right[:, :-1], (1, 0), value=START)], 1)
    return Task(pairs, right, Speller, "categorical", sequence_loss, options=MEAN, batch=32, most_held=1000)


class ModulatedBlock(nn.Module):
    """A residual MLP whose norm takes its scale and shift from a condition."""

    def __init__(self, width):
        super().__init__()
        self.modulation = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, states, condition):
        scale, shift = self.modulation(condition).chunk(2, 1)
        return states + self.mlp(functional.layer_norm(states, states.shape[1:]) * (1 + scale) + shift)


class NoisePredictor(nn.Module):
    def __init__(self, pixels=36, width=96):
        super().__init__()
        self.embed = nn.Linear(pixels, width)
        self.time = nn.Sequential(nn.Linear(16, width), nn.SiLU())
        self.blocks = nn.ModuleList(ModulatedBlock(width) for _ in range(3))
        self.head = nn.Linear(width, pixels)
        self.register_buffer("frequencies", torch.logspace(0, 2, 8))

    def forward(self, inputs):
        angles = inputs[:, :1] * self.frequencies
        condition = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        states = self.embed(inputs[:, 1:])
        for block in self.blocks:
            states = block(states, condition)
        return self.head(states)


def diffusion(count=200_000, side=6):
    """A diffusion model of patches of an MRI slice predicts the noise, on a cosine schedule."""
    with cbook.get_sample_data("s1045.ima.gz") as file:
        scan = torch.tensor(np.frombuffer(file.read(), ">u2").astype("float32")).view(256, 256)
    patches = scan.unfold(0, side, 1).unfold(1, side, 1).reshape(-1, side * side)
    patches = patches[patches.all(1)]  # within the head
    patches = (patches - patches.mean()) / patches.std()
    random = generator()
    clean = patches[torch.randint(len(patches), (count,), generator=random)]
    times = torch.rand(count, 1, generator=random)
    noise = torch.randn(clean.shape, generator=random)
    noisy = (times * torch.pi / 2).cos() * clean + (times * torch.pi / 2).sin() * noise
    inputs = torch.cat([times, noisy], 1)
    return Task(inputs, noise, NoisePredictor, "gaussian", squared_error, options=MEAN)


class PointNet(nn.Module):
    def __init__(self, classes=9, width=64):
        super().__init__()

        def block(inputs, outputs):
            return nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()

        self.points = nn.Sequential(*block(3, width // 2), *block(width // 2, width), *block(width, width))
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes))

    def forward(self, clouds):
        return self.head(self.points(clouds).amax(2))


def point_clouds(count=20_000, points=48):
    """A PointNet tells nine solids apart, such as cube, cylinder and ball: stretched, turned and jittered."""

    def norm(first, second, power):
        return (first.abs() ** power + second.abs() ** power) ** (1 / power)

    random = generator()
    powers = torch.tensor([1.0, 2.0, 8.0])
    solids = torch.cartesian_prod(powers, powers)
    labels = torch.randint(len(solids), (count,), generator=random)
    section, profile = solids[labels].T[..., None]
    x, y, z = rays = torch.randn(3, count, points, generator=random)
    stretches = 0.7 + 0.6 * torch.rand(3, count, 1, generator=random)
    x, y, z = stretches * rays / norm(norm(x, y, section), z, profile)
    angles = 2 * torch.pi * torch.rand(count, 1, generator=random)
    clouds = torch.stack([x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos(), z], 1)
    clouds += 0.04 * torch.randn(clouds.shape, generator=random)
    return Task(clouds, labels, PointNet, "categorical", functional.cross_entropy, batch=32, most_held=1000)


TASKS = [arm_pose, basecalling, spelling, diffusion, point_clouds]
