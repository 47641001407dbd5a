"""Safetensors files, written atomically and read with clear errors."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from infometric.core.errors import ArgumentError, InfometricError

PathLike = str | os.PathLike[str]


class FileError(InfometricError, OSError):
    """A file cannot be read or written, or does not hold what was expected."""


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A file to write, which then takes the place of ``path`` in one step.

    A reader, or a crash, sees the old file or the whole new one.
    """
    target = Path(os.path.realpath(_as_path(path)))  # write through a link, rather than replace it
    if target.exists() and not target.is_file():
        raise FileError(f"{path} is not a regular file.\nGive the name of the file itself.")
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        try:
            partial.touch(exist_ok=False)
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)  # safetensors would leave it to its owner alone
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise FileError(
            f"{path} could not be written: {getattr(error, 'strerror', None) or error}.\n"
            "Check that its folder exists, can be written to and has room. An older file there is unchanged."
        ) from error


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file, atomically."""
    with replacing(path) as partial:
        save_file(_separate(tensors), partial, dict(metadata))


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, on the CPU, and its metadata."""
    with _opened(path) as file:
        # Copies, since a mapped tensor would change with the file, or fault if that shrank.
        return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata() or {}  # noqa: SIM118


def read_metadata(path: PathLike) -> dict[str, str]:
    """A file's metadata, without reading its tensors."""
    with _opened(path) as file:
        return file.metadata() or {}


def _as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"The path is a {type(path).__name__}.\nGive a file's name, as a str or a Path.")
    return Path(path)


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    try:
        if found := _as_path(path).is_file():
            with safe_open(os.fspath(path), "pt") as file:
                yield file
    except SafetensorError as error:
        raise FileError(
            f"{path} is truncated, or is not a safetensors file ({error}).\n"
            "Copy or compute it again. Pickles, such as those of torch.save, are never read."
        ) from error
    except OSError as error:
        raise FileError(f"{path} could not be read: {error}.\nCheck its permissions.") from error
    if not found:
        raise FileError(f"There is no file {path}.\nCheck the path.")


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous tensors on the CPU that share no memory, as safetensors demands."""
    separate, seen = {}, set()
    for key, tensor in tensors.items():
        plain = tensor.detach().cpu()
        storage = plain.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != plain.nbytes or not plain.is_contiguous():
            plain = plain.clone(memory_format=torch.contiguous_format)
        seen.add(plain.untyped_storage().data_ptr())
        separate[key] = plain
    return separate


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's numbers in row-major order, as a file holds them."""
    plain = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data
