"""The files that quantizing to GGUF writes, and those that it must leave alone."""

import re
from pathlib import Path

import gguf

from infometric.core.file_kinds import FileKind
from infometric.core.outputs import Output, Outputs
from infometric.quantization.formats.gguf.candidates import IMATRIX_FILE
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


def _parts_of(model: Path) -> list[Path]:
    """A GGUF file, with the other parts if it is split. Their names differ only in a number."""
    series = _PART_NUMBER.sub("", model.name)
    siblings = model.parent.glob("*.gguf")
    return [model, *(file for file in siblings if _PART_NUMBER.sub("", file.name) == series)]


def _is_our_model(path: Path) -> bool:
    try:
        return bool(gguf.GGUFReader(path).fields["quantize.imatrix.file"].contents() == IMATRIX_FILE)
    except (ValueError, LookupError):
        return False
