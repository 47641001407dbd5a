"""The Fisher information of any PyTorch model, with error bars.

The public names are listed in ``_public``. They load on first use, because importing torch takes
seconds and ``infometric --help`` should not.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.3.0"

if _typing.TYPE_CHECKING:
    from infometric._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = _importlib.import_module("infometric._public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'infometric' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
