"""Random streams that are keyed, so that a run repeats and resumes, and that leave no trace."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_BYTE_SIGNS = 1.0 - 2.0 * ((torch.arange(256)[:, None] >> torch.arange(8)) & 1)


def keyed_generator(device: torch.device, *key: int) -> torch.Generator:
    """A generator whose stream depends on ``key`` alone, and is independent of any other key's."""
    digest = hashlib.blake2b(repr([int(part) for part in key]).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest) >> 1)


@contextmanager
def as_global(generator: torch.Generator) -> Iterator[None]:
    """Let code that knows only torch's global random state draw from ``generator`` instead."""
    device = generator.device
    if device.type == "cuda":
        default = torch.cuda.default_generators[device.index or 0]
    else:
        default = torch.default_generator
    before = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(before)


def signs_like(like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent fair signs. One draw gives 64 of them: a language model needs millions a batch."""
    words = torch.empty(-(-like.numel() // 64), dtype=torch.int64, device=like.device)
    octets = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    signs = _BYTE_SIGNS.to(like).index_select(0, octets.int())
    return signs.view(-1)[: like.numel()].view(like.shape)
