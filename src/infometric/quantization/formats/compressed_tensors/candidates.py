"""The schemes that each group of layers may get, their sizes, and the limit on the folder's size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infometric.core.errors import ArgumentError
from infometric.core.layout import abridge
from infometric.core.wording import Option, Phrase
from infometric.quantization.arguments import SCHEME_BITS, TypeOverride, parse_scheme
from infometric.quantization.formats.compressed_tensors.layers import Layers
from infometric.quantization.formats.compressed_tensors.writing import FolderWriter
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import format_size

_Sizes = dict[str, dict[str, int]]


@dataclass(frozen=True)
class Candidates:
    """What there is to choose from.

    Attributes:
        sizes: ``sizes[weight][scheme]``, the bytes of its codes and scales.
        overhead: The most bytes that all else in the folder takes.
        limit: The most bytes that the folder may take.
    """

    sizes: _Sizes
    overhead: int
    limit: int

    @property
    def has_choice(self) -> bool:
        return any(len(schemes) > 1 for schemes in self.sizes.values())

    @property
    def fits(self) -> bool:
        """Whether the narrowest schemes are within the limit."""
        return self.size_range[0] <= self.limit

    @property
    def size_range(self) -> tuple[int, int]:
        """The folder's size with the narrowest schemes, and with the widest."""
        sizes = [by_scheme.values() for by_scheme in self.sizes.values()]
        return self.overhead + sum(map(min, sizes)), self.overhead + sum(map(max, sizes))


def check_schemes(request: QuantizeRequest) -> None:
    """Refuse types that are no schemes, such as those of GGUF."""
    for name in (*request.types, *(override.type for override in request.overrides)):
        parse_scheme(name)


def find_candidates(
    request: QuantizeRequest, layers: Layers, writer: FolderWriter, side_bytes: int
) -> Candidates:
    """The candidates of a request. ``side_bytes`` is the size of the tokenizer and other such files."""
    for override in request.overrides:
        if not any(map(override.pattern.search, layers.weights)):
            raise ArgumentError(
                f"{override.pattern.pattern!r} is in the name of no weight that is quantized.\n"
                f"They are {abridge(list(layers.weights), most=4)}."
            )

    allowed = (request.scheme,) if request.scheme else request.types or tuple(SCHEME_BITS)
    sizes = {}
    for names in layers.groups.values():
        schemes = _fixed_scheme(names, request.overrides) or allowed
        for name in names:
            sizes[name] = {scheme: writer.weight_size(name, scheme) for scheme in schemes}

    def candidates(sizes: _Sizes) -> Candidates:
        overhead = side_bytes + writer.overhead(sizes)
        if request.bits is not None:
            return Candidates(sizes, overhead, overhead + math.floor(request.bits * layers.count / 8))
        unlimited = Candidates(sizes, overhead, limit=0).size_range[1]
        return Candidates(sizes, overhead, unlimited if request.size is None else request.size)

    # The config of mixed schemes is longer, so the narrowest and the widest folder are sized by themselves.
    widest = candidates(_only(max, sizes))
    if widest.fits:
        return widest
    narrowest = candidates(_only(min, sizes))
    if not narrowest.fits:
        raise _too_small(request, narrowest, layers.count)
    mixed = candidates(sizes)
    return mixed if mixed.fits else narrowest


def _only(pick: Callable[..., str], sizes: _Sizes) -> _Sizes:
    """Of each weight's schemes, the one whose size is the ``min`` or the ``max``."""
    picked = {name: pick(by_scheme, key=by_scheme.get) for name, by_scheme in sizes.items()}
    return {name: {scheme: sizes[name][scheme]} for name, scheme in picked.items()}


def _fixed_scheme(names: Sequence[str], overrides: Sequence[TypeOverride]) -> list[str]:
    """The scheme that the user has given any of a group's weights, if there is one."""
    named = {}
    for name in names:
        if scheme := next((override.type for override in overrides if override.pattern.search(name)), None):
            named[scheme] = name
    if len(named) > 1:
        raise ArgumentError(
            f"{' and '.join(named.values())} are loaded together, and cannot have different schemes.",
            remedy=Phrase("Give them the same with {option}.", option=Option("tensor_type")),
        )
    return list(named)


def _too_small(request: QuantizeRequest, narrowest: Candidates, count: int) -> ArgumentError:
    size, _ = narrowest.size_range
    if request.bits is None:
        cause = (
            f"The folder takes at least {format_size(size)}, of which {format_size(narrowest.overhead)} are "
            "for what is not quantized, such as the embedding."
        )
        option = Option("size", size)
    else:
        bits = math.ceil(8000 * (size - narrowest.overhead) / count) / 1000
        cause = f"The quantized layers take at least {bits:g} bits a weight, with their scales."
        option = Option("bits", bits)
    return ArgumentError(
        cause, remedy=Phrase("Give {option} or more. A GGUF file can be smaller.", option=option)
    )
