"""A model from a function in the user's own file, named as ``file.py:function``."""

import hashlib
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from infometric.cli.options import Inputs
from infometric.core.errors import ArgumentError
from infometric.data.opening import Data
from infometric.data.pixels import open_image
from infometric.data.records import Kind, Record, broken
from infometric.hf.subject import Subject, float_type, stack_arrays

_CONTRACT = "Return a torch.nn.Module, or a pair of that and a function from a list of examples to a batch."


def names_script(name: str) -> bool:
    """Whether MODEL names a Python file, and not a Hugging Face model."""
    return re.search(r"\.py(:[^:/\\]*)?$", name) is not None


def load_script(inputs: Inputs, data: Data) -> Subject:
    """Run the file, and call the function without arguments."""
    name, data = inputs.model, inputs.without_answers(data)
    kind = data.reader.kind
    file, _, function = name.rpartition(":")
    if not (file.endswith(".py") and function):
        raise ArgumentError(
            f"{name} names no function.\nName the one that builds the model, as in model.py:build."
        )
    if inputs.family is None:
        raise ArgumentError(
            f"{name} needs --family, to say what the output means.\nFor logits it is categorical."
        )
    path = Path(file)
    if not path.is_file():
        raise ArgumentError(f"There is no file {path}.\nCheck the path.")
    torch.manual_seed(inputs.seed)  # random weights must be the same on resuming, and on every rank
    build = getattr(_run(path), function, None)
    if not callable(build):
        raise ArgumentError(f"{path} has no function {function}.\nDefine it. {_CONTRACT}")
    built = build()
    model, prepare = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(model, nn.Module) or not (prepare is None or callable(prepare)):
        raise ArgumentError(f"{name} returned a {type(built).__name__}.\n{_CONTRACT}")
    if kind not in ("arrays", "images") and prepare is None:
        need = "padding" if kind == "token ids" else "a tokenizer"
        raise ArgumentError(f"{name} returned a model alone, and {kind} need {need}.\n{_CONTRACT}")
    if inputs.dtype:
        model.to(getattr(torch, inputs.dtype))
    definition = hashlib.sha256(path.read_bytes() + function.encode()).hexdigest()
    return Subject(model, inputs.family, data, _Collator(kind, prepare, float_type(model)), definition)


def _run(path: Path) -> object:
    """Import the file, so that it can import its neighbours and its ``__main__`` block does not run."""
    spec = importlib.util.spec_from_file_location("_infometric_model", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    code = compile(path.read_bytes(), path, "exec")  # not the loader's, which may use stale bytecode
    exec(code, vars(module))
    return module


@dataclass(frozen=True)
class _Collator:
    kind: Kind
    prepare: Callable[[list[Any]], Any] | None
    dtype: torch.dtype

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> Any:
        if self.prepare is not None:
            return self.prepare([self._example(record) for record in records])
        if self.kind == "images":
            return self._pixels(records)
        inputs, labels = stack_arrays(records, self.dtype)
        if len(inputs) == 1:
            return (*inputs.values(), labels)
        return inputs if labels is None else inputs | {"labels": labels}

    def _example(self, record: Record) -> Any:
        if self.kind == "images":
            return open_image(record.value)
        if self.kind in ("chats", "token ids"):
            return record.value.messages if self.kind == "chats" else record.value
        parts = record.value if self.kind == "texts" else [row.copy() for row in record.value.values()]
        if len(parts) == 1:
            return parts[0]
        return parts if self.kind == "texts" else dict(zip(record.value, parts, strict=True))

    def _pixels(self, records: Sequence[Record]) -> torch.Tensor:
        images = [np.asarray(open_image(record.value)) for record in records]
        for record, image in zip(records, images, strict=True):
            if image.shape != images[0].shape:
                raise broken(
                    record.value, None, f"its size differs from that of {records[0].value}. {_CONTRACT}"
                )
        return (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255).to(self.dtype)
