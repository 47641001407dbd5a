"""The folder that llama.cpp's converter reads: a model's own, or one that is saved for it."""

import copy
import json
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from infometric.core.errors import ArgumentError, ModelError
from infometric.hf.options import ModelOptions
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.hf.saved_model import SavedModel
from infometric.hf.ties import fold_adapter

_SENTENCEPIECE_FILE = "tokenizer.model"


def original_folder(options: ModelOptions) -> Path | None:
    """The folder that holds the whole model. A loaded model and an adapter have none."""
    if options.is_loaded or (files := _files_of(options)).adapter:
        return None
    _load(options)  # this fetches the weights, and refuses what could not be calibrated later
    with ExitStack() as undo:
        return SavedModel(undo, files).folder


def save_model(options: ModelOptions, folder: Path) -> None:
    """Save a model with its tokenizer, and with any adapter merged in. A loaded model is left as it was."""
    if options.is_loaded and options.tokenizer is None:
        raise ArgumentError("A GGUF file holds the model's tokenizer too.\nPass tokenizer=...")
    model = options.model if options.is_loaded else _load(options)
    tokenizer = options.tokenizer if options.is_loaded else _files_of(options).tokenizer()

    if hasattr(model, "peft_config"):
        if not hasattr(model, "merge_and_unload"):
            raise ModelError(f"The adapter of {options.name} cannot be merged into the weights.")
        model = fold_adapter(copy.deepcopy(model) if options.is_loaded else model)

    with quiet_transformers() as transformers:
        # Saving changes the config, and refuses settings for generation that loading has accepted.
        twin = copy.copy(model)
        twin.config = copy.deepcopy(model.config)
        twin.generation_config = transformers.GenerationConfig()
        twin.save_pretrained(folder)
        if getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")

        tokenizer.save_pretrained(folder)
        for origin in filter(None, (tokenizer.name_or_path, model.name_or_path)):
            with suppress(OSError, ValueError):
                _add_sentencepiece(
                    folder, transformers.utils.cached_file(origin, _SENTENCEPIECE_FILE), tokenizer
                )
                break


def _add_sentencepiece(folder: Path, source: str, tokenizer: Any) -> None:
    """Add what the converter reads of a SentencePiece tokenizer, and transformers no longer saves."""
    shutil.copyfile(source, folder / _SENTENCEPIECE_FILE)
    path = folder / "tokenizer_config.json"
    added = {
        number: {"content": token.content, "special": token.special}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps({"added_tokens_decoder": added} | json.loads(path.read_bytes())))


def _files_of(options: ModelOptions) -> Pretrained:
    return Pretrained(options.model, options.trust_remote_code, base_model=options.base_model)


def _load(options: ModelOptions) -> Any:
    dtype = getattr(torch, options.dtype) if options.dtype else None
    model, _ = _files_of(options).model(options.head, dtype)
    return model
