"""The arguments of one quantization, parsed and checked.

`infometric.quantize` and the command each build a `QuantizeRequest`, so both get the same checks. This module
does not import torch, so that the command reports a mistake at once.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from infometric.core.errors import ArgumentError, check_count
from infometric.core.wording import PYTHON, Option, Phrase, Vocabulary
from infometric.core.writable import check_writable
from infometric.hf.options import DataOptions, ModelOptions
from infometric.quantization.arguments import TypeOverride, is_number_between

if TYPE_CHECKING:
    from infometric.metric.base import Metric

DEFAULT_TOKENS = 2**13
TOKENS_PER_BATCH = 512  # unless the user gives a batch size
MAX_BITS = 64

_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".model")


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    """What to quantize, to what size, and which files to write.

    `infometric.quantize` describes the attributes that have the names of its keywords.

    Attributes:
        model: The model, and how to load it.
        data: The calibration data, and how to read it. Its batch size is not used; see ``batch_size``.
        overrides: The parsed ``tensor_type``.
        batch_size: Examples per batch, or None for batches of about `TOKENS_PER_BATCH` tokens.
        vocabulary: Whether the report and the Fisher's notes name options as Python keywords or as flags.
    """

    model: ModelOptions
    data: DataOptions
    output: Path
    gguf: Path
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
        if [self.like, self.size, self.bits].count(None) != 2:
            raise ArgumentError(
                Phrase(
                    "Give one of {like}, {size} and {bits}.",
                    like=Option("like"),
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
        if not isinstance(self.files_only, bool):
            raise ArgumentError(f"files_only must be True or False, not {self.files_only!r}.")
        if self.tokens is not None:
            check_count("tokens", self.tokens)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)

    @property
    def seed(self) -> int:
        return self.data.seed

    @property
    def data_path(self) -> Path | None:
        """The data's file or folder, or None for data in memory."""
        data = self.data.data
        return Path(data) if isinstance(data, str | os.PathLike) else None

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

    def check_outputs(self) -> None:
        """Refuse an output that cannot be written, or that would replace an input or another output."""
        protected = [path for path in (self.data_path, self.gguf, self.fisher) if isinstance(path, Path)]
        model_folder = Path(self.model.name)
        protected += [path for path in model_folder.glob("*") if path.suffix in _MODEL_FILE_SUFFIXES]

        outputs = list(self.files.values())
        if self.files_only:  # we do not write the model, but the shell command that we return will
            outputs.insert(0, self.output)
        for path in outputs:
            check_writable(path, protected)
            protected.append(path)
