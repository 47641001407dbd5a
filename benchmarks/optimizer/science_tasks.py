"""Five tasks from science and engineering. Like those of tasks.py, they shaped the optimizer's defaults."""

from pathlib import Path

import matplotlib
import torch
from fontTools.ttLib import TTFont
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, sequence_loss, squared_error

FONTS = ["DejaVuSans", "DejaVuSerif-Italic", "STIXGeneral"]


def genotypes(count=20_000, variants=1800, waves=16):
    """As in Locator, a deep MLP tells where an animal is from, by 1,800 genetic variants: a wide layer."""

    def model():
        trunk = network(variants, 96, 96, 96, activation=nn.ELU)()
        return nn.Sequential(*trunk, nn.ELU(), nn.Dropout(0.25), *network(96, 96, 2, activation=nn.ELU)())

    random = generator()
    places = 12**0.5 * (torch.rand(count, 2, generator=random) - 0.5)
    angles = places @ torch.randn(2, waves, generator=random)
    clines = torch.cat([angles.sin(), angles.cos()], 1) @ torch.randn(2 * waves, variants, generator=random)
    frequencies = (0.05 * clines + torch.randn(variants, generator=random) - 1).sigmoid()
    copies = sum(torch.bernoulli(frequencies, generator=random) for _ in range(2))
    inputs = (copies - copies.mean(0)) / copies.std(0)
    return Task(inputs, places, model, "gaussian", squared_error, options=MEAN, batch=64)


class SpikeDecoder(nn.Module):
    def __init__(self, neurons=48, width=96):
        super().__init__()
        self.rnn = nn.RNN(neurons, width, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2))

    def forward(self, spikes):
        states, _ = self.rnn(spikes)
        return self.head(states)


def spikes(count=10_000, length=30, neurons=48):
    """An Elman network decodes a hand's velocity from the spikes of neurons whose shared gain varies."""
    random = generator()
    times = torch.arange(length)
    smoothing = (-((times - torch.arange(-10, length + 10)[:, None]) / 6).square()).exp()
    pushes = torch.randn(count, 2, len(smoothing), generator=random)
    velocities = (pushes @ functional.normalize(smoothing, dim=0)).mT
    motion = torch.cat([velocities, velocities.norm(dim=2, keepdim=True)], 2)
    drives = 0.5 * motion @ torch.randn(3, neurons, generator=random)
    gains = (0.4 * torch.randn(count, 1, 1, generator=random)).exp()
    counts = torch.poisson(gains * functional.softplus(drives - 1.5), generator=random)
    return Task(
        counts, velocities, SpikeDecoder, "gaussian", squared_error, options=MEAN, batch=32, most_held=1000
    )


class OutlineModel(nn.Module):
    """Transformers' GPT-NeoX: rotary positions, and attention beside the MLP."""

    def __init__(self, tokens=128, width=48):
        from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

        super().__init__()
        sizes = {"vocab_size": tokens, "hidden_size": width, "intermediate_size": 2 * width}
        self.model = GPTNeoXForCausalLM(GPTNeoXConfig(**sizes, num_hidden_layers=2, num_attention_heads=3))

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def glyph_points(font):
    """The points of each outline in one of the fonts that Matplotlib ships."""
    table = TTFont(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf"))["glyf"]
    glyphs = [table[name] for name in table.glyphOrder]
    return [torch.tensor(list(glyph.coordinates)).float() for glyph in glyphs if glyph.numberOfContours > 0]


def outlines(points=12, levels=64):
    """A transformer predicts the next coordinate of a glyph's outline, on a grid of 64 x 64."""
    pieces = []
    for outline in (outline for font in FONTS for outline in glyph_points(font) if len(outline) >= points):
        outline = outline - outline.amin(0)
        cells = (outline / outline.max() * (levels - 1)).round().long()
        tokens = (cells + torch.tensor([0, levels])).flatten()
        pieces.append(tokens.unfold(0, 2 * points, 2 * points))
    tokens = torch.cat(pieces).unique(dim=0)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    return Task(
        inputs, targets, OutlineModel, "categorical", sequence_loss, options=MEAN, batch=16, most_held=500
    )


class InvertedResidual(nn.Module):
    """As in MobileNetV3: expansion, a depthwise convolution, squeeze and excitation, and projection."""

    def __init__(self, width):
        super().__init__()
        inner = 2 * width
        expansion = nn.Conv1d(width, inner, 1, bias=False), nn.BatchNorm1d(inner), nn.Hardswish()
        depthwise = nn.Conv1d(inner, inner, 5, padding=2, groups=inner), nn.Hardswish()
        self.features = nn.Sequential(*expansion, *depthwise)
        self.gate = network(inner, width // 2, inner)()
        self.projection = nn.Sequential(nn.Conv1d(inner, width, 1, bias=False), nn.BatchNorm1d(width))

    def forward(self, states):
        features = self.features(states)
        return states + self.projection(features * self.gate(features.mean(2)).sigmoid()[..., None])


def constellations():
    """The symbols of eight modulations, each at unit power: PSK, amplitude keying and QAM."""
    circles = [torch.polar(torch.ones(size), 2 * torch.pi * torch.arange(size) / size) for size in (2, 4, 8)]
    lines = [torch.tensor(levels) + 0j for levels in ([0, 1], [1, 2, 3, 4], [-3, -1, 1, 3])]
    axis = torch.linspace(-1, 1, 4)
    grids = [torch.complex(axis, rows[:, None]).flatten() for rows in (torch.tensor([-1 / 3, 1 / 3]), axis)]
    return [symbols / symbols.abs().square().mean().sqrt() for symbols in circles + lines + grids]


def modulations(each=3000, length=32, width=16):
    """A MobileNet tells a radio signal's modulation, under an unknown phase, drift and level of noise."""

    def model():
        stem = nn.Conv1d(2, width, 4, stride=2, padding=1), nn.BatchNorm1d(width), nn.Hardswish()
        head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), *network(width, 64, 8, activation=nn.Hardswish)()
        return nn.Sequential(*stem, InvertedResidual(width), InvertedResidual(width), *head)

    random = generator()
    sent = [kind[torch.randint(len(kind), (each, length), generator=random)] for kind in constellations()]
    signals = torch.cat(sent).repeat_interleave(2, 1)
    phase, drift, level = torch.rand(3, len(signals), 1, generator=random)
    signals *= torch.exp(1j * (2 * torch.pi * phase + 0.01 * (drift - 0.5) * torch.arange(2 * length)))
    signals += (0.1 + 0.4 * level) * torch.randn(signals.shape, dtype=signals.dtype, generator=random)
    inputs = torch.stack([signals.real, signals.imag], 1)
    labels = torch.arange(len(sent)).repeat_interleave(each)
    return Task(inputs, labels, model, "categorical", functional.cross_entropy, batch=32, most_held=1000)


class DeepONet(nn.Module):
    """The product of a network of the initial state and a network of the place."""

    def __init__(self, sensors=32, width=64):
        super().__init__()
        self.sensors = sensors
        self.branch = network(sensors, 2 * width, 2 * width, width, activation=nn.GELU)()
        self.trunk = network(2, width, width, width, activation=nn.Tanh)()

    def forward(self, inputs):
        initial, places = inputs.tensor_split([self.sensors], 1)
        bases = self.trunk(torch.stack([places.sin(), places.cos()], 2))
        return (bases * self.branch(initial)[:, None]).sum(2)


def burgers(count=20_000, cells=64, queries=8, viscosity=0.1):
    """A DeepONet gives the solution of Burgers' equation on a circle, at time 1, from its initial state."""
    random = generator()
    spacing = 2 * torch.pi / cells
    modes = torch.arange(1, 7)[:, None]
    angles = modes * spacing * torch.arange(cells)
    initial = torch.randn(count, 12, generator=random) @ torch.cat(
        [angles.sin() / modes, angles.cos() / modes]
    )
    initial = 0.6 * initial
    state = initial
    for _ in range(100):
        left, right = state.roll(1, 1), state.roll(-1, 1)
        advection = (right.square() - left.square()) / (4 * spacing)
        state = state + 0.01 * (viscosity * (left - 2 * state + right) / spacing**2 - advection)
    asked = torch.randint(cells, (count, queries), generator=random)
    inputs = torch.cat([initial[:, ::2], spacing * asked], 1)
    targets = state.gather(1, asked) / state.std()
    return Task(inputs, targets, DeepONet, "gaussian", squared_error, options=MEAN, batch=64)


TASKS = [genotypes, spikes, outlines, modulations, burgers]
