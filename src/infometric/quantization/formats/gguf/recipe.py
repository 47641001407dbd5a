"""Make ``llama-quantize`` follow our choice of types, now or later.

The *recipe* is two small files: the importance matrix (how much the rounding error in each column counts),
and the list of each tensor's type. They are *staged*, that is, written into the scratch folder that the
quantizer runs in. From there they are either used to write the model, or exported for the user.
"""

import shlex
import shutil
from pathlib import Path

import gguf

from infometric.core.files import explaining_write_errors
from infometric.core.outputs import Outputs
from infometric.quantization.allocation import Assignment
from infometric.quantization.formats.gguf.candidates import IMATRIX_FILE, Candidates
from infometric.quantization.formats.gguf.llama_quantize import (
    BASE_PRESET,
    UPGRADE_ADVICE,
    LlamaQuantize,
    LlamaQuantizeError,
)
from infometric.quantization.formats.gguf.outputs import mark_without_imatrix
from infometric.quantization.formats.gguf.writing import write_types
from infometric.quantization.request import QuantizeRequest
from infometric.run.progress import progress_bar

_TYPES_FILE = "types.txt"  # in the quantizer's folder


def stage_types(types: Assignment, candidates: Candidates, quantizer: LlamaQuantize) -> None:
    """Write the list of types into the quantizer's folder, and check by a dry run that it is followed."""
    write_types(quantizer.folder / _TYPES_FILE, types | candidates.fallbacks)
    options = _quantizer_options(candidates, IMATRIX_FILE, _TYPES_FILE)
    planned = quantizer.dry_run(candidates.model.path, BASE_PRESET, *options)
    for name, ggml_type in types.items():
        if planned[name] != ggml_type:
            raise LlamaQuantizeError(
                f"{quantizer.program} would give {name} the type {planned[name]} when told {ggml_type}.\n"
                f"{UPGRADE_ADVICE}"
            )


def write_model(
    path: Path, types: Assignment, candidates: Candidates, quantizer: LlamaQuantize, progress: bool | None
) -> None:
    """Write the model with these types and the staged importance matrix, and check its size."""
    stage_types(types, candidates, quantizer)
    model = candidates.model
    options = _quantizer_options(candidates, IMATRIX_FILE, _TYPES_FILE)
    with progress_bar(len(model.tensors), progress, "tensors") as advance:
        quantizer.quantize(model.path, path, *options, on_tensor=advance)

    size = path.stat().st_size
    min_size = candidates.min_file_size(types)
    if not min_size <= size <= candidates.limit:
        raise LlamaQuantizeError(
            f"llama-quantize wrote {size:,} bytes, where {min_size:,} to {candidates.limit:,} were due.\n"
            "Check that the disk has room. Nothing has been replaced."
        )


def export_recipe(
    request: QuantizeRequest,
    outputs: Outputs,
    types: Assignment,
    candidates: Candidates,
    quantizer: LlamaQuantize,
) -> str:
    """Copy the recipe to the user's folder, and return the shell command that writes the model."""
    with explaining_write_errors(request.output):
        stage_types(types, candidates, quantizer)
    imatrix = request.files["imatrix"]
    types_file = request.files["types_file"]
    with outputs.write(imatrix) as new_imatrix, outputs.write(types_file) as new_types_file:
        shutil.copyfile(quantizer.folder / IMATRIX_FILE, new_imatrix)
        shutil.copyfile(quantizer.folder / _TYPES_FILE, new_types_file)

    options = _quantizer_options(candidates, imatrix, types_file)
    return shlex.join([quantizer.program, *options, str(request.gguf), str(request.output), BASE_PRESET])


def _quantizer_options(candidates: Candidates, imatrix: str | Path, types_file: str | Path) -> list[str]:
    options = []
    if candidates.use_imatrix:
        options += ["--imatrix", str(imatrix)]
    else:
        options += ["--override-kv", mark_without_imatrix(candidates.model)]
    options += ["--tensor-type-file", str(types_file)]

    # Label the model as the preset that it is compared with. Otherwise its metadata would name BASE_PRESET.
    file_type = gguf.LlamaFileType[f"MOSTLY_{candidates.baseline}"]
    options += ["--override-kv", f"general.file_type=int:{file_type.value}"]
    return options
