"""Small training tasks for the optimizer. A seed sets the model's start and the batches, not the data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pydoc_data.topics import topics

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional

import infometric as im
from benchmarks.workloads import digits

MEAN = {"reduction": "mean"}


@dataclass
class Task:
    """``loss(outputs, targets)`` is for training, and ``score``, if it differs, for the held-out examples."""

    inputs: Tensor
    targets: Tensor
    model: Callable[[], nn.Module]
    family: object
    loss: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], Tensor] | None = None
    options: dict = field(default_factory=dict)
    batch: int = 128
    most_held: int = 2000

    def __post_init__(self):
        order = torch.randperm(len(self.inputs), generator=generator())
        held = min(len(order) // 5, self.most_held)
        self.held, self.training = order[:held], order[held:]

    def start(self, seed):
        torch.manual_seed(seed)
        return self.model()

    def draw(self):
        return self.training[torch.randint(len(self.training), (self.batch,))]

    def step(self, model, optimizer, rows):
        inputs = self.inputs[rows]
        optimizer.zero_grad()
        self.loss(model(inputs), self.targets[rows]).backward()
        if isinstance(optimizer, im.optim.NaturalGradient):
            optimizer.observe(inputs)
        optimizer.step()

    @torch.no_grad()
    def held_out(self, model):
        model.eval()
        outputs = torch.cat([model(self.inputs[rows]) for rows in self.held.split(250)])
        model.train()
        return (self.score or self.loss)(outputs, self.targets[self.held]).item()


def generator():
    return torch.Generator().manual_seed(0)


def standard(values):
    values = torch.tensor(values, dtype=torch.float32)
    return (values - values.mean(0)) / values.std(0)


def network(*widths, activation=nn.ReLU):
    def build():
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
        return nn.Sequential(*layers[:-1])

    return build


def squared_error(outputs, targets):
    return functional.mse_loss(outputs, targets) / 2


def sequence_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


# The four on which the bounds of the trust region were chosen.


def counts():
    """Visits to a doctor in the RAND Health Insurance Experiment."""
    from statsmodels.datasets import randhie

    def loss(outputs, visits):
        return -torch.distributions.Poisson(outputs[:, 0].exp(), validate_args=False).log_prob(visits).mean()

    table = randhie.load_pandas()
    visits = torch.tensor(table.endog.values, dtype=torch.float32)
    return Task(standard(table.exog.values), visits, network(9, 64, 64, 1), "poisson", loss)


def heteroscedastic():
    def loss(outputs, targets):
        mean, log_std = outputs.unbind(1)
        return (((targets - mean) / log_std.exp()).square() / 2 + log_std).mean()

    inputs, noise = torch.randn(10_000, 6, generator=generator()).split([5, 1], 1)
    targets = (2 * inputs[:, 0]).sin() + inputs[:, 1] / 2 + 0.3 * (0.7 * inputs[:, 2]).exp() * noise[:, 0]
    return Task(inputs, targets, network(5, 64, 64, 2), im.families.HeteroscedasticGaussian(), loss)


def classifier():
    """Five classes that overlap."""
    inputs, labels = datasets.make_classification(10_000, 20, n_informative=8, n_classes=5, random_state=0)
    model = network(20, 64, 64, 5)
    return Task(standard(inputs), torch.tensor(labels), model, "categorical", functional.cross_entropy)


def policy():
    """A bandit with contexts and noisy rewards, by REINFORCE. The held-out score is the regret."""

    def loss(logits, values):
        actions = torch.multinomial(logits.softmax(1), 1)
        rewards = values.gather(1, actions) + torch.randn(len(actions), 1) / 2
        return -(logits.log_softmax(1).gather(1, actions) * (rewards - rewards.mean())).mean()

    def regret(logits, values):
        return (values.amax(1) - (logits.softmax(1) * values).sum(1)).mean()

    contexts, mixing = torch.randn(10_004, 8, generator=generator()).split([10_000, 4])
    return Task(contexts, (contexts @ mixing.T / 2).sin(), network(8, 64, 64, 4), "categorical", loss, regret)


# Seven that also shaped the defaults. For tasks that did not, see unseen_tasks.py.


def survey():
    """Whether a respondent of Fair's (1978) survey had an affair."""
    from statsmodels.datasets import fair

    table = fair.load_pandas()
    answers = torch.tensor(table.endog.values > 0).float()[:, None]
    loss = functional.binary_cross_entropy_with_logits
    return Task(standard(table.exog.values), answers, network(8, 32, 32, 1), "bernoulli", loss)


def friedman():
    """Friedman's (1991) first regression problem."""
    inputs, targets = map(standard, datasets.make_friedman1(20_000, noise=0.5, random_state=0))
    return Task(inputs, targets[:, None], network(10, 64, 64, 1), "gaussian", squared_error)


def photograph():
    """The brightness of a photograph's pixels, from sines of their place."""
    picture = standard(datasets.load_sample_image("china.jpg")[::3, ::3].mean(2).reshape(-1, 1))
    places = torch.cartesian_prod(torch.linspace(0, 1, 143), torch.linspace(0, 1, 214))
    angles = places @ (30 * torch.randn(2, 32, generator=generator()))
    inputs = torch.cat([angles.sin(), angles.cos()], 1)
    return Task(inputs, picture, network(64, 128, 128, 1), "gaussian", squared_error, batch=512)


def autoencoder():
    """Scikit-learn's digits of 8 x 8 pixels, through six numbers."""
    images = torch.tensor(datasets.load_digits().data / 16, dtype=torch.float32)
    model = network(64, 64, 32, 6, 32, 64, 64, activation=nn.Tanh)
    loss = functional.binary_cross_entropy_with_logits
    return Task(images, images, model, "bernoulli", loss, options=MEAN)


def convolution():
    def model():
        layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 5, 2), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))

    return Task(*digits(), model, "categorical", functional.cross_entropy)


class Transformer(nn.Module):
    def __init__(self, letters=27, length=32, width=48):
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, width), nn.Parameter(torch.zeros(length, width))
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, letters)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens):
        return self.head(self.layer(self.letters(tokens) + self.places, self.mask, is_causal=True))


def passages(length=33):
    text = " ".join(" ".join(topics.values()).lower().split())
    letters = torch.tensor([ord(c) - 96 if "a" <= c <= "z" else 0 for c in text])
    return letters[: len(letters) // length * length].view(-1, length)


def characters():
    """The next letter of Python's manual."""
    text = passages()
    inputs, targets = text[:, :-1], text[:, 1:]
    return Task(inputs, targets, Transformer, "categorical", sequence_loss, options=MEAN, batch=32)


def spirals():
    """Two interleaved spirals of four turns."""
    place, side, *noise = torch.rand(4, 20_000, generator=generator())
    radius, labels = place.sqrt(), (side < 0.5).long()
    points = torch.view_as_real(torch.polar(2 * radius, torch.pi * (8 * radius + labels)))
    model = network(2, 64, 64, 64, 2, activation=nn.Tanh)
    return Task(
        points + 0.25 * (torch.stack(noise, 1) - 0.5), labels, model, "categorical", functional.cross_entropy
    )


TASKS = [survey, friedman, photograph, spirals, autoencoder, convolution, characters]
