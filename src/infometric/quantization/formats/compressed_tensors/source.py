"""The unquantized model, as a folder holds it: its tensors' keys and dtypes, its config and its other files.

A model that was loaded by name has such a folder, and whatever is not quantized is copied from there. That
keeps its dtypes, and what transformers does not load, such as a vision tower. A model that the caller loaded
may have changed since, so it is taken as it is in memory.
"""

import copy
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import cached_file

from infometric.core.errors import ArgumentError, ModelError
from infometric.hf.options import ModelOptions
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.hf.saved_model import SavedModel
from infometric.hf.ties import has_broken_ties
from infometric.metric.lazy_tensors import LazyTensors
from infometric.metric.margins import as_stack

CONFIG = "config.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

# What is copied. A model's folder may also hold logs and data, and the output is often published.
_SIDE_FILES = (
    *("generation_config.json", *_PROCESSOR_FILES, "chat_template.json", "*.jinja"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "tokenizer.model.*", "*.tiktoken"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
)
_TEMPLATES_FOLDER = "additional_chat_templates"


def check_source(options: ModelOptions) -> None:
    """Refuse a model that cannot become a folder, before any weights are loaded."""
    model: Any = options.model
    if not options.is_loaded:
        model, _ = Pretrained.named_by(options).model_without_weights(options.head)
    elif options.tokenizer is None:
        raise ArgumentError(
            "A loaded model needs its tokenizer, which goes into the folder.\nPass tokenizer=..."
        )

    config = getattr(model, "config", None)
    configs = (config, getattr(config, "text_config", None))
    if any(getattr(part, "quantization_config", None) for part in configs):
        raise ModelError(f"{options.name} is quantized already.\nGive the model that it was made from.")


class Source:
    """What goes into the folder apart from the quantized weights. Make it before the model is moved.

    Args:
        undo: Closes the files.
        options: How the model was loaded.
        model: The model, with any adapter merged in.

    Attributes:
        dtype: The dtype that the folder will be loaded in by default.
        config: The contents of ``config.json``, with what an adapter may have changed.
        tensors: The tensors under their keys in the folder. A tied weight is there once.
        keys: The key of each parameter that is stored as it is loaded, neither split nor rearranged.
        unloaded: The keys of the tensors that the model has no use for.
        experts: How each stack of experts is stored, as the `row_numbers` of its parts by their keys.
    """

    def __init__(self, undo: ExitStack, options: ModelOptions, model: Any) -> None:
        self.model = model
        self.name = options.name
        self._tokenizer = options.tokenizer
        pretrained = None if options.is_loaded else Pretrained.named_by(options)
        with quiet_transformers():
            self._saved = None if pretrained is None else SavedModel(undo, pretrained)
        self._files: Mapping[str, Tensor] = {} if self._saved is None else self._saved.tensors
        self._has_adapter = pretrained is not None and pretrained.adapter is not None
        if pretrained is not None:
            with suppress(ModelError):  # data of token ids needs none
                self._tokenizer = pretrained.tokenizer()
        self.dtype = self._default_dtype()
        self.config = self._config()

        state = model.state_dict(keep_vars=True)
        # Splitting a stack would copy it, so its layout is found from a stand-in.
        stacks = {name: state.pop(name) for name in list(state) if is_stack(name, state[name].shape)}
        self.experts = {name: self._layout({name: row_numbers(stack)}) for name, stack in stacks.items()}
        with_copies = self._layout(state)
        state = _without_tied_copies(model, state)
        loaded = self._layout(state)

        key_by_id = {id(tensor): key for key, tensor in loaded.items()}
        self.keys = {name: key_by_id[id(tensor)] for name, tensor in state.items() if id(tensor) in key_by_id}
        known = set(with_copies).union(*self.experts.values())
        self.unloaded = [key for key in self._files if key not in known]
        self._loaded = {key: tensor.detach() for key, tensor in loaded.items() if not self._is_copied(key)}
        self.tensors = LazyTensors(dict.fromkeys([*loaded, *self.unloaded]), self._tensor)

    def has(self, key: str) -> bool:
        """Whether the model came with a key. If not, transformers has renamed it in a way it cannot undo."""
        return self._saved is None or key in self._files

    def _config(self) -> dict[str, Any]:
        config = self._given_config()
        if self._saved is None:
            config["architectures"] = [type(self.model).__name__]
        config.pop("transformers_weights", None)
        config.pop("torch_dtype", None)
        config["dtype"] = str(self.dtype).removeprefix("torch.")

        text_config = config.get("text_config") or config
        if self._has_adapter:
            text_config["vocab_size"] = self.model.config.get_text_config().vocab_size
        if has_broken_ties(self.model) or not self.model.get_expanded_tied_weights_keys(all_submodels=True):
            config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False
        return config

    def _given_config(self) -> dict[str, Any]:
        saved = self._saved
        text = self.model.config.to_json_string() if saved is None else (saved.folder / CONFIG).read_bytes()
        config: dict[str, Any] = json.loads(text, object_hook=_without_origin)
        return config

    def write_side_files(self, folder: Path) -> None:
        """Write the tokenizer, the chat template, the settings of generation and of a processor, and code."""
        if self._saved is None:
            self._save_components(folder)
            return
        has_code = any(b'"auto_map"' in path.read_bytes() for path in self._saved.folder.glob("*config.json"))
        patterns = [*_SIDE_FILES, *getattr(self._tokenizer, "vocab_files_names", {}).values()]
        if has_code:
            patterns.append("*.py")
        for name, path in self._saved.side_files.items():
            relative = Path(name)
            if relative.parent in (Path(), Path(_TEMPLATES_FOLDER)) and any(map(relative.match, patterns)):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)

    def _save_components(self, folder: Path) -> None:
        with quiet_transformers():
            for name in _PROCESSOR_FILES:  # which a tokenizer does not save
                with suppress(OSError, ValueError):
                    if path := cached_file(self.model.name_or_path, name, local_files_only=True):
                        shutil.copyfile(path, folder / name)
            copy.deepcopy(self._tokenizer).save_pretrained(folder)
            if self.model.can_generate():  # save_pretrained would refuse settings that merely have no effect
                self.model.generation_config.to_json_file(folder / "generation_config.json")
            if self.model.is_remote_code():
                custom_object_save(self.model, folder)
                custom_object_save(self.model.config, folder)

    def _layout(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._saved is not None:
            return self._saved.stored_layout(self.model, state)
        layout: dict[str, Tensor] = revert_weight_conversion(self.model, dict(state))
        return layout

    def _is_copied(self, key: str) -> bool:
        return key in self._files and not self._has_adapter

    def _tensor(self, key: str) -> Tensor:
        if key not in self._loaded:
            return self._files[key]
        tensor = self._loaded[key]
        if key in self._files:
            return tensor.to(self._files[key].dtype)
        return tensor.to(self.dtype) if self._saved and tensor.is_floating_point() else tensor

    def _default_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        if self._saved is not None:
            config = self._given_config()
            name = config.get("dtype") or config.get("torch_dtype")
            dtype = getattr(torch, name) if name else max(self._files.values(), key=Tensor.numel).dtype
        return dtype


def is_stack(name: str, shape: Sequence[int]) -> bool:
    """Whether a parameter holds a matrix for each expert of a mixture."""
    return as_stack(name, shape)[0] > 1


def row_numbers(stack: Tensor) -> Tensor:
    """A stand-in for a stack of matrices with two columns, both of which number all its rows."""
    matrices, rows, _ = stack.shape
    numbers = torch.arange(matrices * rows, dtype=torch.int32, device="cpu")
    return numbers.view(matrices, rows, 1).repeat(1, 1, 2)


def _without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """A config without the path that its model was once loaded from, which older releases saved."""
    return {key: value for key, value in config.items() if key != "_name_or_path"}


def _without_tied_copies(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    copies = {name for name, source in declared.items() if state.get(name) is state.get(source)}
    return {name: tensor for name, tensor in state.items() if name not in copies}
