"""Run llama.cpp's quantizer."""

import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from infometric.core.errors import InfometricError

# The preset beneath our types. Some builds put a mixture's own choice before a type that equals its default.
BASE = "Q8_0"

_TENSOR = re.compile(r"\[ *\d+/ *\d+\] +(\S+) +- \[.*?\], type = +(\w+),.*?(?:\((\w+)\))?$")
_COMPLAINT = re.compile(r"fail|error|invalid|abort|assert", re.IGNORECASE)


class ToolError(InfometricError):
    """``llama-quantize`` has failed, or has not done as it was told."""


@dataclass(frozen=True)
class Quantizer:
    """The program, and the folder that it works in. It records its arguments, so those stay short."""

    program: str
    folder: Path

    def plan(self, model: Path, preset: str, *options: str) -> dict[str, str]:
        """The type that it would give each tensor."""
        log = self._run(["--dry-run", *options, str(model.absolute()), preset], lambda: None)
        types = {found[1]: (found[3] or found[2]).upper() for found in map(_TENSOR.match, log) if found}
        if not types:
            raise ToolError(f"{self.program} lists no tensors.\nName the llama-quantize of llama.cpp.")
        return types

    def write(self, model: Path, output: Path, *options: str, advance: Callable[[], None]) -> None:
        """Quantize to the types that the options give, and call ``advance`` after each tensor."""
        self._run([*options, str(model.absolute()), str(output.absolute()), BASE], advance)

    def _run(self, arguments: list[str], advance: Callable[[], None]) -> list[str]:
        log = []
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
            raise ToolError(f"{self.program} does not run: {error.strerror}.\nInstall it again.") from error
        with process:
            try:
                for line in process.stdout or ():
                    log.append(line.rstrip())
                    if _TENSOR.match(log[-1]):
                        advance()
            except BaseException:
                process.kill()
                raise
        if not process.returncode:
            return log
        if any(line.startswith("usage:") for line in log):
            raise ToolError(f"{self.program} lacks an option or a type.\nUse llama.cpp build 8606 or later.")
        causes = [line for line in log if _COMPLAINT.search(line) and "- kv" not in line] or log[-1:]
        raise ToolError(
            f"llama-quantize ended with status {process.returncode}: {' '.join(causes[:2])[:400]}"
        )
