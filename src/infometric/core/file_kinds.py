"""The kinds of output that infometric writes, and how to recognise an earlier one by its contents."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_PAGE_END_BYTES = 1000

# The files by which transformers and PEFT load a model from a folder. Stale ones are deleted, so no wider
# pattern will do: it would match a user's model.safetensors.bak or tokenizer.py.
_MODEL_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model-?????-of-?????.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class FileKind:
    """A kind of output.

    Attributes:
        name: What messages call it, as in "a report".
        is_ours: Whether infometric wrote a file as this kind. None if that cannot be told.
        parts: If the output is a folder, patterns of the files that would mix with a newer one's.
    """

    name: str
    is_ours: Callable[[Path], bool] | None = None
    parts: tuple[str, ...] = ()

    @property
    def is_folder(self) -> bool:
        return bool(self.parts)

    def has_part(self, path: Path) -> bool:
        """Whether a file has the name of one of the `parts`."""
        return any(path.match(pattern) for pattern in self.parts)


def safetensors_header(path: Path) -> bytes:
    """The JSON at the start of a safetensors file. Of any other file, nothing or some of its bytes."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return file.read(size) if size <= _MAX_HEADER_BYTES else b""


def _is_result(path: Path) -> bool:
    try:
        return "infometric_format" in json.loads(safetensors_header(path))["__metadata__"]
    except (ValueError, LookupError, TypeError):
        return False


def _is_report(path: Path) -> bool:
    """Every page ends with a table of settings, whose last row says what wrote it."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _PAGE_END_BYTES))
        return b"<dt>report by</dt><dd>infometric " in file.read()


RESULT = FileKind("a result", _is_result)
REPORT = FileKind("a report", _is_report)
MODEL_FOLDER = FileKind("a model", parts=_MODEL_FILES)
