"""Train the demo's CNN."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

TRAINING_EXAMPLES = 1000  # the other digits are held out
_EPOCHS = 12
_BATCH_SIZE = 50


@dataclass(frozen=True)
class TrainedClassifier:
    """A model, with the held-out ``images`` ``(N, 1, 8, 8)`` and their ``labels`` ``(N,)``."""

    model: nn.Module
    images: Tensor
    labels: Tensor

    def accuracy(self) -> float:
        """The share of the held-out images that the model gets right."""
        predictions = self.model(self.images).argmax(1)
        return float((predictions == self.labels).float().mean())


def train_classifier(images: Tensor, labels: Tensor, seed: int) -> TrainedClassifier:
    """Split the digits at random, and train a CNN on `TRAINING_EXAMPLES` of them."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        order = torch.randperm(len(images), device="cpu")
        training = order[:TRAINING_EXAMPLES]
        held_out = order[TRAINING_EXAMPLES:]
        model = _build_cnn()
        _train(model, images[training], labels[training])
    return TrainedClassifier(model, images[held_out], labels[held_out])


def _build_cnn() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 16, 3),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(256, 48),
        relu3=nn.ReLU(),
        fc2=nn.Linear(48, 10),
    )
    return nn.Sequential(layers)


def _train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(images), device="cpu").split(_BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
