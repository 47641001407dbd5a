"""Make the unquantized GGUF of a Hugging Face model, with llama.cpp's script ``convert_hf_to_gguf.py``."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from infometric.core.errors import ArgumentError, InfometricError
from infometric.core.wording import Option, Phrase
from infometric.hf.options import ModelOptions
from infometric.quantization.formats.gguf.converter_input import original_folder, save_model
from infometric.quantization.formats.gguf.reading import GGUFModel

logger = logging.getLogger(__name__)

_SCRIPT = "convert_hf_to_gguf.py"
_NAMES = (_SCRIPT, "llama-convert-hf-to-gguf")  # the second is from `pip install` of llama.cpp's source
_SOURCE = "git clone --depth 1 https://github.com/ggml-org/llama.cpp"

_CODE_BARRIER = "untrusted-code"  # a file's name; see `_Converter._environment`
_CONSENT = "y\n" * 100  # to each of transformers' questions whether to run a model's code

_ERROR_LINE = re.compile(r"(?:ERROR:[\w.-]+:|[\w.]*(?:Error|Exception)\b|\S+: error:).*")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_PACKAGE_OF_MODULE = {"google": "protobuf", "yaml": "pyyaml"}
_MAX_QUOTED_CHARACTERS = 400  # of the log, in an error message


class ConverterError(InfometricError):
    """llama.cpp's converter has failed.

    Attributes:
        log: All that it printed.
    """

    log = ""


def find_converter(name: str | None) -> Path:
    """The converter's real path, from its path or that of its folder, or else from PATH."""
    if name is None:
        found = [shutil.which(known, os.R_OK) for known in _NAMES]
    elif Path(name).is_dir():
        found = [shutil.which(known, os.R_OK, path=name) for known in _NAMES]
    else:
        found = [name if Path(name).is_file() else shutil.which(name, os.R_OK)]

    for path in filter(None, found):
        return Path(path).resolve()  # the script imports the modules that lie beside it
    where = "on PATH" if name is None else f"at {name}"
    raise ArgumentError(
        f"A GGUF file starts from the output of llama.cpp's {_SCRIPT}, and there is none {where}.",
        remedy=Phrase(
            "Get it with `{source}`, and pass {converter}. If you have the model as an F16 or BF16 GGUF, "
            "name that with {gguf}.",
            source=_SOURCE,
            converter=Option("converter", "llama.cpp"),
            gguf=Option("gguf"),
        ),
    )


def convert(script: Path, options: ModelOptions, model: nn.Module, scratch: Path) -> Path:
    """Convert a model, and return the path of the file, which is all that stays in the folder ``scratch``.

    A named model is converted from its own files, which may hold more than transformers loads. Where those
    will not do, ``model`` is saved first: it is what ``options`` give, with any adapter merged in.
    """
    output = scratch.absolute() / "unquantized.gguf"
    with TemporaryDirectory(dir=scratch.absolute()) as temporary:
        converter = _Converter(script, options, Path(temporary), output)
        # The converter takes the name in the file's metadata from that of the folder.
        folder = converter.workspace / "model" / (Path(options.name).name.strip(".") or "model")
        folder.parent.mkdir()

        if original := original_folder(options):
            try:
                converter.convert(_link(folder, original))
                return output
            except ConverterError as error:
                # Old checkpoints have buffers, such as GPT-2's masks, that transformers no longer saves.
                if "Can not map tensor" not in error.log:
                    raise
            folder.unlink(missing_ok=True)

        save_model(options, model, folder)
        converter.convert(folder)
    return output


@dataclass(frozen=True)
class _Converter:
    """The script, with the model that it is to convert, an empty folder to run in, and the file to write."""

    script: Path
    model: ModelOptions
    workspace: Path
    output: Path

    def convert(self, folder: Path) -> None:
        """Convert a model's folder, without the multi-token blocks if it has no weights for them.

        That is so wherever transformers has saved such a model. Unless it is told, the converter then fails,
        or declares empty blocks, which llama.cpp refuses.
        """
        logger.info(f"Converting {self.model.name} to GGUF ...")
        try:
            self._run(folder)
        except ConverterError as error:
            if "mtp_layers" not in error.log:
                raise
            self._run(folder, "--no-mtp")
            return

        file = GGUFModel.read(self.output)
        has_empty_blocks = file.multi_token_blocks and not file.multi_token_tensors
        del file  # which maps the output into memory
        if has_empty_blocks:
            self._run(folder, "--no-mtp")

    def _run(self, folder: Path, *options: str) -> None:
        interpreter = [sys.executable] if self.script.suffix == ".py" else []
        arguments = [str(folder), "--outfile", str(self.output), "--outtype", _float_type(folder), *options]
        self.output.unlink(missing_ok=True)
        try:
            process = subprocess.run(
                [*interpreter, str(self.script), *arguments],
                env=self._environment(),
                input=_CONSENT if self.model.trust_remote_code else "",
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise ConverterError(
                f"{self.script} does not run: {error.strerror}.\nName llama.cpp's {_SCRIPT}."
            ) from error

        if process.returncode or not self.output.is_file():
            failure = self._explain_failure(process.returncode, process.stdout)
            failure.log = process.stdout
            raise failure

    def _environment(self) -> dict[str, str]:
        """The environment, in which transformers cannot run a model's code unless the user trusts it.

        For some architectures the converter passes ``trust_remote_code=True`` by itself. But transformers
        imports such code only from a copy in the folder ``HF_MODULES_CACHE``, so that is made a plain file.
        """
        if self.model.trust_remote_code:
            return dict(os.environ)
        barrier = self.workspace / _CODE_BARRIER
        barrier.touch()
        return os.environ | {"HF_MODULES_CACHE": str(barrier)}

    def _explain_failure(self, status: int, log: str) -> ConverterError:
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        cause = next(filter(_ERROR_LINE.fullmatch, reversed(lines)), "".join(lines[-1:]))
        cause = cause.removeprefix("ERROR:hf-to-gguf:")

        if not self.model.trust_remote_code and (_CODE_BARRIER in cause or "custom code" in cause):
            return ConverterError(
                f"The converter needs code that comes with {self.model.name}, which has not been run.",
                remedy=Phrase(
                    "Read it, and if you trust it pass {option}.", option=Option("trust_remote_code", True)
                ),
            )
        if status < 0:
            return ConverterError(
                f"The converter was ended by signal {-status}.\nCheck that memory suffices."
            )
        if status == 0:
            return ConverterError(f"{self.script} has written no file.\nName llama.cpp's {_SCRIPT}.")
        return ConverterError(
            f"{self.script.name} cannot convert {self.model.name}: {cause[:_MAX_QUOTED_CHARACTERS]}",
            remedy=_remedy(cause),
        )


def _remedy(cause: str) -> str:
    if match := _MISSING_MODULE.search(cause):
        if match[1] == "conversion":
            return f"The script needs the rest of llama.cpp's source beside it. Get that with `{_SOURCE}`."
        return f"Run `pip install {_PACKAGE_OF_MODULE.get(match[1], match[1])}`."
    if re.search(r"--no-(mtp|nextn)", cause):
        return "The config declares multi-token blocks that have no weights. Set their number to 0 there."
    if re.search(r"No space left|quota exceeded|File too large|requested and \d+ written", cause):
        return "The unquantized file is written beside the output. Make room, or put the output elsewhere."
    return Phrase(
        "Try a newer llama.cpp, or name an F16 or BF16 GGUF of the model with {gguf}.",
        gguf=Option("gguf"),
    )


def _float_type(folder: Path) -> str:
    """The type to convert to. By default the converter keeps the weights of an FP8 checkpoint in FP8."""
    config = json.loads((folder / "config.json").read_bytes())
    return "bf16" if config.get("quantization_config") else "auto"


def _link(path: Path, folder: Path) -> Path:
    """The folder under another path, or as it is where there are no symbolic links."""
    with suppress(OSError):
        path.symlink_to(folder.absolute(), target_is_directory=True)
        return path
    return folder
