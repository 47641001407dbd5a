"""What there is to choose from, and the size to stay within. None of it needs the model or the data."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import gguf
import torch

from infometric.core.errors import ArgumentError
from infometric.core.files import FileError
from infometric.quantization.files import (
    Stored,
    Weights,
    can_decode,
    is_quantized,
    write_imatrix,
    write_types,
)
from infometric.quantization.request import Request
from infometric.quantization.tool import BASE, Quantizer, ToolError
from infometric.report.quantization import megabytes

Types = dict[str, str]  # for each tensor

IMATRIX, TYPES = "imatrix.gguf", "types.txt"  # in the quantizer's folder
_RECORD = 480  # bytes at most, in which the quantizer notes the importance matrix

_PRESETS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_WIDE = ("Q2_K", "IQ3_XXS", "Q3_K", "IQ3_S", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")  # blocks of 256
_NARROW = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")  # blocks of 32, for other rows
_TINY = ("IQ2_XXS", "IQ2_XS", "IQ2_S")  # slow to try, and of use only when room is short
_SHORT = 1.25  # times the smallest size without them


@dataclass(frozen=True)
class Menu:
    """The choices for one model.

    Attributes:
        sizes: For each tensor that is quantized, its bytes in each type that it may take.
        pinned: The tensors whose type the user has fixed.
        others: The types of tensors whose rows fit no block.
        presets: The types that llama.cpp's own mixtures have, given an importance matrix.
        rival: The preset that was named, or else the nearest in size.
        limit: The bytes that the file may have.
        weighted: Whether the quantizer gets the importance matrix.
    """

    weights: Weights
    sizes: dict[str, dict[str, int]]
    pinned: Types
    others: Types
    presets: dict[str, Types]
    rival: str
    limit: int
    weighted: bool = True

    @classmethod
    def of(cls, request: Request, quantizer: Quantizer) -> "Menu":
        """Ask the quantizer what it would do, and refuse a size that cannot be reached."""
        write_imatrix(quantizer.folder / IMATRIX, {"none": torch.ones(1, 1)})  # some presets ask for one
        weights, usual = _open(request, quantizer)
        tensors = {name: own for name, own in weights.tensors.items() if is_quantized(usual[name])}
        if not tensors:
            raise FileError(
                f"No tensor of {weights.path} can be quantized: rows need a multiple of 32 weights."
            )
        others = {
            name: usual[name]
            for name, own in weights.tensors.items()
            if own.shape[1] > 1 and not own.fits("Q8_0")
        }
        pinned = _pinned(request, tensors)
        presets = _presets(request, quantizer, tensors, pinned)
        whole = {preset: weights.size(types | others) for preset, types in presets.items()}
        if request.like:
            rival, limit = request.like, whole[request.like]
        else:
            limit = request.size or int((request.bits or 0) * weights.count / 8)
            rival = min(whole, key=lambda preset: abs(whole[preset] - limit))

        def offering(wide: Iterable[str]) -> Menu:
            sizes = {}
            for name, own in tensors.items():
                kinds = request.types or (
                    *(wide if own.fits("Q4_K") else _NARROW),
                    presets[rival][name],
                    own.kind,
                )
                kinds = (pinned[name],) if name in pinned else tuple(filter(own.fits, kinds))
                if not kinds:
                    cause = f"The rows of {name} have {own.shape[2]} weights, which none of --types fits."
                    raise ArgumentError(f"{cause}\nAdd one of {', '.join(_NARROW)}.")
                sizes[name] = {kind: own.size(kind) for kind in kinds}
            return cls(weights, sizes, pinned, others, presets, rival, limit)

        menu = offering(_WIDE)
        if limit < _SHORT * menu.size(menu.smallest):
            menu = offering(_TINY + _WIDE)
        if limit < (least := menu.size(menu.smallest)):
            raise ArgumentError(
                f"{weights.path} cannot be made as small as {megabytes(limit)}: the smallest types take "
                f"{megabytes(least)}, or {8 * least / weights.count:.2f} bits a weight.\n"
                f"Ask for --size {least} or more."
            )
        menu.prescribe(menu.smallest, quantizer)
        return menu

    @property
    def smallest(self) -> Types:
        """The choice of the least size."""
        return {name: min(own, key=own.__getitem__) for name, own in self.sizes.items()}

    def size(self, types: Types) -> int:
        """The most bytes that the file has with a choice."""
        return self.weights.size(types | self.others) + _RECORD * self.weighted

    def room(self, limit: float) -> float:
        """What a limit on the file leaves for the tensors of `sizes`."""
        smallest = self.smallest
        return limit - self.size(smallest) + sum(self.sizes[name][kind] for name, kind in smallest.items())

    def options(self, imatrix: object = IMATRIX, types: object = TYPES) -> list[str]:
        """What has the quantizer follow the two files. The model is labelled as the rival is."""
        label = gguf.LlamaFileType[f"MOSTLY_{self.rival}"]
        files = ["--imatrix", str(imatrix)] * self.weighted + ["--tensor-type-file", str(types)]
        return [*files, "--override-kv", f"general.file_type=int:{label.value}"]

    def prescribe(self, types: Types, quantizer: Quantizer) -> None:
        """Write a choice into the quantizer's folder, and see that it would be followed."""
        write_types(quantizer.folder / TYPES, types | self.others)
        planned = quantizer.plan(self.weights.path, BASE, *self.options())
        for name in (name for name, kind in types.items() if planned[name] != kind):
            raise ToolError(
                f"{quantizer.program} would give {name} the type {planned[name]} when told {types[name]}.\n"
                "Use llama.cpp build 8606 or later."
            )


def _open(request: Request, quantizer: Quantizer) -> tuple[Weights, Types]:
    """The weights, and their types in a usual preset. The quantizer refuses a damaged file at once."""
    path, remedy = request.gguf, "Give the F16 or BF16 file that llama.cpp's convert_hf_to_gguf.py writes."
    if not path.is_file():
        raise FileError(f"There is no file {path}.\n{remedy}")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise FileError(f"{path} is not a GGUF file.\n{remedy}")
    usual = quantizer.plan(path, "Q4_K_M")
    weights = Weights.read(path)
    for tensor in weights.tensors.values():
        if is_quantized(tensor.kind):
            raise FileError(f"{path} is quantized already: {tensor.name} is {tensor.kind}.\n{remedy}")
    return weights, usual


def _pinned(request: Request, tensors: Mapping[str, Stored]) -> Types:
    for kind in (*request.types, *(kind for _, kind in request.pins)):
        if not can_decode(kind) or kind == "Q8_K":
            known = ", ".join(dict.fromkeys((*_TINY, *_WIDE, *_NARROW, "F16")))
            raise ArgumentError(f"{kind} is not the type of a tensor.\nUse one such as {known}.")
    pinned: Types = {}
    for pattern, kind in request.pins:
        if not (names := list(filter(pattern.search, tensors))):
            raise ArgumentError(
                f"--tensor-type {pattern.pattern} matches no tensor that is quantized.\n"
                f"Their names are like {' and '.join(list(tensors)[:2])}."
            )
        for name in names:
            if not tensors[name].fits(pinned.setdefault(name, kind)):
                cause = (
                    f"The rows of {name} have {tensors[name].shape[2]} weights, which {kind} does not fit."
                )
                raise ArgumentError(f"{cause}\nUse one of {', '.join(_NARROW)}.")
    return pinned


def _presets(
    request: Request, quantizer: Quantizer, tensors: Mapping[str, Stored], pinned: Types
) -> dict[str, Types]:
    plans = {}
    for preset in _PRESETS:
        with suppress(ToolError):  # some fail on rows of an odd length
            plans[preset] = quantizer.plan(request.gguf, preset, "--imatrix", IMATRIX)
    if (like := request.like) and like not in plans:
        remedy = f"Use one such as {', '.join(plans)}, or give --size."
        try:
            plans[like] = quantizer.plan(request.gguf, like, "--imatrix", IMATRIX)
        except ToolError as error:
            raise ArgumentError(
                f"--like {request.like} is no preset for this file. {error}\n{remedy}"
            ) from error
        kinds = {plans[like][name] for name in tensors}
        known = f"MOSTLY_{like}" in gguf.LlamaFileType.__members__ and all(map(can_decode, kinds))
        if not any(map(is_quantized, kinds)) or not known:
            raise ArgumentError(f"--like {request.like} is no preset to compare with.\n{remedy}")
    return {preset: {name: plan[name] for name in tensors} | pinned for preset, plan in plans.items()}
