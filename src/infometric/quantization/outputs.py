"""The outputs that quantizing has in every format, and the room that it needs on the disk."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from infometric.core.file_kinds import REPORT, RESULT
from infometric.core.files import FileError
from infometric.core.outputs import Output, Outputs
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import format_size

logger = logging.getLogger(__name__)


def outputs_of(request: QuantizeRequest, own: Iterable[Output], inputs: Iterable[Path] = ()) -> Outputs:
    """A format's ``own`` outputs and ``inputs``, with those that any request may have."""
    outputs = list(own)
    if request.report:
        outputs.append(Output(request.report, REPORT))
    if request.save_fisher:
        outputs.append(Output(request.save_fisher, RESULT))
    return Outputs(outputs, [*request.inputs, *inputs], overwrite=request.overwrite)


def check_disk_space(request: QuantizeRequest, limit: int, needed: int) -> None:
    """Refuse to start on an output of at most ``limit`` bytes, unless ``needed`` bytes are free beside it."""
    folder = request.output.resolve().parent
    logger.info(f"At most {format_size(limit)}. This needs {format_size(needed)} of disk in {folder}.")
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise FileError(
            f"This needs {format_size(needed)} in {folder}, and {format_size(free)} are free.\n"
            "Make room, or put the output elsewhere."
        )
