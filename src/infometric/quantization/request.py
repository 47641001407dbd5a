"""What ``infometric quantize`` has been asked for."""

import re
from dataclasses import dataclass
from pathlib import Path

from infometric.cli.options import Inputs


@dataclass(frozen=True, kw_only=True)
class Request(Inputs):
    """The inputs, with the size to reach and the files to write.

    Attributes:
        tokens: How many to sample from DATA; None for all.
        pins: Patterns of tensors' names, each with the type that the user has fixed for them.
        sized_batches: Whether the user has said how many examples a batch has.
    """

    gguf: Path
    like: str | None
    size: int | None
    bits: float | None
    output: Path
    files_only: bool
    report: Path | None
    as_json: bool
    fisher: Path | None
    save_fisher: Path | None
    tokens: int | None
    types: tuple[str, ...]
    pins: tuple[tuple[re.Pattern[str], str], ...]
    tool: str
    sized_batches: bool

    @property
    def files(self) -> dict[str, Path]:
        """All that is to be written, by its key in the JSON summary."""
        stem = self.output.parent / self.output.name.removesuffix(".gguf")
        recipe = {"imatrix": Path(f"{stem}.imatrix.gguf"), "types_file": Path(f"{stem}.types.txt")}
        extras = {"report": self.report, "fisher": self.save_fisher}
        main = recipe if self.files_only else {"output": self.output}
        return main | {key: path for key, path in extras.items() if path}
