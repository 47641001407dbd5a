"""Where the files of a model and its data are, so that no output lands on them. Nothing is loaded."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def model_files(*names: str | None) -> list[Path]:
    """The folders that models or adapters with these names are read from, with those of their base models."""
    folders = [Path(name) for name in names if name]
    for folder in list(folders):
        with suppress(OSError, ValueError, LookupError, TypeError):  # the loading will report it
            config = json.loads((folder / "adapter_config.json").read_bytes())
            folders.append(Path(config["base_model_name_or_path"] or folder))
    return [*folders, *_hub_caches()]


def loaded_files(*components: Any) -> list[Path]:
    """The folders that a model or a tokenizer was loaded from. Its weights may still be mapped from there."""
    names = [getattr(component, "name_or_path", None) for component in components]
    return [Path(name) for name in names if name and isinstance(name, str | os.PathLike)]


def data_files(data: Any) -> list[Path]:
    """The file or folder of the data: a path, an open file, or the Arrow files behind a ``Dataset``."""
    if isinstance(data, str | os.PathLike):
        return [Path(data), *([] if os.path.exists(data) else _hub_caches())]
    names = [getattr(data, "name", None)]
    with suppress(LookupError, TypeError):
        names += [file["filename"] for file in getattr(data, "cache_files", ())]
    return [Path(name) for name in names if isinstance(name, str)]


def _hub_caches() -> list[Path]:
    try:
        from huggingface_hub import constants
    except ModuleNotFoundError:
        return []
    datasets_cache = os.environ.get("HF_DATASETS_CACHE", Path(constants.HF_HOME, "datasets"))
    return [Path(constants.HF_HUB_CACHE), Path(datasets_cache)]
