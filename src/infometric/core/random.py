"""Reproducible random numbers that leave torch's global random state untouched.

Each stream is seeded from a key, such as the seed and the index of a batch. So a run can be repeated, and can
be resumed at any batch, without storing the state of a generator.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from infometric.core.numerics import float64_device

# Row b has the eight bits of the byte b, as signs.
_BYTE_SIGNS = torch.tensor(
    [[-1.0 if byte >> bit & 1 else 1.0 for bit in range(8)] for byte in range(256)], device="cpu"
)


def keyed_generator(device: torch.device, *key: int) -> torch.Generator:
    """A generator whose stream depends on ``key`` alone, and is independent of any other key's."""
    digest = hashlib.blake2b(repr([int(number) for number in key]).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest) >> 1)  # a 63-bit seed


def global_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """Torch's global random state on the CPU and on some devices."""
    return {device: _global_state(device) for device in {torch.device("cpu"), *devices}}


@contextmanager
def with_global_states(states: dict[torch.device, Tensor]) -> Iterator[None]:
    """Set the devices' global random states, and restore the previous ones on exit."""
    before = {device: _global_state(device) for device in states}
    _set_global_states(states)
    try:
        yield
    finally:
        _set_global_states(before)


@contextmanager
def as_global_rng(generator: torch.Generator) -> Iterator[None]:
    """Let code that knows only torch's global random state draw from ``generator`` instead."""
    device = generator.device
    states = {}

    # If the device lacks float64, draws in that dtype are made on the CPU, which then needs a stream too.
    host = float64_device(device)
    if host.type != device.type:
        key = torch.randint(2**24, (2,), generator=generator, device=device).tolist()
        states[host] = keyed_generator(host, *key).get_state()

    states[device] = generator.get_state()
    with with_global_states(states):
        try:
            yield
        finally:
            generator.set_state(_global_state(device))


def signs_like(like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent random signs (Rademacher variables), with the shape, dtype and device of ``like``."""
    if not like.is_cpu:
        return like.new_empty(like.shape).bernoulli_(generator=generator).mul_(2).sub_(1)

    # A language model needs millions a batch, so on the CPU each random 64-bit word gives 64 signs.
    words = torch.empty(math.ceil(like.numel() / 64), dtype=torch.int64, device=like.device)
    octets = words.random_(-(2**63), to=None, generator=generator).view(torch.uint8)  # int64's whole range
    signs = _BYTE_SIGNS.to(like).index_select(0, octets.int())
    return signs.view(-1)[: like.numel()].view(like.shape)


def _global_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_global_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
