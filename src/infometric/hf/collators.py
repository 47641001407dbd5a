"""Batches for Hugging Face models."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ModelError
from infometric.core.random import keyed_generator
from infometric.data.opening import Data
from infometric.data.pixels import DARK, array_image, open_image, white_in
from infometric.data.records import Record, broken
from infometric.hf.subject import stack_arrays
from infometric.model.roles import IGNORED

DEFAULT_MAX_LENGTH = 512
TRUNCATED = "truncated"
UNSCORED = "unscored"
UNANSWERED = "unanswered"


@dataclass(frozen=True)
class Labeller:
    """Reads a classifier's labels: a class's name or number, or a number to regress on."""

    path: Path | str
    config: Any
    family: str

    def __call__(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([self._read(record) for record in records])

    def _read(self, record: Record) -> int | float:
        if record.label is None:
            raise broken(self.path, record.row, "there is no label. Name their column with --label-column.")
        label, classes = str(record.label).strip().casefold(), self.config.id2label
        if self.family == "categorical":
            spellings = {str(number): number for number in classes} | {f"{n}.0": n for n in classes}
            spellings |= {str(name).casefold(): number for number, name in classes.items()}
            if label in spellings:
                return int(spellings[label])
            expected = f"one of the model's classes, such as {classes[0]!r} or 0"
        else:
            try:
                return float(label)
            except ValueError:
                expected = "a number"
        path, row = (record.value, None) if isinstance(record.value, Path) else (self.path, record.row)
        raise broken(path, row, f"the label {record.label!r} is not {expected}.")


@dataclass(frozen=True)
class TextCollator:
    """Tokenizes, truncates and pads on the right. For a masked language model it also masks.

    Attributes:
        labeller: Reads a classifier's labels, if they are wanted.
        mask_rate: The share of a text's tokens that a masked language model is to predict.
        seed: The seed of that choice, which is keyed by the tokens so that batches do not change it.
    """

    tokenizer: Any
    head: str
    max_length: int
    labeller: Labeller | None
    mask_rate: float
    seed: int

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> dict[str, Tensor]:
        texts = [list(column) for column in zip(*(record.value for record in records), strict=True)]
        whole = self.tokenizer(*texts, verbose=False)["input_ids"]
        counts[TRUNCATED] += sum(len(tokens) > self.max_length for tokens in whole)
        options = {"truncation": True, "max_length": self.max_length, "padding": True, "return_tensors": "pt"}
        batch = dict(
            self.tokenizer(*texts, **options, return_attention_mask=True, return_special_tokens_mask=True)
        )
        attended, special = batch["attention_mask"].bool(), batch.pop("special_tokens_mask").bool()
        if self.head == "causal-lm":
            batch.pop("token_type_ids", None)  # GPT-2 would add them to the tokens
            counts[UNSCORED] += int((attended.sum(1) < 2).sum())
        if self.head.endswith("-lm"):
            masks = self.head == "masked-lm" and self.mask_rate > 0
            scored = self._choose(batch["input_ids"], attended & ~special) if masks else attended
            batch["labels"] = batch["input_ids"].where(scored, IGNORED)
            if masks:
                batch["input_ids"] = batch["input_ids"].masked_fill(scored, self.tokenizer.mask_token_id)
        elif self.labeller is not None:
            batch["labels"] = self.labeller(records)
        return batch

    def _choose(self, tokens: Tensor, maskable: Tensor) -> Tensor:
        chosen = torch.zeros_like(maskable)
        for row, (own, allowed) in enumerate(zip(tokens, maskable, strict=True)):
            places = allowed.nonzero()[:, 0]
            generator = keyed_generator(tokens.device, self.seed, *own[places].tolist())
            order = torch.randperm(len(places), generator=generator)
            chosen[row, places[order[: max(1, round(self.mask_rate * len(places)))]]] = True
        return chosen


def fit_tokenizer(tokenizer: Any, model: Any, head: str, asked: int | None) -> int:
    """Set both up for padded batches, and return the length to truncate to."""
    config = model.config.get_text_config()
    tokenizer.padding_side = "right"  # so that padding moves no token's position
    if head == "text-classification" and getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token_id = config.pad_token_id  # a decoder finds the text's end by it
    elif tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id or 0
    if head == "text-classification":
        config.pad_token_id = tokenizer.pad_token_id
    if head == "masked-lm" and tokenizer.mask_token_id is None:
        raise ModelError(
            "The tokenizer has no mask token.\nUse the tokenizer that the model was trained with."
        )
    least = tokenizer.num_special_tokens_to_add() + 1 + (head == "causal-lm")
    return fit_length(model, asked, least, tokenizer.model_max_length)


def fit_length(model: Any, asked: int | None, least: int = 2, most: float = math.inf) -> int:
    """The length to truncate to. A prompt that was learnt takes some of the model's positions."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    virtual = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
    most = min(most, positions - virtual if positions > 0 else math.inf)
    if asked is not None and not least <= asked <= most:
        bound = f"at least {least}" if asked < least else f"at most {most:,}"
        raise ArgumentError(f"--max-length is {asked:,}, and this model takes {bound} tokens.\nUse that.")
    return int(asked or min(most, DEFAULT_MAX_LENGTH))


@dataclass(frozen=True)
class ImageCollator:
    """Resizes and normalises images as the model's own processor does.

    Attributes:
        white: The value of white, if the images are the rows of an array and not files.
    """

    processor: Any
    dtype: torch.dtype
    labeller: Labeller | None
    white: float | None = None

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> dict[str, Tensor]:
        batch = {"pixel_values": torch.cat([self._pixels(record) for record in records]).to(self.dtype)}
        return batch if self.labeller is None else batch | {"labels": self.labeller(records)}

    def _pixels(self, record: Record) -> Any:
        """One at a time, as photographs are large."""
        if self.white is None:
            image = open_image(record.value)
        else:
            image = array_image(next(iter(record.value.values())), self.white)
        return self.processor(image, return_tensors="pt")["pixel_values"]


def white_of_raw_images(data: Data, config: Any) -> float | None:
    """The value of white if an array holds plain pixels; None if it may hold a processor's output."""
    first = next(iter(data)).value
    row = next(iter(first.values()))
    if len(first) > 1 or not (row.ndim == 2 or (row.ndim == 3 and min(row.shape[::2]) <= 4)):
        return None
    rows = (array for record in data for array in record.value.values())
    extremes = np.concatenate([(array.min(), array.max()) for array in rows])
    channels_first = row.ndim == 3 and len(row) == getattr(config, "num_channels", 3)
    if row.dtype.kind == "f" and channels_first and (extremes.min() < 0 or extremes.max() < DARK):
        return None
    return white_in(data.reader.path, extremes)


@dataclass(frozen=True)
class ArrayCollator:
    """Passes arrays by their names, or a single one as the model's main input."""

    main_input: str
    dtype: torch.dtype

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> dict[str, Tensor]:
        inputs, labels = stack_arrays(records, self.dtype)
        if len(inputs) == 1:
            inputs = {self.main_input: inputs.popitem()[1]}
        return inputs if labels is None else inputs | {"labels": labels}
