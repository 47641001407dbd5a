"""Five tasks from varied applications. Like those of tasks.py, they shaped the optimizer's defaults."""

import string
import sys
import unicodedata
from collections import Counter
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, sequence_loss, squared_error

SYMBOLS = string.ascii_letters + string.digits
FONTS = ["DejaVuSans", "DejaVuSansMono-Bold", "DejaVuSerif", "STIXGeneral", "STIXGeneralBolIta", "cmtt10"]
PADDING, BLANK = 0, 1


def printed(symbol, font, side):
    """A symbol in one of the fonts that Matplotlib ships, white on black."""
    face = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf"), 0.7 * side)
    image = Image.new("L", (side, side))
    ImageDraw.Draw(image).text((side / 2, side / 2), symbol, 255, face, anchor="mm")
    return torch.tensor(np.array(image)) / 255


def glyphs(count=20_000, side=40):
    """An MLP with dropout reads a warped and noisy letter or digit from its 1,600 pixels: a wide layer."""

    def model():
        first = nn.Linear(side * side, 160), nn.GELU(), nn.Dropout(0.1)
        second = nn.Linear(160, 160), nn.GELU(), nn.Dropout(0.1)
        return nn.Sequential(*first, *second, nn.Linear(160, len(SYMBOLS)))

    random = generator()
    originals = torch.stack([printed(symbol, font, side) for symbol, font in product(SYMBOLS, FONTS)])
    chosen = torch.randint(len(originals), (count,), generator=random)
    warps = torch.eye(2, 3) + 0.12 * torch.randn(count, 2, 3, generator=random)
    grid = functional.affine_grid(warps, (count, 1, side, side), align_corners=False)
    images = functional.grid_sample(originals[chosen, None], grid, align_corners=False).flatten(1)
    images += 0.1 * torch.randn(images.shape, generator=random)
    return Task(images, chosen // len(FONTS), model, "categorical", functional.cross_entropy)


class Tracker(nn.Module):
    def __init__(self, width=40):
        super().__init__()
        self.gru = nn.GRU(2, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 2)

    def forward(self, signals):
        states, _ = self.gru(signals)
        return self.head(states)


def oscillator(count=10_000, length=20):
    """A two-layer GRU tracks the state of a Duffing oscillator, from the force and a noisy position."""
    random = generator()
    position, velocity = torch.randn(2, count, generator=random)
    forces, noise = torch.randn(2, count, length, generator=random)
    states = []
    for force in forces.T:
        for _ in range(10):
            velocity = velocity + 0.05 * (position - position**3 - 0.2 * velocity + force)
            position = position + 0.05 * velocity
        states.append(torch.stack([position, velocity], 1))
    states = torch.stack(states, 1)
    signals = torch.stack([forces, states[..., 0] + 0.5 * noise], 2)
    return Task(signals, states, Tracker, "gaussian", squared_error, options=MEAN, batch=32, most_held=1000)


class Encoder(nn.Module):
    """As in BERT: attention both ways, norms after the sums, and a head that is tied to the embedding."""

    def __init__(self, words=512, length=8, width=32):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(length, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, words)
        self.head.weight = self.words.weight
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        states = self.norm(self.words(tokens) + self.places(places))
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=tokens == PADDING)
        blanks = (tokens == BLANK).unsqueeze(2)
        return self.head((states * blanks).sum(1))


def masked_words(words=512, length=8):
    """A transformer fills a blank in the name of a Unicode character. Rare words count as one."""
    names = [unicodedata.name(chr(point), "").split() for point in range(sys.maxunicode)]
    names = [name for name in names if 3 <= len(name) <= length and name[0] not in ("CJK", "HANGUL")]
    rare = BLANK + 1
    common = Counter(word for name in names for word in name).most_common(words - rare - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, rare + 1)}
    rows = [[numbers.get(word, rare) for word in name] + [PADDING] * (length - len(name)) for name in names]
    tokens = torch.tensor(rows)
    blanks = torch.multinomial((tokens != PADDING).float(), 1, generator=generator())
    inputs, targets = tokens.scatter(1, blanks, BLANK), tokens.gather(1, blanks)[:, 0]
    return Task(inputs, targets, Encoder, "categorical", functional.cross_entropy, batch=64)


class Recommender(nn.Module):
    """Neural collaborative filtering: an MLP over the embeddings of a user and an item, and their product."""

    def __init__(self, users=1000, items=600, width=16):
        super().__init__()
        self.users = nn.Embedding(users, width)
        self.items = nn.Embedding(items, width)
        self.head = network(3 * width, 64, 32, 1)()
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs):
        user, item = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        return self.head(torch.cat([user, item, user * item], 1))


def clicks(count=200_000, users=1000, items=600):
    """Whether a user clicks on an item, by eight hidden tastes. A few users and items have most records."""
    random = generator()

    def draw(size):
        frequencies = 1 / (10 + torch.arange(size))
        members = torch.multinomial(frequencies, count, replacement=True, generator=random)
        return members, torch.randn(size, 8, generator=random)[members]

    user, tastes = draw(users)
    item, traits = draw(items)
    logits = (tastes * traits).sum(1) + traits[:, 0] - 1
    clicked = torch.bernoulli(logits.sigmoid(), generator=random)[:, None]
    loss = functional.binary_cross_entropy_with_logits
    pairs = torch.stack([user, item], 1)
    return Task(pairs, clicked, Recommender, "bernoulli", loss, batch=256, most_held=5000)


class GraphNetwork(nn.Module):
    """Each round updates a node from its own state and the mean of its neighbours'."""

    def __init__(self, groups=4, width=32, rounds=4):
        super().__init__()
        self.groups = groups
        self.embed = nn.Linear(groups, width)
        self.updates = nn.ModuleList(network(2 * width, width, width)() for _ in range(rounds))
        self.head = nn.Linear(width, groups)

    def forward(self, graphs):
        hints, edges = graphs.tensor_split([self.groups], 2)
        weights = functional.normalize(edges, p=1, dim=2)
        states = self.embed(hints)
        for update in self.updates:
            states = states + update(torch.cat([states, weights @ states], 2))
        return self.head(states)


def communities(count=10_000, nodes=32, groups=4):
    """A graph network finds each node's group in a stochastic block model, given one member of each."""
    random = generator()
    labels = torch.randint(groups, (count, nodes), generator=random)
    labels[:, :groups] = torch.arange(groups)
    chances = torch.where(labels[:, None] == labels[:, :, None], 0.6, 0.08)
    edges = torch.bernoulli(chances, generator=random).triu(1)
    hints = torch.eye(nodes, groups).expand(count, -1, -1)
    graphs = torch.cat([hints, edges + edges.mT], 2)
    return Task(
        graphs, labels, GraphNetwork, "categorical", sequence_loss, options=MEAN, batch=16, most_held=500
    )


TASKS = [glyphs, oscillator, masked_words, clicks, communities]
