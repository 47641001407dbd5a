"""Make a `Workload`: load a Hugging Face model, and choose the preprocessing for its head and the data.

A head is the model's task, one of `options.HEADS`.
"""

import json
import logging
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from infometric.core.errors import ArgumentError, ModelError
from infometric.core.wording import Option, Phrase
from infometric.data.opening import Data
from infometric.hf.arrays import ArrayCollator, input_dtype
from infometric.hf.heads import check_predicts_next_token, head_of_model
from infometric.hf.images import ImageCollator, white_of_raw_images
from infometric.hf.labels import LabelReader
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.preprocessing import (
    PreparedData,
    Preprocessing,
    TextPreprocessor,
    copy_tokenizer,
    set_up_padding,
)
from infometric.hf.pretrained import Pretrained
from infometric.hf.question_answering import answer_spans
from infometric.hf.workload import Workload
from infometric.model.conventions import ModelConventions
from infometric.model.text_batch import max_positions

logger = logging.getLogger(__name__)

_GENERATING_HEADS = ("causal-lm", "seq2seq")


def load_workload(model_options: ModelOptions, data_options: DataOptions, data: Data) -> Workload:
    """Load a model onto the CPU, or take one that is loaded, and prepare the data for it.

    Args:
        model_options: The model, and how to load it.
        data_options: How to batch the data.
        data: What ``data_options.open()`` gave. Calling that first finds most mistakes before the loading.
    """
    if not model_options.is_loaded:
        logger.info(f"Loading {model_options.name} ...")
    if data.reader.kind in ("arrays", "images"):
        data_options.refuse_token_options()

    source = _LoadedModel(model_options) if model_options.is_loaded else _NamedModel(model_options)
    family = model_options.family or _default_family(source.head, source.model.config)
    prepare = partial(_prepare, source, family)
    prepared = prepare(data_options, data)

    forward = answer_spans if source.head == "question-answering" else None
    definition = json.dumps(source.definition(), default=str)
    return Workload(model_options, data_options, source.model, family, prepared, definition, prepare, forward)


def prepare_without_weights(
    model_options: ModelOptions, data_options: DataOptions, data: Data
) -> tuple[PreparedData, Any]:
    """Prepare text as `load_workload` does, from the model's config and tokenizer alone.

    Returns:
        The data, and the tokenizer. That is None for token ids if the model has none.
    """
    source = _EmptyModel(model_options)
    data = _data_for(source, data_options, data)
    tokenizer = None
    with suppress(ModelError):  # which is raised again below if the data needs a tokenizer
        tokenizer = source.tokenizer()
    return _prepare_text(source, data_options, data, read_labels=None), tokenizer


class _NamedModel:
    """A model that is loaded here from its name or folder, and so may be reconfigured."""

    def __init__(self, options: ModelOptions) -> None:
        self.name = options.name
        self._files = Pretrained.named_by(options)
        if options.base_model and not self._files.adapter:
            cause = Phrase(
                "{option} is for a PEFT adapter, and {model} is none.",
                option=Option("base_model"),
                model=self.name,
            )
            raise ArgumentError(cause, remedy="Leave it out.")
        self.model, self.head = self._load(options)
        if getattr(self.model.config, "use_cache", False):
            self.model.config.use_cache = False

    def _load(self, options: ModelOptions) -> tuple[Any, str]:
        dtype = getattr(torch, options.dtype) if options.dtype else None
        model, head = self._files.model(options.head, dtype)
        if head == "causal-lm":
            check_predicts_next_token(model, self.name)
        if dtype is None and input_dtype(model) != torch.float32:
            logger.info(
                Phrase(
                    "The weights stay in {dtype}; {option} is more precise.",
                    dtype=str(input_dtype(model)).removeprefix("torch."),
                    option=Option("dtype", "float32"),
                )
            )
        return model, head

    def tokenizer(self) -> Any:
        """The tokenizer, set up for padding. A classifier's config gets its padding token."""
        tokenizer = self._files.tokenizer()
        set_up_padding(tokenizer, self.head, _pad_token_id(self.model))
        if self.head == "text-classification":
            self.model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return tokenizer

    def image_processor(self) -> Any:
        return self._files.image_processor()

    def definition(self) -> dict[str, Any]:
        """The model's config, with that of its adapter."""
        definition = _public_config(self.model)
        if self._files.adapter:
            definition["adapter"] = self._files.adapter.definition
        return definition


class _EmptyModel(_NamedModel):
    """A named model that has its shapes, but no weights."""

    def _load(self, options: ModelOptions) -> tuple[Any, str]:
        return self._files.model_without_weights(options.head)


class _LoadedModel:
    """A model that the caller has loaded. Neither it nor its tokenizer is changed."""

    def __init__(self, options: ModelOptions) -> None:
        self.name = options.name
        self.model = options.model
        self.head = head_of_model(options.model, self.name, options.head)
        self._tokenizer = options.tokenizer

    def tokenizer(self) -> Any:
        """A copy of the tokenizer, set up for padding."""
        if self._tokenizer is None:
            raise ArgumentError("A loaded model needs its tokenizer to read this data.\nPass tokenizer=...")
        if self.head == "text-classification" and _pad_token_id(self.model) is None:
            raise ModelError(
                f"{self.name} has no padding token, by which a classifier finds where a text ends.\n"
                "Set model.config.pad_token_id."
            )
        tokenizer = copy_tokenizer(self._tokenizer)
        set_up_padding(tokenizer, self.head, _pad_token_id(self.model))
        return tokenizer

    def image_processor(self) -> Any:
        raise ArgumentError("A loaded model comes without an image processor.\nGive its name or folder.")

    def definition(self) -> dict[str, Any]:
        """The model's config."""
        return _public_config(self.model)


_ModelSource = _NamedModel | _LoadedModel


def _prepare(source: _ModelSource, family: str, options: DataOptions, data: Data) -> PreparedData:
    data = _data_for(source, options, data)
    read_labels = LabelReader(data.reader.path, source.model.config, family) if options.labelled else None
    if source.head == "image-classification":
        return _prepare_images(source, data, read_labels)
    if data.reader.kind == "arrays":
        return _prepare_arrays(source, data)
    prepared = _prepare_text(source, options, data, read_labels)
    return prepared.for_causal_model() if _needs_shifted_labels(source, prepared) else prepared


def _data_for(source: _ModelSource, options: DataOptions, data: Data) -> Data:
    """The data as this model reads it, after checking that the two go together."""
    _check_options(options, source.head)
    if source.head not in _GENERATING_HEADS:
        data = options.without_answers(data)
    _check_kind_of_data(data, source.head, source.name)
    return data


def _check_options(options: DataOptions, head: str) -> None:
    if head != "causal-lm" and (options.pack or options.all_tokens):
        cause = Phrase(
            "{pack} and {all_tokens} are for a causal-lm, not {head}.",
            pack=Option("pack"),
            all_tokens=Option("all_tokens"),
            head=head,
        )
        raise ArgumentError(cause, remedy="Leave them out.")
    if head == "question-answering" and options.labelled:
        raise ArgumentError("The command reads no answer spans as labels.\nUse another estimator.")


def _check_kind_of_data(data: Data, head: str, model_name: str) -> None:
    readable = ["texts", "token ids", "arrays"]
    if head == "image-classification":
        readable = ["images", "arrays"]
    elif head in (*_GENERATING_HEADS, "text-classification"):
        readable.append("chats")

    reader = data.reader
    if reader.kind not in readable:
        usual = readable[0]
        raise ArgumentError(
            f"{model_name} reads {usual}, and {reader.path} holds {reader.kind}.\nGive it {usual}."
        )


def _default_family(head: str, config: Any) -> str:
    """The distribution whose negative log-likelihood is the loss that the model would be trained with."""
    if not head.endswith("-classification"):
        return "categorical"
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "multi_label_classification":
        return "bernoulli"
    if problem_type == "regression" or config.num_labels == 1:
        return "gaussian"
    return "categorical"


def _prepare_images(source: _ModelSource, data: Data, read_labels: LabelReader | None) -> PreparedData:
    white = None
    if data.reader.kind == "arrays":
        white = white_of_raw_images(data, source.model.config)
        if white is None:
            logger.info(
                "The rows are taken for the image processor's output, and reach the model as they are."
            )
            return _prepare_arrays(source, data)
        logger.info(f"The rows are taken for pixels from 0 to {white:,}, and go through the image processor.")

    collate = ImageCollator(source.image_processor(), input_dtype(source.model), read_labels, white)
    return PreparedData(data, collate, Preprocessing(source.head))


def _prepare_arrays(source: _ModelSource, data: Data) -> PreparedData:
    if source.head == "causal-lm":
        first_rows = next(iter(data)).value.values()
        if all(row.ndim == 0 for row in first_rows):
            raise ArgumentError(
                f"A row of {data.reader.path} is one token.",
                remedy=Phrase("Join them with {option}.", option=Option("pack", True)),
            )
    collate = ArrayCollator(source.model.main_input_name, input_dtype(source.model))
    return PreparedData(data, collate, Preprocessing(source.head))


def _prepare_text(
    source: _ModelSource, options: DataOptions, data: Data, read_labels: LabelReader | None
) -> PreparedData:
    # Token ids need no tokenizer, except to give a classifier its padding token.
    are_token_ids = data.reader.kind == "token ids"
    tokenizer = None
    if not are_token_ids or source.head == "text-classification":
        tokenizer = source.tokenizer()

    preprocessor = TextPreprocessor(
        options,
        data,
        source.head,
        source.name,
        max_positions=max_positions(source.model),
        pad_token_id=max(0, _pad_token_id(source.model) or 0),  # some configs have -1
        read_labels=read_labels,
    )
    if are_token_ids:
        return preprocessor.prepare_token_ids(len(source.model.get_input_embeddings().weight))
    return preprocessor.prepare_texts(tokenizer)


def _needs_shifted_labels(source: _ModelSource, prepared: PreparedData) -> bool:
    """Whether the model's loss expects labels that are shifted already, and ours are not.

    BART's decoder is such a model. Labels that came with the data are taken to suit the model. The class
    `TextBatch` gets the labels shifted. Other batches stay plain dicts, because the checkpoints of released
    versions hash a batch's class.
    """
    if source.head != "causal-lm" or prepared.has_saved_labels:
        return False
    conventions = ModelConventions.of(source.model)
    return conventions.is_causal and not conventions.shifts_labels


def _pad_token_id(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _public_config(model: Any) -> dict[str, Any]:
    """The config without its private keys, such as the path that it was loaded from."""
    return {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
