"""Import optional dependencies, with an error that says which extra installs a missing one."""

import importlib
from typing import Any

from infometric.core.errors import InfometricError


class MissingExtraError(InfometricError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module, or raise an error with the command that installs it.

    Args:
        module: The module to import.
        extra: The extra of this package that installs it.
        purpose: The feature that needs it, as the subject of the error message.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs the package {package}, which is not installed.\n"
            f'In your clone of infometric, run: pip install ".[{extra}]"'
        ) from error
