"""Load a model from a function in the user's own file, named as ``file.py:function``.

The file is run like a program: it extends ``sys.path``, and torch's global generator is seeded for it. So
this belongs to the command, and not to the library.
"""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric.cli.messages import say
from infometric.core.errors import ArgumentError
from infometric.data.opening import Data
from infometric.data.pixels import open_image
from infometric.data.records import Record, RecordKind, data_error
from infometric.hf.arrays import input_dtype, stack_arrays
from infometric.hf.batches import ExampleCounts
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.preprocessing import PreparedData
from infometric.hf.workload import Workload

#: The script's own function from a list of examples to a batch.
MakeBatch = Callable[[list[Any]], Any]

_WHAT_TO_RETURN = (
    "Return a torch.nn.Module, or a pair of that and a function from a list of examples to a batch."
)


def load_script(model_options: ModelOptions, data_options: DataOptions, data: Data) -> Workload:
    """Run the file, and call its function without arguments."""
    name = model_options.name
    say(f"Loading {name} ...")
    data_options.refuse_token_options()
    if model_options.base_model:
        raise ArgumentError("--base-model applies only to a PEFT adapter.\nLeave it out.")

    file, _, function_name = name.rpartition(":")
    if not (file.endswith(".py") and function_name):
        raise ArgumentError(
            f"{name} names no function.\nName the one that builds the model, as in model.py:build."
        )
    if model_options.family is None:
        raise ArgumentError(
            f"{name} needs --family, to say what the output means.\nFor logits it is categorical."
        )
    path = Path(file)
    if not path.is_file():
        raise ArgumentError(f"There is no file {path}.\nCheck the path.")

    torch.manual_seed(data_options.seed)  # random weights must be the same on resuming, and on every rank
    model, make_batch = _build(path, function_name, name)
    if model_options.dtype:
        model.to(getattr(torch, model_options.dtype))

    def prepare(options: DataOptions, data: Data) -> PreparedData:
        data = options.without_answers(data)
        kind = data.reader.kind
        if make_batch is None and kind not in ("arrays", "images"):
            needed = "padding" if kind == "token ids" else "a tokenizer"
            raise ArgumentError(
                f"{name} returned a model alone, and {kind} need {needed}.\n{_WHAT_TO_RETURN}"
            )
        return PreparedData(data, _ScriptCollator(kind, make_batch, input_dtype(model)))

    prepared = prepare(data_options, data)
    # A checkpoint compares this, to notice that the script has changed.
    definition = hashlib.sha256(path.read_bytes() + function_name.encode()).hexdigest()
    return Workload(model_options, data_options, model, model_options.family, prepared, definition, prepare)


def _build(path: Path, function_name: str, model_name: str) -> tuple[nn.Module, MakeBatch | None]:
    """Call the script's function, and check what it returns."""
    function = getattr(_import_file(path), function_name, None)
    if not callable(function):
        raise ArgumentError(f"{path} has no function {function_name}.\nDefine it. {_WHAT_TO_RETURN}")

    returned = function()
    model = returned
    make_batch = None
    if isinstance(returned, tuple) and len(returned) == 2:
        model, make_batch = returned
    if not isinstance(model, nn.Module) or not (make_batch is None or callable(make_batch)):
        raise ArgumentError(f"{model_name} returned a {type(returned).__name__}.\n{_WHAT_TO_RETURN}")
    return model, make_batch


def _import_file(path: Path) -> ModuleType:
    """Import a file, so that it can import its neighbours and its ``__main__`` block does not run."""
    spec = importlib.util.spec_from_file_location("_infometric_model", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.resolve().parent))

    # Compile the source here, because the spec's loader may use stale bytecode.
    code = compile(path.read_bytes(), path, "exec")
    exec(code, vars(module))
    return module


@dataclass(frozen=True)
class _ScriptCollator:
    """Makes batches with the script's own function. Without one, it stacks arrays or images."""

    data_kind: RecordKind
    make_batch: MakeBatch | None
    dtype: torch.dtype

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> Any:
        if self.make_batch is not None:
            return self.make_batch([self._example(record.value) for record in records])
        if self.data_kind == "images":
            return self._stack_images(records)

        inputs, labels = stack_arrays(records, self.dtype)
        if len(inputs) == 1:
            (only_input,) = inputs.values()
            return only_input, labels
        if labels is not None:
            inputs["labels"] = labels
        return inputs

    def _example(self, value: Any) -> Any:
        """A record's value as the script's function gets it. A single text or array comes by itself."""
        if self.data_kind == "images":
            return open_image(value)
        if self.data_kind == "chats":
            return value.messages
        if self.data_kind == "token ids":
            return value
        if self.data_kind == "texts":
            return value[0] if len(value) == 1 else value

        arrays = {name: array.copy() for name, array in value.items()}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays

    def _stack_images(self, records: Sequence[Record]) -> Tensor:
        """Pixels ``(images, 3, height, width)`` from 0 to 1."""
        images = [np.asarray(open_image(record.value)) for record in records]
        for record, image in zip(records, images, strict=True):
            if image.shape != images[0].shape:
                cause = f"its size differs from that of {records[0].value}. {_WHAT_TO_RETURN}"
                raise data_error(record.value, row=None, message=cause)
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        return (pixels / 255).to(self.dtype)
