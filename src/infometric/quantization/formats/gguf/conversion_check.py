"""Check that a GGUF file was converted from the model, and find its tensors among the parameters."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from infometric.core.errors import ModelError
from infometric.core.short_names import short_name
from infometric.core.wording import Option, Phrase
from infometric.data.records import format_count
from infometric.quantization.calibration import Calibrator
from infometric.quantization.formats.gguf.candidates import Candidates
from infometric.quantization.formats.gguf.matching import TensorMatch, TensorMatcher
from infometric.quantization.formats.gguf.reading import GGUFModel
from infometric.quantization.request import QuantizeRequest
from infometric.run.progress import progress_bar

logger = logging.getLogger(__name__)

_REMEDY = "Convert this very model, or give the one that the file was made of."


@contextmanager
def untie_head_as_in(file: GGUFModel, model: Any) -> Iterator[None]:
    """If the file stores a tied head apart from the embedding, untie the model's head within the context.

    The two copies are rounded separately, so each needs its own Fisher.
    """
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    if not is_tied or "output.weight" not in file.tensors:
        yield
        return

    tied_weight = head.weight
    head.weight = nn.Parameter(tied_weight.detach().clone())
    try:
        yield
    finally:
        head.weight = tied_weight


def match_tensors(
    request: QuantizeRequest, candidates: Candidates, calibrator: Calibrator
) -> dict[str, TensorMatch]:
    """Find the tensors to quantize among the model's parameters, and refuse a file with other weights.

    The result leaves out the file's unused tensors, tensors of zeros, and those whose type the user has fixed
    if the model lacks them.
    """
    file = candidates.model
    _check_experts(file)
    logger.info(f"Comparing {short_name(file.path)} with the model ...")
    matcher = TensorMatcher(calibrator.model.named_parameters(), calibrator.rounded_to)
    unused_tensors = file.unused_tensors
    names = [
        name
        for name, tensor in file.tensors.items()
        if (name in candidates.sizes or tensor.is_native) and name not in unused_tensors
    ]

    matches = {}
    missing = []
    with progress_bar(len(names), request.progress_if_slow, "tensors") as advance:
        for name in names:
            match = matcher.match(file.tensors[name])
            if match is None:
                missing.append(name)
            elif match.parameters and name in candidates.sizes:
                matches[name] = match
            advance()

    mismatch = f"{short_name(file.path)} is not a conversion of {request.model.name}"
    # If nothing at all was found, it is another model, whichever types the user has fixed.
    may_be_missing = candidates.overrides if matches else {}
    required = [name for name in missing if name not in may_be_missing]
    if required:
        total = len(names)
        cause = f"{len(missing)} of its {total} tensors, such as {required[0]}, hold other values."
        raise ModelError(f"{mismatch}: {cause}", remedy=_remedy_for_missing(len(missing), total))

    if "output.weight" not in file.tensors and _has_own_head(calibrator.model):
        raise ModelError(
            f"{mismatch}: it uses the embedding as its head, and the model's head has other values.\n"
            f"{_REMEDY} For some architectures, such as Gemma, llama.cpp's converter drops a separate head."
        )

    layers = _layer_count(calibrator.model)
    if file.block_count < layers:
        raise ModelError(
            f"{mismatch}: it has {format_count(file.block_count, 'layer')}, not {layers}.\n{_REMEDY}"
        )

    if missing:
        logger.info(f"The predictions leave out {format_count(len(missing), 'tensor')} that the model lacks.")
    _log_special_tensors(candidates, matches)
    return matches


def _check_experts(file: GGUFModel) -> None:
    """Refuse transposed experts, whose values would be found in the model all the same."""
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or any("latent" in name for name in file.tensors):  # such experts are narrower
        return
    width = embedding.columns
    for name, tensor in file.tensors.items():
        if name.endswith("ffn_down_exps.weight") and tensor.rows != width and tensor.columns == width:
            raise ModelError(
                f"{name} is transposed in {short_name(file.path)}, which llama.cpp cannot load. The "
                "converter does that to Qwen3-VL's experts once transformers 5 has saved them.\n"
                "Give the model's files as they were released, or try a newer llama.cpp."
            )


def _log_special_tensors(candidates: Candidates, matches: Mapping[str, TensorMatch]) -> None:
    file = candidates.model
    if scaled := [name for name, match in matches.items() if match.is_scaled]:
        logger.info(
            f"The file has the model's weights times a factor in {_count_with_example(scaled)}. "
            "That is taken for a multiplier which the converter has folded in."
        )
    if native := [name for name, tensor in file.tensors.items() if tensor.is_native]:
        ggml_type = file.tensors[native[0]].ggml_type
        logger.info(f"What is in {ggml_type} already is kept as it is: {_count_with_example(native)}.")
    if unused := sorted((file.unused_tensors & candidates.sizes.keys()) - candidates.overrides.keys()):
        logger.info(
            "What the next token does not depend on, such as a block for multi-token prediction, gets its "
            f"type from {candidates.baseline}: {_count_with_example(unused)}."
        )


def _count_with_example(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors, such as {names[0]}"


def _remedy_for_missing(missing: int, total: int) -> str:
    if 2 * missing >= total:
        return _REMEDY
    return Phrase(
        "{remedy} If the converter has changed these tensors, fix their type with {option}.",
        remedy=_REMEDY,
        option=Option("tensor_type"),
    )


def _has_own_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings().weight
    return head is not None and not head.weight.equal(embedding.to(head.weight.device))


def _layer_count(model: Any) -> int:
    """The number of transformer layers, or zero if the config does not say."""
    return getattr(model.config.get_text_config(), "num_hidden_layers", 0)
