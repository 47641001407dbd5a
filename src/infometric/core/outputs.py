"""Decide what an output may replace. Every command, and every function that saves, writes through this.

1. An output never lands on anything that the run reads, by any name or link.
2. It replaces infometric's earlier output of the same kind, if the user named the path.
3. Anything else needs ``overwrite``.

These are checked before the work starts, and again when an output is moved into place. If a file is in the
way by then, it stays, and the output gets a free name beside it.
"""

import filecmp
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from infometric.core.errors import ArgumentError
from infometric.core.file_kinds import MODEL_FOLDER, FileKind
from infometric.core.files import (
    FileError,
    PathLike,
    as_path,
    atomic_write,
    clear_leftovers,
    lack_of_room,
    lock_output,
    move_into_place,
    real_path,
    staging,
)
from infometric.core.wording import Option, Phrase

logger = logging.getLogger(__name__)

_OVERWRITE = Option("overwrite", True)
_CONFIGS = ("config.json", "adapter_config.json")  # without which no model or adapter loads


@dataclass(frozen=True)
class Output:
    """A file or folder to write. ``named`` is False for a default path, or one that we have derived."""

    path: Path
    kind: FileKind
    named: bool = True


class Outputs:
    """The outputs of one run.

    Args:
        outputs: What it will write.
        inputs: The files and folders that it reads. A folder stands for all that is in it, except an earlier
            output of the same kind. The modules that have been imported count as inputs too.
        overwrite: Whether files that are not inputs may be replaced, whatever they hold.
    """

    def __init__(
        self, outputs: Iterable[Output], inputs: Iterable[PathLike] = (), *, overwrite: bool = False
    ) -> None:
        self._outputs = list(outputs)
        self._inputs = {real_path(path) for path in inputs}
        self._overwrite = overwrite
        self._diversions: list[str] = []

    def check(self) -> None:
        """Refuse an output that cannot be written, or that would replace what it must not."""
        targets = [real_path(output.path) for output in self._outputs]
        for output, target in zip(self._outputs, targets, strict=True):
            if targets.count(target) > 1:
                raise ArgumentError(
                    f"{output.path} is named twice, and would be overwritten.\nChoose another name."
                )
            _check_place(output, target)
            self._check_replaceable(output, target)

    def add_inputs(self, paths: Iterable[PathLike]) -> None:
        """Protect inputs that are known only once the run has begun."""
        self._inputs.update(map(real_path, paths))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Check the outputs, and lock them against other runs. Do the work and the writing inside.

        Raises:
            FileError: On leaving, if an output had to be given another name.
        """
        self.check()
        with ExitStack() as locks:
            for output in self._outputs:
                locks.enter_context(lock_output(output.path))
                clear_leftovers(real_path(output.path).parent)
            yield
        self.raise_if_diverted()

    @contextmanager
    def write(self, path: Path) -> Iterator[Path]:
        """Yield a temporary file or folder to write, which then becomes the output ``path``."""
        output = next(output for output in self._outputs if output.path == path)
        with staging(path, folder=output.kind.is_folder) as temporary:
            yield temporary
            target = real_path(path)
            if target == temporary:  # an enclosing call will move it
                return

            try:
                _check_type(output, target)
                self._check_replaceable(output, target)
            except ArgumentError as error:
                target = _free_name(target)
                self._diversions.append(f"{error.cause} It was kept, and the output is in {target}.")
            if target.is_dir() and any(target.iterdir()):
                self._update_folder(temporary, target, output.kind)
            else:
                move_into_place(temporary, target)

    def raise_if_diverted(self) -> None:
        """Raise an error that says where an output is, if it could not have its own name."""
        if self._diversions:
            raise FileError(" ".join(self._diversions), remedy="Move it to where you want it.")

    def _update_folder(self, new: Path, folder: Path, kind: FileKind) -> None:
        """Put an output into a folder that has files, so that a kill leaves the old or the new one whole.

        Several files cannot be replaced in one step, and the folder itself must stay: it may hold other
        files, or be a working directory. So until the last is in place, a subfolder has the new output too.
        """
        spare = _free_name(folder / "new")
        with atomic_write(spare, folder=True) as links:
            for file in _files_in(new):
                _link_or_copy(file, links / file.relative_to(new))
        try:
            _replace_parts(new, folder, kind)
        except OSError as error:
            self._diversions.append(f"{folder} is incomplete: {error}. The whole output is in {spare}.")
        else:
            shutil.rmtree(spare)

    def _check_replaceable(self, output: Output, target: Path) -> None:
        is_ours = _is_ours(output.kind, target)
        if self._is_input(target, is_ours):
            raise ArgumentError(
                f"{output.path} is among this run's inputs, which would be overwritten.",
                remedy="Choose another name.",
            )
        if self._overwrite or _is_vacant(target) or (is_ours and output.named):
            return

        if is_ours:
            cause = f"{output.path} exists already, and holds {output.kind.name} of an earlier run."
        elif output.kind.is_ours is None:
            cause = f"{output.path} exists already."
        else:
            cause = f"{output.path} exists already, and is not {output.kind.name} that infometric wrote."
        raise ArgumentError(
            cause, remedy=Phrase("Choose another name, or pass {option} to replace it.", option=_OVERWRITE)
        )

    def _is_input(self, target: Path, is_ours: bool) -> bool:
        if target in self._inputs:
            return True
        if not target.exists():  # a new model.safetensors would be loaded in place of a model's shards
            return target.parent in self._inputs and MODEL_FOLDER.has_part(target)

        replaced = _identities(_files_in(target))
        if is_ours:
            inputs: Iterable[PathLike] = self._inputs
        else:
            inputs = chain(_imported_files(), *map(_files_in, self._inputs))
        return bool(replaced) and not replaced.isdisjoint(_identities(inputs))


@contextmanager
def write_output(path: PathLike, kind: FileKind, *, overwrite: bool) -> Iterator[Path]:
    """Like `Outputs.write`, for a function that saves one file and has no work to lose."""
    output = Output(as_path(path), kind)
    outputs = Outputs([output], overwrite=overwrite)
    with outputs.write(output.path) as temporary:
        is_staged = temporary == real_path(path)  # by an enclosing call, which checks the real target
        if output.path.is_file() and not is_staged:
            outputs.check()
        yield temporary
    outputs.raise_if_diverted()


def _check_place(output: Output, target: Path) -> None:
    """Refuse a path that nothing could be written to."""
    try:
        _check_type(output, target)
        with tempfile.TemporaryFile(dir=target.parent, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        if cause := lack_of_room(error):
            raise FileError(
                f"{output.path} cannot be written: {cause}.\nMake room there, or choose another place."
            ) from error
        cause = error.strerror if os.path.isdir(target.parent) else f"There is no folder {output.path.parent}"
        raise ArgumentError(f"{output.path} cannot be written: {cause}.\nChoose another place.") from error


def _check_type(output: Output, target: Path) -> None:
    if not target.exists():
        return
    if output.kind.is_folder and not target.is_dir():
        raise ArgumentError(f"{output.path} exists already, and is no folder.", remedy="Name a folder.")
    if not output.kind.is_folder and not target.is_file():
        raise ArgumentError(f"{output.path} is a folder or a device.", remedy="Name a file.")
    if not os.access(target, os.W_OK):
        raise ArgumentError(f"{output.path} is write-protected.", remedy="Choose another name.")


def _is_ours(kind: FileKind, target: Path) -> bool:
    try:
        return kind.is_ours is not None and kind.is_ours(target)
    except OSError:
        return False


def _is_vacant(target: Path) -> bool:
    """Whether there is nothing to lose: no file, or an empty one as from ``mktemp``, or an empty folder."""
    if target.is_dir():
        return not any(target.iterdir())
    return not target.exists() or target.stat().st_size == 0


def _files_in(path: Path) -> Iterator[Path]:
    """A file itself, or the files at any depth of a folder. Links to folders are followed, each once."""
    if not os.path.isdir(path):
        yield path
        return
    visited = {real_path(path)}
    for folder, subfolders, names in os.walk(path, followlinks=True):
        targets = {name: real_path(Path(folder, name)) for name in subfolders}
        subfolders[:] = [name for name, target in targets.items() if target not in visited]
        visited.update(targets.values())
        yield from (Path(folder, name) for name in names)


def _identities(files: Iterable[PathLike]) -> set[tuple[int, int]]:
    """The device and inode of each file that exists, which all its names and links share."""
    identities = set()
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            identities.add((status.st_dev, status.st_ino))
    return identities


def _imported_files() -> list[str]:
    """The files of the imported modules. They are thousands, too many to make a ``Path`` of each."""
    # Not getattr, on which a lazy module would import its contents.
    names = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    return [name for name in names if isinstance(name, str)]


def _free_name(target: Path) -> Path:
    """A name that is not taken, such as ``fisher.1.safetensors``."""
    names = (target.with_name(f"{target.stem}.{number}{target.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, destination)


def _replace_parts(new: Path, folder: Path, kind: FileKind) -> None:
    """Move a new output's files into a folder, in place of an older one's. No other file is lost.

    The config goes first and comes last, so that a mixture of two models never loads.
    """
    stale = [file for file in folder.iterdir() if kind.has_part(file) and not (new / file.name).exists()]
    files = [file.relative_to(new) for file in _files_in(new)]
    configs = [file for file in files if str(file) in _CONFIGS]

    for name in _CONFIGS:
        _remove_file(folder / name)
    for file in files:
        if file not in configs:
            _move_in(new / file, folder / file, kind)
    for file in stale:
        _remove_file(file)
    for file in configs:
        _move_in(new / file, folder / file, kind)


def _move_in(file: Path, destination: Path, kind: FileKind) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.exists() and not (kind.has_part(file) or filecmp.cmp(file, destination, False)):
        kept = destination.rename(_free_name(destination))
        logger.info(f"The {destination.name} that was in the folder is now {kept.name}.")
    file.replace(destination)


def _remove_file(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
