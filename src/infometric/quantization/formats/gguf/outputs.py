"""The files that quantizing to GGUF writes, and those that it must leave alone."""

import re
from pathlib import Path

import gguf

from infometric.core.file_kinds import FileKind
from infometric.core.outputs import Output, Outputs
from infometric.quantization.formats.gguf.candidates import IMATRIX_FILE
from infometric.quantization.formats.gguf.reading import GGUFModel
from infometric.quantization.outputs import outputs_of
from infometric.quantization.request import QuantizeRequest

_PART_NUMBER = re.compile(r"\d{5}(?=-of-\d{5}\.gguf$)")


def plan_outputs(request: QuantizeRequest, program: str) -> Outputs:
    """The request's outputs. The model is one even with ``files_only``, whose command will write it."""
    outputs = [Output(request.output, FileKind("a quantized model", _is_our_model))]
    if request.files_only:
        outputs.append(Output(request.files["imatrix"], FileKind("an importance matrix"), named=False))
        outputs.append(Output(request.files["types_file"], FileKind("a list of types"), named=False))

    inputs = [Path(program), *(_parts_of(request.gguf) if request.gguf else ())]
    return outputs_of(request, outputs, inputs)


def mark_without_imatrix(model: GGUFModel) -> str:
    """An override of metadata by which a later run knows a model as ours, if no importance matrix tells it.

    Such a file must fit the size of the preset Q8_0, which leaves no byte for a key of our own. So one key
    is set to the value that it has. That moves it between the two with which ``llama-quantize`` ends the
    metadata, where no other writer puts it.
    """
    return f"{model.architecture}.block_count=int:{model.block_count + model.multi_token_blocks}"


def _parts_of(model: Path) -> list[Path]:
    """A GGUF file, with the other parts if it is split. Their names differ only in a number."""
    series = _PART_NUMBER.sub("", model.name)
    siblings = model.parent.glob("*.gguf")
    return [model, *(file for file in siblings if _PART_NUMBER.sub("", file.name) == series)]


def _is_our_model(path: Path) -> bool:
    try:
        metadata = gguf.GGUFReader(path).fields
        architecture = metadata["general.architecture"].contents()
    except (ValueError, LookupError):
        return False

    if imatrix := metadata.get("quantize.imatrix.file"):
        return bool(imatrix.contents() == IMATRIX_FILE)
    last_keys = list(metadata)[-3:]
    return last_keys == ["general.quantization_version", f"{architecture}.block_count", "general.file_type"]
