"""Import what only an extra installs."""

import importlib
from typing import Any

from infometric.core.errors import InfometricError


class MissingExtraError(InfometricError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error with the command that installs it. ``purpose`` is the message's subject."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs the package {package}, which is not installed.\n"
            f'In your clone of infometric, run: pip install ".[{extra}]"'
        ) from error
