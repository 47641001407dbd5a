"""The types that each tensor may take, and the size to stay within.

A *type* is the format of one tensor, such as Q4_K, and a *preset* is one of llama.cpp's own mixtures of
types, such as Q4_K_M. The *importance matrix* is an optional input of ``llama-quantize``, which says how much
the rounding error in each column counts.

Everything here comes from the GGUF file and from dry runs of ``llama-quantize``, so an impossible request is
refused before the PyTorch model is loaded.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import gguf

from infometric.core.errors import ArgumentError
from infometric.core.files import FileError
from infometric.core.wording import Option, Phrase
from infometric.quantization.allocation import Assignment
from infometric.quantization.formats.gguf.ggml_types import can_dequantize, is_quantized
from infometric.quantization.formats.gguf.llama_quantize import LlamaQuantize, LlamaQuantizeError
from infometric.quantization.formats.gguf.reading import MAGIC, GGUFModel, GGUFTensor
from infometric.quantization.formats.gguf.writing import write_imatrix
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import format_size

# In the quantizer's folder. The model's header records this name, by which a later run knows it as ours.
IMATRIX_FILE = "infometric.gguf"

_PRESETS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")

# The default candidates for rows of a multiple of 256 weights, and for other multiples of 32.
_BLOCK_256_TYPES = ("Q2_K", "IQ3_XXS", "Q3_K", "IQ3_S", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_BLOCK_32_TYPES = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")

# These are slow to try, so they are added only for a limit below 1.25 times the smallest size without them.
_TWO_BIT_TYPES = ("IQ2_XXS", "IQ2_XS", "IQ2_S")
_TIGHT_LIMIT = 1.25

# The most that the quantizer adds to the header to record the importance matrix.
_IMATRIX_METADATA_BYTES = 480


@dataclass(frozen=True)
class Candidates:
    """The search space for one model.

    Attributes:
        model: The unquantized file.
        sizes: ``sizes[tensor][type]`` in bytes, for each tensor to quantize and each type that it may take.
        overrides: The types that the user has fixed.
        fallbacks: The types of the matrices that are not quantized here: those whose rows fit no quantized
            type, and those that were released in a type such as MXFP4, which they keep.
        presets: The types in each preset, given an importance matrix and the overrides.
        baseline: The preset to compare with: the one that the user named, or else the nearest in size.
        limit: The most bytes that the file may have.
        use_imatrix: Whether the quantizer gets the importance matrix.
    """

    model: GGUFModel
    sizes: dict[str, dict[str, int]]
    overrides: Assignment
    fallbacks: Assignment
    presets: dict[str, Assignment]
    baseline: str
    limit: int
    use_imatrix: bool = True

    @property
    def smallest(self) -> Assignment:
        """The smallest candidate of each tensor."""
        return {name: min(sizes, key=sizes.__getitem__) for name, sizes in self.sizes.items()}

    @property
    def overhead(self) -> int:
        """The bytes of the file outside the tensors of `sizes`, at most."""
        smallest = self.smallest
        return self.max_file_size(smallest) - sum(self.sizes[name][smallest[name]] for name in smallest)

    def min_file_size(self, types: Assignment) -> int:
        """The size of the file with these types, if it records no importance matrix."""
        return self.model.file_size(types | self.fallbacks)

    def max_file_size(self, types: Assignment) -> int:
        """An upper bound on the size of the file that we would write with these types."""
        metadata = _IMATRIX_METADATA_BYTES if self.use_imatrix else 0
        return self.min_file_size(types) + metadata

    def preset_size(self, preset: str) -> int:
        """The size of the file that a preset gives."""
        return self.min_file_size(self.presets[preset])


def find_candidates(request: QuantizeRequest, quantizer: LlamaQuantize) -> Candidates:
    """Work out the search space and the size limit, and refuse a limit that cannot be reached.

    This leaves an empty importance matrix in the quantizer's folder, as some dry runs need one.
    """
    assert request.gguf is not None  # the converter has run
    write_imatrix(quantizer.folder / IMATRIX_FILE, {})
    model, typical_types = _open_model(request.gguf, quantizer)
    native = {name: tensor.ggml_type for name, tensor in model.tensors.items() if tensor.is_native}
    tensors = {
        name: tensor
        for name, tensor in model.tensors.items()
        if is_quantized(typical_types[name]) and name not in native
    }
    if not tensors:
        raise FileError("No tensor of the model can be quantized: rows need a multiple of 32 weights.")
    # Q8_0 stands for all types with blocks of 32 weights here, and Q4_K below for those with blocks of 256.
    fallbacks = native | {
        name: typical_types[name]
        for name, tensor in model.tensors.items()
        if tensor.rows > 1 and not tensor.fits("Q8_0")
    }

    _check_type_names(request)
    overrides = _resolve_overrides(request, tensors)
    planned = _plan_presets(request, quantizer, model.path, tensors)
    presets = {name: types | overrides for name, types in planned.items()}
    preset_sizes = {name: model.file_size(types | fallbacks) for name, types in presets.items()}
    baseline, limit = _baseline_and_limit(request, preset_sizes, model.weight_count)

    unused_tensors = model.unused_tensors

    def sizes_with(block_256_types: Sequence[str]) -> dict[str, dict[str, int]]:
        sizes = {}
        for name, tensor in tensors.items():
            if name in overrides:
                types = [overrides[name]]
            elif name in unused_tensors:  # which have no Fisher to choose by
                types = [_nearest_type(tensor, presets[baseline][name], request.types)]
            elif request.types:
                types = _types_that_fit(tensor, request.types)
            else:
                defaults = block_256_types if tensor.fits("Q4_K") else _BLOCK_32_TYPES
                types = _types_that_fit(tensor, [*defaults, presets[baseline][name], tensor.ggml_type])
            sizes[name] = {ggml_type: tensor.size_as(ggml_type) for ggml_type in types}
        return sizes

    candidates = Candidates(
        model, sizes_with(_BLOCK_256_TYPES), overrides, fallbacks, presets, baseline, limit
    )
    if limit < _TIGHT_LIMIT * candidates.max_file_size(candidates.smallest):
        candidates = replace(candidates, sizes=sizes_with(_TWO_BIT_TYPES + _BLOCK_256_TYPES))
    smallest = candidates.smallest
    if set(smallest.values()) == {"Q8_0"} and limit < candidates.max_file_size(smallest):
        candidates = replace(candidates, use_imatrix=False)  # Q8_0 uses none, and its record would not fit
    _check_limit(candidates)
    return candidates


def _open_model(path: Path, quantizer: LlamaQuantize) -> tuple[GGUFModel, Assignment]:
    """The unquantized model, and its types in a typical preset, which show what llama.cpp quantizes."""
    remedy = "Give the F16 or BF16 file that llama.cpp's convert_hf_to_gguf.py writes."
    if not path.is_file():
        raise FileError(f"There is no file {path}.\n{remedy}")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise FileError(f"{path} is not a GGUF file.\n{remedy}")

    typical_types = quantizer.dry_run(path, "Q4_K_M")  # before we read it, as this refuses a damaged file
    model = GGUFModel.read(path)
    for tensor in model.tensors.values():
        if is_quantized(tensor.ggml_type) and not tensor.is_native:
            raise FileError(f"{path} is quantized already: {tensor.name} is {tensor.ggml_type}.\n{remedy}")
    return model, typical_types


def _check_type_names(request: QuantizeRequest) -> None:
    override_types = [override.type for override in request.overrides]
    for name in (*request.types, *override_types):
        if not can_dequantize(name) or name == "Q8_K":  # which llama.cpp uses only for activations
            examples = ", ".join(dict.fromkeys((*_TWO_BIT_TYPES, *_BLOCK_256_TYPES, *_BLOCK_32_TYPES, "F16")))
            raise ArgumentError(f"{name} is not the type of a tensor.\nUse one such as {examples}.")


def _resolve_overrides(request: QuantizeRequest, tensors: Mapping[str, GGUFTensor]) -> Assignment:
    """The type of each tensor that one of the user's patterns matches. The first match wins."""
    types: Assignment = {}
    for override in request.overrides:
        names = [name for name in tensors if override.pattern.search(name)]
        if not names:
            raise ArgumentError(
                Phrase(
                    "{option} {pattern} matches no tensor that is quantized.",
                    option=Option("tensor_type"),
                    pattern=override.pattern.pattern,
                ),
                remedy=f"Their names are like {' and '.join(list(tensors)[:2])}.",
            )
        for name in names:
            types.setdefault(name, override.type)
            if not tensors[name].fits(types[name]):
                raise ArgumentError(
                    f"The rows of {name} have {tensors[name].columns} weights, which {types[name]} does not "
                    f"fit.\nUse one of {', '.join(_BLOCK_32_TYPES)}."
                )
    return types


def _plan_presets(
    request: QuantizeRequest, quantizer: LlamaQuantize, path: Path, tensors: Mapping[str, GGUFTensor]
) -> dict[str, Assignment]:
    """The types that the usual presets, and the one that the user named, would give to ``tensors``."""

    def plan(preset: str) -> Assignment:
        types = quantizer.dry_run(path, preset, "--imatrix", IMATRIX_FILE)
        return {name: types[name] for name in tensors}

    presets = {}
    for preset in _PRESETS:
        with suppress(LlamaQuantizeError):  # some fail on rows of an odd length
            presets[preset] = plan(preset)
    if request.like is None or request.like in presets:
        return presets

    like = Option("like", request.like)
    remedy = Phrase(
        "Use one such as {presets}, or give {size}.", presets=", ".join(presets), size=Option("size")
    )
    try:
        presets[request.like] = plan(request.like)
    except LlamaQuantizeError as error:
        cause = Phrase("{like} is no preset for this file. {error}", like=like, error=error)
        raise ArgumentError(cause, remedy=remedy) from error
    if not _can_compare_with(request.like, set(presets[request.like].values())):
        raise ArgumentError(Phrase("{like} is no preset to compare with.", like=like), remedy=remedy)
    return presets


def _can_compare_with(preset: str, types: set[str]) -> bool:
    """Whether a preset quantizes anything, and the ``gguf`` package knows it and all of its ``types``."""
    if f"MOSTLY_{preset}" not in gguf.LlamaFileType.__members__:
        return False
    return all(map(can_dequantize, types)) and any(map(is_quantized, types))


def _baseline_and_limit(
    request: QuantizeRequest, preset_sizes: Mapping[str, int], weight_count: int
) -> tuple[str, int]:
    """The preset to compare with, and the most bytes that the file may have."""
    if request.like is not None:
        return request.like, preset_sizes[request.like]

    if request.size is not None:
        limit = request.size
    else:
        assert request.bits is not None
        limit = int(request.bits * weight_count / 8)
    nearest = min(preset_sizes, key=lambda preset: abs(preset_sizes[preset] - limit))
    return nearest, limit


def _types_that_fit(tensor: GGUFTensor, types: Sequence[str]) -> list[str]:
    fitting = [ggml_type for ggml_type in types if tensor.fits(ggml_type)]
    if not fitting:
        raise ArgumentError(
            Phrase(
                "The rows of {name} have {columns} weights, which none of {types} fits.",
                name=tensor.name,
                columns=tensor.columns,
                types=Option("types"),
            ),
            remedy=f"Add one of {', '.join(_BLOCK_32_TYPES)}.",
        )
    return fitting


def _nearest_type(tensor: GGUFTensor, wanted: str, allowed: Sequence[str]) -> str:
    """The type ``wanted``, or the nearest in size if the user allows only others."""
    if not allowed or wanted in allowed:
        return wanted
    size = tensor.size_as(wanted)
    return min(_types_that_fit(tensor, allowed), key=lambda other: abs(tensor.size_as(other) - size))


def _check_limit(candidates: Candidates) -> None:
    smallest = candidates.max_file_size(candidates.smallest)
    if candidates.limit < smallest:
        bits = 8 * smallest / candidates.model.weight_count
        raise ArgumentError(
            f"The file cannot be made as small as {format_size(candidates.limit)}: the "
            f"smallest types take {format_size(smallest)}, or {bits:.2f} bits a weight.",
            remedy=Phrase("Ask for {size} or more.", size=Option("size", smallest)),
        )
