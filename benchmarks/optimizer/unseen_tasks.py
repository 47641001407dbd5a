"""Five tasks that were written without running the optimizer. Only `keywords` has shaped its defaults."""

import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional

from benchmarks.optimizer.tasks import MEAN, Task, generator, network, squared_error


def keywords(count=24_000, words=12, sounds=10, frames=49, bands=40):
    """An MLP spots a spoken word in a log spectrogram of 49 frames and 40 bands: a wide layer."""
    random = generator()

    def normal(*shape):
        return torch.randn(count, *shape, generator=random)

    # A sound is three formants' bands and their levels. A word glides through four sounds.
    centres = torch.tensor([3, 13, 26]) + 10 * torch.rand(sounds, 3, generator=random)
    traits = torch.cat([centres, torch.randn(sounds, 3, generator=random)], 1)
    spellings = torch.randint(sounds, (words, 4), generator=random)
    labels = torch.randint(words, (count,), generator=random)
    phase = (torch.arange(frames) - frames / 2 - 4 * normal(1)) / (14 * (0.2 * normal(1)).exp())
    blend = (-8 * (phase[..., None] - torch.linspace(-0.75, 0.75, 4)).square()).softmax(2)
    formants, levels = (blend @ (traits[spellings[labels]] + 0.8 * normal(4, 6))).split(3, 2)
    formants = formants * (0.07 * normal(1, 1)).exp()  # by the length of the speaker's vocal tract
    levels = levels + 2 + normal(1, 1) - 2 * phase[..., None].pow(4).clamp(max=5)
    power = (normal(1, 1) / 2 - (1 + normal(1, 1) / 2) * torch.linspace(0, 1, bands)).exp()  # the background
    for formant, level in zip(formants.split(1, 2), levels.split(1, 2), strict=True):
        power = (torch.arange(bands) - formant).square_().div_(-5).add_(level).clamp_(-20).exp_().add_(power)
    inputs = power.log_().add_(normal(frames, bands), alpha=0.7).flatten(1)
    inputs = inputs.sub_(inputs.mean()).div_(inputs.std())
    model = network(frames * bands, 80, 80, 80, words)
    return Task(inputs, labels, model, "categorical", functional.cross_entropy, batch=100, most_held=4000)


class KnowledgeTracer(nn.Module):
    """From the answers so far, it gives the log odds of the next. A code is 2 x skill + outcome."""

    def __init__(self, skills=40, width=64):
        super().__init__()
        self.answers = nn.Embedding(2 * skills, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, skills))

    def forward(self, codes):
        states, _ = self.lstm(self.answers(codes[:, :-1]))
        return self.head(states).gather(2, codes[:, 1:, None] // 2)[..., 0]


def knowledge_tracing(count=30_000, skills=40, topics=5, length=41):
    """As in deep knowledge tracing, an LSTM predicts whether a pupil solves the next exercise."""
    random = generator()

    def chance(probability):
        return torch.rand(count, generator=random) < probability

    topic = torch.arange(skills) % topics
    transfer = 0.5 * torch.eye(skills) + 0.1 * (topic[:, None] == topic)
    talent, pace = torch.randn(2, count, 1, generator=random)
    mastery = talent + 2 * torch.randn(count, topics, generator=random)[:, topic]
    mastery += torch.randn(count, skills, generator=random) - torch.randn(skills, generator=random) - 0.5
    skill, codes = torch.randint(skills, (count,), generator=random), []
    for _ in range(length):
        solved = chance(0.05 + 0.92 * mastery[torch.arange(count), skill].sigmoid())  # with guesses and slips
        codes.append(2 * skill + solved)
        mastery += (0.4 * pace).exp() * transfer[skill]
        other = torch.randint(skills, (count,), generator=random)
        other = torch.where(chance(0.5), (skill + topics) % skills, other)
        skill = torch.where(chance(0.25 + 0.35 * solved), other, skill)
    codes = torch.stack(codes, 1)
    outcomes, loss = (codes[:, 1:] % 2).float(), functional.binary_cross_entropy_with_logits
    return Task(codes, outcomes, KnowledgeTracer, "bernoulli", loss, options=MEAN, batch=32)


class JetTagger(nn.Module):
    """As in the Particle Transformer: the tokens are a set, and a class token attends to them at the end."""

    def __init__(self, width=32, kinds=5):
        super().__init__()
        self.embedding = network(5, width, width, activation=nn.GELU)()
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2)]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(width))
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pool = nn.MultiheadAttention(width, 4, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, kinds))

    def forward(self, particles):
        states = self.layers(self.embedding(particles))
        pooled, _ = self.pool(self.token.expand(len(states), -1, -1), states, states, need_weights=False)
        return self.head(pooled[:, 0])


def jets(count=50_000, particles=14):
    """A transformer tells a jet's origin from its particles: a quark, a gluon, or a decay into 2, 3 or 4."""
    random = generator()

    def normal(*shape):
        return torch.randn(count, *shape, generator=random)

    labels = torch.randint(5, (count,), generator=random)
    prongs = labels.clamp(min=1)[:, None]
    angles = 2 * torch.pi * (torch.arange(4) / prongs + normal(1)) + 0.25 * normal(4)
    axes = torch.view_as_real(torch.polar((0.25 * normal(1) + 0.2 * normal(4)).exp(), angles))
    shares = (0.4 * normal(4)).exp() * (torch.arange(4) < prongs)
    parents = torch.multinomial(shares, particles, replacement=True, generator=random)
    hardness = normal(particles, 1)
    spread = torch.tensor([0.3, 0.55, 0.2, 0.2, 0.2])[labels, None, None] * (0.25 * normal(1, 1)).exp()
    places = axes.take_along_dim(parents[..., None], 1)
    places += spread * (-0.6 * hardness).exp() * normal(particles, 2)  # soft particles stray further
    momenta = hardness.softmax(1)
    places -= (momenta * places).sum(1, keepdim=True)
    charges = normal(particles, 1).round().sign()
    inputs = torch.cat([places, places.norm(dim=2, keepdim=True), momenta.log(), charges], 2)
    inputs = (inputs - inputs.mean((0, 1))) / inputs.std((0, 1))
    return Task(inputs, labels, JetTagger, "categorical", functional.cross_entropy, batch=32, most_held=3000)


def render(scene, rays, samples=16):
    """The colours of rays, each a start and a direction, on white. ``scene`` gives density and colour."""
    starts, directions = rays[:, None].split(3, 2)
    densities, colours = scene(starts + torch.linspace(2, 4, samples)[:, None] * directions)
    depths = densities * 2 / samples
    weights = (depths - depths.cumsum(1)).exp() * (1 - (-depths).exp())
    return 1 + (weights * (colours - 1)).sum(1)


class RadianceField(nn.Module):
    def __init__(self, octaves=4, width=64):
        super().__init__()
        self.layers = network(3 + 6 * octaves, width, width, width, 4)()
        self.register_buffer("frequencies", 2.0 ** torch.arange(octaves))

    def scene(self, points):
        angles = (points[..., None] * self.frequencies).flatten(2)
        densities, colours = self.layers(torch.cat([points, angles.sin(), angles.cos()], 2)).split([1, 3], 2)
        return functional.softplus(densities - 1), colours.sigmoid()

    def forward(self, rays):
        return render(self.scene, rays)


def radiance(count=60_000, balls=12):
    """A NeRF learns a heap of striped balls from noisy pixels, by volume rendering."""
    random = generator()
    centres = torch.rand(balls, 3, generator=random) - 0.5
    radii = 0.15 + 0.2 * torch.rand(balls, generator=random)
    paints, stripes = torch.randn(2, balls, 3, generator=random)

    def scene(points):
        distances, nearest = (torch.cdist(points, centres) - radii).min(2)
        shade = (4 * stripes[nearest] * points).sum(2, keepdim=True).sin()
        return 25 * (-30 * distances[..., None]).sigmoid(), (1.5 * paints[nearest] + shade).sigmoid()

    starts = 3 * functional.normalize(torch.randn(count, 3, generator=random))
    aims = 1.4 * (torch.rand(count, 3, generator=random) - 0.5)
    rays = torch.cat([starts, functional.normalize(aims - starts)], 1)
    colours = torch.cat([render(scene, part, samples=32) for part in rays.split(5000)])
    colours += 0.04 * torch.randn(count, 3, generator=random)
    return Task(rays, colours, RadianceField, "gaussian", squared_error, options=MEAN, most_held=4000)


def registration(count=30_000, side=16):
    """As in HomographyNet, a convolutional network finds the affine map between two patches of a photo."""

    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    def model():
        layers = *block(2, 16, 1), *block(16, 24, 2), *block(24, 32, 2)
        return nn.Sequential(*layers, nn.Flatten(), *network(512, 64, 6)())

    random = generator()
    photographs = torch.cat([torch.tensor(picture) for picture in datasets.load_sample_images().images])
    picture = functional.avg_pool2d(photographs.float().mean(2)[None, None], 4)
    warps = 2 * torch.rand(count, 2, 3, generator=random) - 1
    maps = torch.eye(2, 3) + torch.stack([torch.zeros_like(warps), 0.2 * warps], 1)
    grids = functional.affine_grid(maps.flatten(0, 1), [2 * count, 1, side, side], align_corners=False)
    places = 1.6 * (torch.rand(count, 1, 2, generator=random) - 0.5)
    grids = places + grids.reshape(count, -1, 2) * side / torch.tensor(picture.shape).flip(0)[:2]
    pairs = functional.grid_sample(picture, grids[None], align_corners=False).view(count, 2, side, side)
    pairs += torch.randn(pairs.shape, generator=random)
    inputs = (pairs - pairs.mean((1, 2, 3), keepdim=True)) / pairs.std((1, 2, 3), keepdim=True)
    targets = warps.flatten(1) / warps.std()
    return Task(inputs, targets, model, "gaussian", squared_error, options=MEAN, batch=32)


TASKS = [keywords, knowledge_tracing, jets, radiance, registration]
