"""Estimate how many examples the training set has, from how often observed ones come again.

This is the capture-recapture method of Schnabel (1938). An example is known by a hash of its tensors, so data
that is fresh or augmented every time counts as endless.
"""

import math
import random
from dataclasses import dataclass, field
from typing import Any

import torch

from infometric.core.random import keyed_generator
from infometric.core.transfer import to_host
from infometric.model.batches import tensors_in

_MAX_REMEMBERED = 2**14
_MIN_RECAPTURES = 3  # fewer may be duplicates in the data


@dataclass
class Repeats:
    """The examples of some of the batches so far.

    Attributes:
        hashes: Those of the examples that are remembered.
        pairs: How many pairs of a new and a remembered example have been compared.
        recaptures: How many of the pairs were equal.
    """

    hashes: set[int] = field(default_factory=set)
    pairs: int = 0
    recaptures: int = 0

    @property
    def population(self) -> float:
        """The estimated number of distinct examples; infinite until some have come again."""
        return self.pairs / self.recaptures if self.recaptures >= _MIN_RECAPTURES else math.inf

    def add(self, hashes: set[int]) -> None:
        """Compare a batch's examples with the earlier ones, and remember them."""
        self.pairs += len(hashes) * len(self.hashes)
        self.recaptures += len(hashes & self.hashes)
        if len(self.hashes) < _MAX_REMEMBERED:
            self.hashes |= hashes

    def state_dict(self) -> dict[str, Any]:
        """The fields as plain values."""
        return vars(self) | {"hashes": sorted(self.hashes)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Repeats":
        """Restore the result of `state_dict`."""
        return cls(set(state["hashes"]), state["pairs"], state["recaptures"])


def next_capture(step: int) -> int:
    """The step whose batch is to be added after this one's. There is one between each two square numbers.

    Its place is random, since the squares themselves keep to a few batches of data that is not shuffled.
    """
    root = math.isqrt(step - 1) + 1
    return random.Random(root).randint(root**2 + 1, (root + 1) ** 2)


def hash_examples(batch: Any) -> set[int]:
    """A hash of each row of a batch's first tensor, together with those rows of its other tensors.

    If most rows repeat others of the same batch, they are a few states that come with ever new targets, and
    identify no examples. Then the result is empty.
    """
    tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim and tensor.layout == torch.strided]
    hashes = []
    for number, tensor in enumerate(tensors):
        if len(tensor) == len(tensors[0]) and tensor.numel():
            bits = tensor.detach().reshape(len(tensor), -1).float().contiguous().view(torch.int32)
            generator = keyed_generator(bits.device, number)
            factors = torch.randint(2**31, bits.shape[1:], generator=generator, device=bits.device)
            hashes.append((bits * factors).sum(1))  # integers, which wrap and do not round
    distinct = set(torch.stack(to_host(hashes)).sum(0).tolist()) if hashes else set()
    return distinct if distinct and 2 * len(distinct) > len(tensors[0]) else set()
