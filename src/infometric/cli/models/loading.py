"""Load MODEL for the kind of DATA that it is to read."""

import json
from dataclasses import dataclass

import torch

from infometric.cli.data.records import Reader
from infometric.cli.models.collators import (
    ArrayCollator,
    ImageCollator,
    Labeller,
    TextCollator,
    fit_tokenizer,
)
from infometric.cli.models.pretrained import Pretrained, family_of
from infometric.cli.models.scripts import load_script, names_script
from infometric.cli.models.subject import Collate, Subject, float_type
from infometric.core.errors import ArgumentError


@dataclass(frozen=True)
class Loading:
    """The command line's options on the model. None leaves the choice to the model."""

    head: str | None = None
    family: str | None = None
    dtype: str | None = None
    max_length: int | None = None
    mask_rate: float = 0.15
    labelled: bool = False
    seed: int = 0
    trust_remote_code: bool = False


def load_subject(name: str, reader: Reader, options: Loading) -> Subject:
    """The model on the CPU, from a Python file or from Hugging Face."""
    dtype = getattr(torch, options.dtype) if options.dtype else None
    if options.max_length and (reader.kind != "texts" or names_script(name)):
        raise ArgumentError("--max-length applies only to texts for a Hugging Face model.\nLeave it out.")
    if names_script(name):
        torch.manual_seed(options.seed)  # random weights must be the same on resuming, and on every rank
        return load_script(name, reader.kind, options.family, dtype)
    source = Pretrained(name, options.trust_remote_code)
    model, head = source.model(options.head, dtype or torch.float32)
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    needed = "images" if head == "image-classification" else "texts"
    if reader.kind not in (needed, "arrays"):
        raise ArgumentError(
            f"{name} reads {needed}, and {reader.path} holds {reader.kind}.\nGive it {needed}."
        )
    family, settings = options.family or family_of(head, model.config), {"head": head}
    labeller = Labeller(reader.path, model.config, family) if options.labelled else None
    collate: Collate
    if reader.kind == "arrays":
        collate = ArrayCollator(model.main_input_name, float_type(model))
    elif reader.kind == "images":
        collate = ImageCollator(source.image_processor(), float_type(model), labeller)
    else:
        tokenizer = source.tokenizer()
        length = fit_tokenizer(tokenizer, model, head, options.max_length)
        collate = TextCollator(tokenizer, head, length, labeller, options.mask_rate, options.seed)
        settings["max length"] = str(length)
        if head == "masked-lm":
            settings["mask rate"] = f"{options.mask_rate:g}"
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    return Subject(model, family, collate, json.dumps(config, default=str), settings)
