"""A model's folder as it is on disk, and how a loaded model's tensors go back into its layout.

transformers loads only the tensors that its class has, and renames and joins some of those. Saving the loaded
model would lose the rest, such as a vision tower or a head for multi-token prediction.
"""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from infometric.core.errors import ModelError
from infometric.core.extras import require
from infometric.hf.pretrained import Pretrained
from infometric.metric.lazy_tensors import LazyTensors

logger = logging.getLogger(__name__)

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_INDEX = "model.safetensors.index.json"
_CONFIGS = ("config.json", "adapter_config.json")

# The same weights in other formats, and a trainer's state: files that hold the model as it was before.
_OTHER_COPIES = (
    *("model.safetensors*", "model*-of-*.safetensors", "model.fp16.safetensors", "model.fp32.safetensors"),
    *("pytorch_model*.bin*", "consolidated*", "adapter_config.json", "adapter_model.*"),
    *("tf_model*", "flax_model*", "rust_model*", "model.ckpt*", "*.onnx*", "*.gguf", "*.tflite"),
    *("onnx/*", "openvino*", "coreml*", "*.mlmodel", "*.mlpackage/*", "original/*", "metal/*"),
    *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*", "global_step*"),
)

# What transformers prefers to the tokens and the template in tokenizer_config.json, and does not always save.
_TOKENIZER_OVERRIDES = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


class SavedModel:
    """The files of a model. For an adapter, they are its base model's, with its own laid over them.

    Args:
        undo: Closes the files.
        source: The model.

    Attributes:
        folder: The folder of the weights.
        shards: The tensors of each file of weights, by the name of the file. They are read on demand.
        tensors: Those of all shards together.
        side_files: All other files that belong with a changed model, by their relative paths.
        other_copies: The relative paths of the files that do not.
    """

    def __init__(self, undo: ExitStack, source: Pretrained) -> None:
        self._name = source.name
        folders = [_local_folder(source.name, source.revision)]
        if source.adapter:
            config = source.adapter.config
            folders.insert(0, _local_folder(config.base_model_name_or_path, config.revision))
        self.folder = folders[0]

        entry, shard_names = _weight_files(self.folder)
        self.shards = {name: open_weights(undo, self.folder / name) for name in shard_names}
        self._shard_of = {key: shard for shard in self.shards.values() for key in shard}
        self.tensors = LazyTensors(self._shard_of, lambda key: self._shard_of[key][key])

        files = dict(_files_in(self.folder))
        if source.adapter:  # whose card describes an adapter, and has the path of its base
            adapter_files = {name: path for name, path in _files_in(folders[1]) if name != "README.md"}
            if "tokenizer_config.json" in adapter_files:
                files = {name: path for name, path in files.items() if name not in _TOKENIZER_OVERRIDES}
            files |= adapter_files
        others = sorted(files.keys() - {entry, *self.shards})
        self.other_copies = [name for name in others if _is_other_copy(name, files[name])]
        self.side_files = {name: files[name] for name in others if name not in self.other_copies}

    def restore_precision(self, model: Any) -> None:
        """Undo the rounding of parameters that are stored in a wider dtype than the config names."""
        for key, tensor in self.stored_layout(model).items():
            if isinstance(tensor, nn.Parameter) and key in self._shard_of:
                stored = self.tensors[key]
                if stored.itemsize > tensor.itemsize and stored.to(tensor.dtype).equal(tensor):
                    tensor.data = stored.clone()

    def stored_layout(self, model: Any, state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """A loaded model's tensors, under the keys and in the shapes of the files where those have them.

        ``state`` stands in for the model's ``state_dict``, to lay out only a part of it.
        """
        from transformers.core_model_loading import revert_weight_conversion

        if state is None:
            state = model.state_dict(keep_vars=True)
        with torch.no_grad():
            tensors = revert_weight_conversion(model, dict(state))

        prefix = f"{model.base_model_prefix}."  # which transformers adds or removes as a class needs
        layout = {}
        for name, tensor in tensors.items():
            others = [key for key in (name.removeprefix(prefix), prefix + name) if key not in tensors]
            layout[next((key for key in (name, *others) if key in self._shard_of), name)] = tensor
        return layout

    def unloaded(self, model: Any) -> dict[str, Mapping[str, Tensor]]:
        """The keys of the tensors that ``model`` does not hold, each with the shard that has it."""
        layout = self.stored_layout(model)
        unloaded = {key: shard for key, shard in self._shard_of.items() if key not in layout}

        placed = {id(tensor) for key, tensor in layout.items() if key in self._shard_of}
        for name, tensor in layout.items():
            if id(tensor) in placed or not tensor.numel() or tensor.min() == tensor.max():
                continue
            if key := next((key for key, shard in unloaded.items() if _same(shard[key], tensor)), None):
                raise ModelError(
                    f"{self._name} stores {name} as {key}, by a rule that transformers cannot undo.\n"
                    "Load it and save it again with save_pretrained(), and merge that."
                )
        return unloaded

    def write_weights(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write tensors in these shards and dtypes, as safetensors. New ones go into the last shard."""
        count = len(self.shards)
        weight_map: dict[str, str] = {}
        total_size = 0
        for number, (name, shard) in enumerate(self.shards.items(), start=1):
            if not name.endswith(".safetensors"):
                name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            contents = {key: tensors[key].to(shard[key].dtype) for key in shard}
            if number == count:
                contents |= {key: tensors[key] for key in tensors if key not in self._shard_of}

            save_weights(contents, folder / name, {"format": "pt"})
            weight_map |= dict.fromkeys(contents, name)
            total_size += sum(tensor.nbytes for tensor in contents.values())

        if set(weight_map.values()) != {"model.safetensors"}:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def __contains__(self, key: str) -> bool:
        return key in self._shard_of


def open_weights(undo: ExitStack, path: Path) -> Mapping[str, Tensor]:
    """The tensors of a safetensors file or of a pickle, mapped into memory until ``undo`` closes."""
    if path.name.endswith(".safetensors"):
        file = undo.enter_context(safe_open(path, "pt"))
        return LazyTensors(dict.fromkeys(file.keys()), file.get_tensor)
    tensors: dict[str, Tensor] = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    return tensors


def save_weights(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None) -> None:
    """Write a safetensors file, in which tensors that share memory are stored twice."""
    separate = {}
    addresses = set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().contiguous()
        separate[key] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(separate, path, metadata)
    except SafetensorError as error:  # which is what a full disk raises
        raise OSError(str(error)) from error


def metadata_of(path: Path) -> dict[str, str] | None:
    """The metadata of a safetensors file; None if it is no such file."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError:
        return None


def _local_folder(name: str, revision: str | None) -> Path:
    """A model's folder, with the side files that transformers had no need to download."""
    if Path(name).is_dir():
        return Path(name)
    hub = require("huggingface_hub", "hf", "A model on the Hub")
    try:
        return Path(hub.snapshot_download(name, revision=revision, ignore_patterns=list(_OTHER_COPIES)))
    except OSError as error:
        cached = [hub.try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS]
        if not (config := next((path for path in cached if isinstance(path, str)), None)):
            raise ModelError(f"The files of {name} cannot be listed: {error}") from error
        logger.info(f"The Hub cannot be reached, so of {name} only the files in the cache are kept.")
        return Path(config).parent


def _weight_files(folder: Path) -> tuple[str, list[str]]:
    """The file that transformers loads, and the files of weights that this is or lists."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    entry = named or next(name for name in _WEIGHT_FILES if (folder / name).is_file())
    if not entry.endswith(".json"):
        return entry, [entry]

    shards = sorted(set(json.loads((folder / entry).read_bytes())["weight_map"].values()))
    if outside := [name for name in shards if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise ModelError(f"{entry} lists {outside[0]}, outside its folder.\nMove that file into the folder.")
    return entry, shards


def _files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file with its relative path, except in hidden folders and in those of other models."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if name[0] != "." and not _is_model(Path(parent, name))]
        for path in (Path(parent, name) for name in names):
            if path.is_file() and not path.name.startswith(".infometric-"):
                yield path.relative_to(folder).as_posix(), path


def _is_model(folder: Path) -> bool:
    """Whether a folder has a whole model or an adapter, as a trainer's checkpoints do."""
    config, adapter_config = (folder / name for name in _CONFIGS)
    is_whole = config.is_file() and b'"model_type"' in config.read_bytes()
    return is_whole or adapter_config.is_file()


def _is_other_copy(name: str, path: Path) -> bool:
    if any(fnmatch(name, pattern) for pattern in _OTHER_COPIES):
        return True
    return "infometric_format" in (metadata_of(path) or {})  # a Fisher of the old weights


def _same(stored: Tensor, loaded: Tensor) -> bool:
    return stored.shape == loaded.shape and stored.to(loaded.dtype).equal(loaded)
