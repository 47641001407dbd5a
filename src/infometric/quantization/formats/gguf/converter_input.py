"""The folder that llama.cpp's converter reads: a model's own, or one that is saved for it."""

import copy
import json
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.hf.options import ModelOptions
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.hf.saved_model import SavedModel

_SENTENCEPIECE_FILE = "tokenizer.model"


def original_folder(options: ModelOptions) -> Path | None:
    """The folder that holds the whole model as the converter needs it, if there is one."""
    if options.is_loaded or (files := Pretrained.named_by(options)).adapter:
        return None
    with ExitStack() as undo:
        folder = SavedModel(undo, files).folder
    config = (folder / "config.json").read_bytes()
    return folder if config == _with_older_layer_types(config) else None


def save_model(options: ModelOptions, model: Any, folder: Path) -> None:
    """Save a model, which is left as it was, with the tokenizer that its options give."""
    tokenizer = options.tokenizer if options.is_loaded else Pretrained.named_by(options).tokenizer()
    if tokenizer is None:
        raise ArgumentError("A GGUF file holds the model's tokenizer too.\nPass tokenizer=...")

    with quiet_transformers() as transformers:
        # Saving changes the config, and refuses settings for generation that loading has accepted.
        twin = copy.copy(model)
        twin.config = copy.deepcopy(model.config)
        twin.generation_config = transformers.GenerationConfig()
        twin.save_pretrained(folder)
        config = folder / "config.json"
        config.write_bytes(_with_older_layer_types(config.read_bytes()))
        if getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")

        copy.deepcopy(tokenizer).save_pretrained(folder)
        for origin in filter(None, (tokenizer.name_or_path, model.name_or_path)):
            with suppress(OSError, ValueError):
                _add_sentencepiece(
                    folder, transformers.utils.cached_file(origin, _SENTENCEPIECE_FILE), tokenizer
                )
                break


def _with_older_layer_types(config: bytes) -> bytes:
    """Undo transformers' renaming of Granite 4's layers, after which the converter takes all for Mamba's."""
    if b'"granitemoehybrid"' not in config:
        return config
    return config.replace(b'"full_attention"', b'"attention"').replace(b'"linear_attention"', b'"mamba"')


def _add_sentencepiece(folder: Path, source: str, tokenizer: Any) -> None:
    """Add what the converter reads of a SentencePiece tokenizer, and transformers no longer saves."""
    shutil.copyfile(source, folder / _SENTENCEPIECE_FILE)
    path = folder / "tokenizer_config.json"
    added = {
        number: {"content": token.content, "special": token.special}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps({"added_tokens_decoder": added} | json.loads(path.read_bytes())))
