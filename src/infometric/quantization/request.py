"""The arguments of one quantization, parsed and checked.

`infometric.quantize` and the command each build a `QuantizeRequest`, so both get the same checks. This module
does not import torch, so that the command reports a mistake at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from infometric.core.errors import ArgumentError, check_count
from infometric.core.wording import PYTHON, Option, Phrase, Vocabulary
from infometric.hf.input_files import loaded_files, model_files
from infometric.hf.options import DataOptions, ModelOptions
from infometric.quantization.arguments import TypeOverride, is_number_between

if TYPE_CHECKING:
    from infometric.metric.base import Metric

DEFAULT_QUANTIZER = "llama-quantize"
DEFAULT_TOKENS = 2**13
TOKENS_PER_BATCH = 512  # unless the user gives a batch size
MAX_BITS = 64


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    """What to quantize, to what size, and which files to write.

    `infometric.quantize` describes the attributes that have the names of its keywords.

    Attributes:
        model: The model, and how to load it.
        data: The calibration data, and how to read it. Its batch size is not used; see ``batch_size``.
        data_files: The files or folders that the data is read from.
        gguf: The unquantized GGUF. If it is None and the output is a GGUF, the converter makes one.
        overrides: The parsed ``tensor_type``.
        batch_size: Examples per batch, or None for batches of about `TOKENS_PER_BATCH` tokens.
        vocabulary: Whether the report and the Fisher's notes name options as Python keywords or as flags.
    """

    model: ModelOptions
    data: DataOptions
    data_files: tuple[Path, ...]
    output: Path
    overwrite: bool
    scheme: str | None
    gguf: Path | None
    converter: str | None
    like: str | None
    size: int | None
    bits: float | None
    files_only: bool
    report: Path | None
    fisher: "Path | Metric | None"
    save_fisher: Path | None
    tokens: int | None
    types: tuple[str, ...]
    overrides: tuple[TypeOverride, ...]
    llama_quantize: str
    batch_size: int | None
    progress: bool | None
    vocabulary: Vocabulary = PYTHON

    def __post_init__(self) -> None:
        if self.is_gguf:
            self._check_gguf_options()
        else:
            self._check_folder_options()
        if [self.scheme, self.like, self.size, self.bits].count(None) != 3:
            raise ArgumentError(
                Phrase(
                    "Give one of {named}, {size} and {bits}.",
                    named=Option("like" if self.is_gguf else "scheme"),
                    size=Option("size"),
                    bits=Option("bits"),
                )
            )
        if self.fisher is not None and (self.save_fisher or self.tokens):
            raise ArgumentError(
                Phrase(
                    "{save_fisher} and {tokens} do not apply with {fisher}.",
                    save_fisher=Option("save_fisher"),
                    tokens=Option("tokens"),
                    fisher=Option("fisher"),
                )
            )

        if self.bits is not None and not is_number_between(self.bits, 0, MAX_BITS):
            raise ArgumentError(f"bits must be a number from 0 to {MAX_BITS}, not {self.bits!r}.")
        for name in ("files_only", "overwrite"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.tokens is not None:
            check_count("tokens", self.tokens)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)

    def _check_gguf_options(self) -> None:
        if self.scheme:
            raise ArgumentError(
                Phrase(
                    "{scheme} is for a compressed-tensors folder, and {reason} asks for a GGUF file.",
                    scheme=Option("scheme"),
                    reason=self._reason_for_gguf,
                ),
                remedy=Phrase(
                    "For llama.cpp give {like} in its place. For vLLM or transformers, name a folder.",
                    like=Option("like", "Q4_K_M"),
                ),
            )
        if self.gguf and self.converter:
            raise ArgumentError(
                Phrase(
                    "{converter} makes the file that {gguf} names. Give only one of them.",
                    converter=Option("converter"),
                    gguf=Option("gguf"),
                )
            )

    def _check_folder_options(self) -> None:
        if self.files_only or self.llama_quantize != DEFAULT_QUANTIZER:
            raise ArgumentError(
                Phrase(
                    "{option} is for a GGUF file, and {output} would be a compressed-tensors folder.",
                    option=Option("files_only" if self.files_only else "llama_quantize"),
                    output=self.output,
                ),
                remedy="Leave it out, or end the output's name in .gguf.",
            )
        if self.scheme and self.types:
            raise ArgumentError(
                Phrase(
                    "{types} limits a choice, and {scheme} leaves none. Give only one of them.",
                    types=Option("types"),
                    scheme=Option("scheme"),
                )
            )

    @property
    def is_gguf(self) -> bool:
        """Whether the output is a GGUF file. Otherwise it is a compressed-tensors folder."""
        return self._reason_for_gguf is not None

    @property
    def _reason_for_gguf(self) -> Option | str | None:
        if self.output.name.lower().endswith(".gguf"):
            return f"the name {self.output}"
        return next((Option(name) for name in ("gguf", "converter", "like") if getattr(self, name)), None)

    @property
    def seed(self) -> int:
        return self.data.seed

    @property
    def token_budget(self) -> int | None:
        """About how many tokens to compute the Fisher on, or None for all examples that are read."""
        if self.tokens is not None:
            return self.tokens
        return None if self.data.max_examples else DEFAULT_TOKENS

    @property
    def progress_if_slow(self) -> bool | None:
        """``progress`` for a step that is usually brief. True becomes None: a bar only if it is slow."""
        return None if self.progress else self.progress

    @property
    def files(self) -> dict[str, Path]:
        """The files to write, under their keys in the result and in the command's JSON."""
        if self.files_only:
            stem = self.output.parent / self.output.name.removesuffix(".gguf")
            files = {"imatrix": Path(f"{stem}.imatrix.gguf"), "types_file": Path(f"{stem}.types.txt")}
        else:
            files = {"output": self.output}
        if self.report:
            files["report"] = self.report
        if self.save_fisher:
            files["fisher"] = self.save_fisher
        return files

    @property
    def inputs(self) -> list[Path]:
        """The files and folders of the model, the data and the Fisher."""
        model = self.model
        inputs = [*self.data_files, *model_files(model.name, model.base_model)]
        inputs += loaded_files(model.model, model.tokenizer)
        if self.converter:
            inputs.append(Path(self.converter))
        if isinstance(self.fisher, Path):
            inputs.append(self.fisher)
        return inputs
