"""Run llama.cpp's program ``llama-quantize``, and read its log."""

import errno
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from infometric.core.errors import ArgumentError, InfometricError
from infometric.core.wording import Option, Phrase
from infometric.quantization.request import DEFAULT_QUANTIZER

# The program needs a preset (a named mixture of types) even if it is told every tensor's type. This one gives
# all tensors the same type. With a mixed preset, some builds ignore a requested type that equals the preset's
# default.
BASE_PRESET = "Q8_0"

UPGRADE_ADVICE = "Use llama.cpp build 8606 or later."

# The log's line for one tensor. The new type is in parentheses at the end, if the type changes.
_TENSOR_LINE = re.compile(
    r"\[ *\d+/ *\d+\] +(?P<name>\S+) +- \[.*?\], type = +(?P<old_type>\w+),.*?(?:\((?P<new_type>\w+)\))?$"
)
_ERROR_WORDS = re.compile(r"fail|error|invalid|abort|assert", re.IGNORECASE)
_FILE_SIZE_SIGNAL = 25  # SIGXFSZ, which Windows lacks
_MAX_QUOTED_CHARACTERS = 400  # of the log, in an error message


class LlamaQuantizeError(InfometricError):
    """``llama-quantize`` has failed, or has not followed its instructions."""


def find_program(name: str) -> str:
    """The absolute path of ``llama-quantize``, from a name on PATH, a path, or the folder that holds it."""
    path = None
    if Path(name).is_dir():
        path = shutil.which(DEFAULT_QUANTIZER, path=name)
    if path is None:
        path = shutil.which(name)
    if path is None:
        raise ArgumentError(
            f"There is no program {name} here.",
            remedy=Phrase(
                "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, and put its "
                "llama-quantize on PATH or name it with {option}.",
                option=Option("llama_quantize"),
            ),
        )
    return str(Path(path).absolute())


@dataclass(frozen=True)
class LlamaQuantize:
    """The program, and the folder that it runs in.

    The program records the importance matrix's path in the model. Options name their files relative to
    ``folder``, so that this record stays short.
    """

    program: str
    folder: Path

    def dry_run(self, model: Path, preset: str, *options: str) -> dict[str, str]:
        """The type that each tensor would get, by the tensor's name. Nothing is written."""
        log = self._run(["--dry-run", *options, str(model.absolute()), preset], on_tensor=lambda: None)
        types = {}
        for line in log:
            if match := _TENSOR_LINE.match(line):
                types[match["name"]] = (match["new_type"] or match["old_type"]).upper()
        if not types:
            raise LlamaQuantizeError(
                f"{self.program} lists no tensors.\nName the llama-quantize of llama.cpp."
            )
        return types

    def quantize(self, model: Path, output: Path, *options: str, on_tensor: Callable[[], None]) -> None:
        """Write ``model`` in the types that the options give, and call ``on_tensor`` after each tensor."""
        self._run([*options, str(model.absolute()), str(output.absolute()), BASE_PRESET], on_tensor)

    def _run(self, arguments: list[str], on_tensor: Callable[[], None]) -> list[str]:
        """Run the program to its end, and return the lines of its log."""
        try:
            process = subprocess.Popen(
                [self.program, *arguments],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise LlamaQuantizeError(
                f"{self.program} does not run: {error.strerror}.\nInstall it again."
            ) from error

        log = []
        with process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    log.append(line.rstrip())
                    if _TENSOR_LINE.match(log[-1]):
                        on_tensor()
            except BaseException:  # such as Ctrl-C, after which the program must not keep writing
                process.kill()
                raise

        if process.returncode == -_FILE_SIZE_SIGNAL:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        if process.returncode:
            raise LlamaQuantizeError(self._explain_failure(process.returncode, log))
        return log

    def _explain_failure(self, status: int, log: list[str]) -> str:
        if any(line.startswith("usage:") for line in log):
            return f"{self.program} lacks an option or a type.\n{UPGRADE_ADVICE}"
        # Lines with "- kv" list the model's metadata, which may hold any word.
        error_lines = [line for line in log if _ERROR_WORDS.search(line) and "- kv" not in line]
        cause = " ".join(error_lines[:2] or log[-1:])
        message = f"llama-quantize ended with status {status}: {cause[:_MAX_QUOTED_CHARACTERS]}"
        if "iostream error" in cause:  # all that C++ says of a failed write
            message += "\nIt could not write its output. Check that the disk has room."
        return message
