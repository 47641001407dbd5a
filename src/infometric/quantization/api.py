"""`quantize`, the entry point: check the arguments, and hand over to the file format's pipeline."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from infometric.core.errors import ArgumentError
from infometric.core.extras import require
from infometric.core.files import PathLike
from infometric.hf.input_files import data_files
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.text_batches import TextBatches
from infometric.metric.base import Metric
from infometric.quantization.arguments import (
    parse_overrides,
    parse_preset,
    parse_scheme,
    parse_size,
    parse_types,
)
from infometric.quantization.formats.gguf.llama_quantize import find_program
from infometric.quantization.request import DEFAULT_QUANTIZER, QuantizeRequest
from infometric.quantization.result import QuantizationResult


def quantize(
    model: PathLike | nn.Module,
    data: PathLike | Iterable[Any],
    output: PathLike,
    *,
    scheme: str | None = None,
    like: str | None = None,
    size: str | int | None = None,
    bits: float | None = None,
    gguf: PathLike | None = None,
    converter: PathLike | None = None,
    tokenizer: Any = None,
    types: str | Sequence[str] | None = None,
    tensor_type: Mapping[str, str] | str | Sequence[str] | None = None,
    tokens: int | None = None,
    fisher: PathLike | Metric | None = None,
    save_fisher: PathLike | None = None,
    files_only: bool = False,
    report: PathLike | None = None,
    overwrite: bool = False,
    llama_quantize: PathLike = DEFAULT_QUANTIZER,
    text_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    all_tokens: bool = False,
    pack: bool = False,
    no_header: bool = False,
    encoding: str | None = None,
    max_examples: int | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    base_model: PathLike | None = None,
    device: torch.device | str = "auto",
    checkpointing: str = "auto",
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    progress: bool | None = None,
) -> QuantizationResult:
    """Quantize a causal language model by its Fisher information, for vLLM, transformers or llama.cpp.

    The output is a GGUF file, for llama.cpp, if its name ends in ``.gguf`` or if ``like``, ``gguf`` or
    ``converter`` is given. Otherwise it is a compressed-tensors folder, for vLLM and transformers. It appears
    whole or not at all.

    A *type* is the format that a tensor is stored in, such as Q4_K in a GGUF file or W4A16 in a folder. Give
    all tensors one type with ``scheme``, or limit the size with one of ``like``, ``size`` and ``bits``: the
    types are then chosen for the least predicted KL divergence from the unquantized model.

    The keywords are the options of the command ``infometric quantize``. Status lines go to the logger
    ``"infometric"``, at the level INFO.

    Args:
        model: A Hugging Face model or a PEFT adapter, by its name or folder; or a loaded model. A loaded
            model runs on its own device and in its own dtype, and is left as it was. An adapter is merged
            into a copy of its base.
        data: Text like that which the model will see, in any form that `text_batches` takes: a path, the name
            of a data set on the Hub, or an iterable of strings, chats or records.
        output: The folder or the GGUF file to write.
        scheme: For a folder, the type of every linear layer but the head: ``"W4A16"`` or ``"W8A16"``.
        like: For a GGUF file, be no larger than this preset (one of llama.cpp's own mixtures of types), such
            as ``"Q4_K_M"``.
        size: Be no larger than this: a number of bytes, or a text such as ``"95MB"`` or ``"4GiB"``. Of a
            folder, all files count.
        bits: Take at most this many bits a weight: over the whole of a GGUF file, and in a folder over the
            layers that are quantized, with their scales.
        gguf: The same model as an F16, BF16 or F32 GGUF. Of a split file, name the first part. By default
            the converter makes one.
        converter: llama.cpp's ``convert_hf_to_gguf.py``. By default it is found on PATH.
        tokenizer: The tokenizer of a loaded model. It is copied, and never changed.
        types: Choose only among these types, as in ``["Q4_K", "Q6_K"]``.
        tensor_type: Fix the type of the tensors in whose names in the output a regular expression is found,
            as in ``{"token_embd": "Q8_0"}`` or ``"down_proj=W8A16"``. The preset gets the same types.
        tokens: Compute the Fisher on evenly spaced examples with about this many tokens. The default is
            8,192, or all that are read if ``max_examples`` is given, less those that are held out.
        fisher: Use this Fisher, a file or a `Metric`, and compute none. It must be of the same
            weights. If it does not record its tokens, ``data`` must be what it was computed on.
            This leaves out error feedback and the measured KL, and so does ``files_only``.
        save_fisher: Save the Fisher to this file, to reuse it for other sizes.
        files_only: Write no GGUF file, but two inputs for ``llama-quantize`` beside ``output``: the
            importance matrix and the list of types. The result's ``command`` then writes the model.
        report: Also write an HTML report to this file.
        overwrite: Whether to replace whatever is at an output's path. By default only an earlier output of
            the same kind is replaced. A file that the call reads never is.
        llama_quantize: llama.cpp's quantizer, or the folder that holds it. By default it is found on PATH.
        text_column: As for `text_batches`.
        answer_column: As for `text_batches`.
        all_tokens: As for `text_batches`.
        pack: As for `text_batches`.
        no_header: As for `text_batches`.
        encoding: As for `text_batches`.
        max_examples: As for `text_batches`.
        max_length: The number of tokens to cut texts to. By default none is cut, and a text beyond the
            model's limit is refused. With ``pack``, the length of a window: by default 512.
        batch_size: Examples per batch. By default a batch has about 512 tokens.
        base_model: The model that a named adapter goes on. By default, the one that its config names.
        device: Where a named model runs. ``"auto"`` takes a GPU if there is one, and spreads a model that
            does not fit it.
        checkpointing: Activation checkpointing for a named model: ``"on"``, ``"off"``, or ``"auto"`` to use
            it if memory would run out.
        dtype: The dtype to load a named model in. By default float32, or as saved above a billion parameters.
        trust_remote_code: Whether to run the Python code that comes with a named model.
        seed: The seed of the draws.
        progress: Whether to show progress bars. By default they appear on long steps in a terminal.

    Returns:
        The output's ``size``, its ``measured_kl`` and ``predicted_kl``, and the chosen ``types``. See
        `QuantizationResult`.

    Example:
        >>> import infometric as im
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> result = im.quantize(name, "text.txt", "out", scheme="W4A16")  # doctest: +SKIP
        >>> result = im.quantize(name, "text.txt", "out.gguf", like="Q4_K_M")  # doctest: +SKIP
    """
    if isinstance(data, TextBatches):
        raise ArgumentError(
            "data is the result of im.text_batches, and im.quantize makes its own batches.\n"
            "Pass the data and the options that you gave im.text_batches."
        )

    model_options = ModelOptions(
        model,
        tokenizer=tokenizer,
        head="causal-lm",
        base_model=None if base_model is None else _path_string("base_model", base_model),
        dtype=None if dtype is None else str(dtype),
        device=str(device),
        checkpointing=checkpointing,
        trust_remote_code=trust_remote_code,
    )
    data_options = DataOptions(
        data,
        text_column=text_column,
        answer_column=answer_column,
        no_header=no_header,
        encoding=encoding,
        max_examples=max_examples,
        max_length=max_length,
        pack=pack,
        all_tokens=all_tokens,
        seed=seed,
    )
    request = QuantizeRequest(
        model=model_options,
        data=data_options,
        output=Path(_path_string("output", output)),
        scheme=parse_scheme(scheme),
        gguf=_optional_path("gguf", gguf),
        converter=None if converter is None else _path_string("converter", converter),
        like=parse_preset(like),
        size=parse_size(size),
        bits=bits,
        files_only=files_only,
        report=_optional_path("report", report),
        overwrite=overwrite,
        fisher=fisher if isinstance(fisher, Metric) else _optional_path("fisher", fisher),
        save_fisher=_optional_path("save_fisher", save_fisher),
        tokens=tokens,
        types=parse_types(types),
        overrides=parse_overrides(tensor_type),
        llama_quantize=_path_string("llama_quantize", llama_quantize),
        batch_size=batch_size,
        data_files=tuple(data_files(data)),
        progress=progress,
    )
    return run_quantization(request)


def run_quantization(request: QuantizeRequest) -> QuantizationResult:
    """Find the format's tools, and then do the work. The command calls this too."""
    if not request.is_gguf:
        require("compressed_tensors", "quantize", "Quantizing to a folder")
        from infometric.quantization.formats.compressed_tensors.pipeline import quantize_to_folder

        return quantize_to_folder(request)

    program = find_program(request.llama_quantize)
    require("gguf", "quantize", "Quantizing to GGUF")
    from infometric.quantization.formats.gguf.pipeline import quantize_to_gguf  # needs the package gguf

    return quantize_to_gguf(request, program)


def _path_string(keyword: str, path: PathLike) -> str:
    """A path as it was written. A ``Path`` would turn "./llama-quantize" into a name to look up on PATH."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{keyword} must be a str or a Path, not {path!r}.")
    return os.fspath(path)


def _optional_path(keyword: str, path: PathLike | None) -> Path | None:
    return None if path is None else Path(_path_string(keyword, path))
