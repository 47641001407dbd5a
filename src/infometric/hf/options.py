"""The options for reading data and for loading a model, with the command's names and defaults.

This module never imports torch, so that the command can check its arguments and its data at once. It imports
the readers, which need NumPy, only when they are used, so that ``--help`` is quick too.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.wording import Option, Phrase
from infometric.data.columns import ReadOptions
from infometric.data.decoding import lookup_encoding
from infometric.data.records import format_count

if TYPE_CHECKING:
    from infometric.data.opening import Data

logger = logging.getLogger(__name__)

#: Each head (a model's task), and how the name of its ``AutoModelFor...`` class ends. If several heads fit a
#: model, the first is taken.
HEADS = {
    "masked-lm": "MaskedLM",
    "causal-lm": "CausalLM",
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "image-classification": "ImageClassification",
    "seq2seq": "Seq2SeqLM",
    "question-answering": "QuestionAnswering",
}
LANGUAGE_MODEL_HEADS = ("masked-lm", "causal-lm")
FAMILIES = ("categorical", "bernoulli", "poisson", "gaussian")
DTYPES = ("float32", "float64", "bfloat16", "float16")
CHECKPOINTING_MODES = ("auto", "on", "off")


@dataclass(frozen=True)
class DataOptions:
    """Where the examples are, and how to read and batch them.

    Attributes:
        data: A path, the name of a data set on the Hub, or an iterable of strings, chats or records.
        text_column: The name of the text's column, or two names for a pair. By default it is detected.
        answer_column: The name of the column that answers the text. By default it is detected.
        labelled: Whether to read class labels, which only the empirical Fisher needs. The true Fisher uses
            the model's own predictions.
        label_column: The name of the labels' column. By default it is detected.
        no_header: Whether a table's first row is data. Its columns are then named 1, 2, ...
        encoding: The encoding of a text file that is not UTF-8 and has no byte-order mark.
        max_examples: How many examples to read, or with ``pack`` how many windows. By default, all.
        max_length: The number of tokens to cut texts to. By default none is cut, and a text beyond the
            model's limit is refused. With ``pack``, the length of a window: by default 512.
        pack: Whether to concatenate the examples and cut them into windows of ``max_length`` tokens.
        all_tokens: Whether the prompts of chats count towards the result too, and not only the answers.
        mask_rate: The share of tokens that a masked language model predicts; 0 masks none and counts all.
        batch_size: Examples per batch.
        seed: The seed of the masking.
    """

    data: Any
    _: KW_ONLY
    text_column: Sequence[str] = ()
    answer_column: str | None = None
    labelled: bool = False
    label_column: str | None = None
    no_header: bool = False
    encoding: str | None = None
    max_examples: int | None = None
    max_length: int | None = None
    pack: bool = False
    all_tokens: bool = False
    mask_rate: float = 0.15
    batch_size: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        from infometric.data.opening import replayable

        object.__setattr__(self, "data", replayable(self.data))
        object.__setattr__(self, "text_column", parse_text_columns(self.text_column))

        lookup_encoding(self.encoding)
        for name in ("answer_column", "label_column"):
            _check_type(name, getattr(self, name), str | None, "a column's name")
        for name in ("labelled", "no_header", "pack", "all_tokens"):
            _check_type(name, getattr(self, name), bool, "True or False")
        for name in ("max_examples", "max_length"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, least=0)
        if not isinstance(self.mask_rate, Real) or not 0 <= float(self.mask_rate) <= 1:
            raise ArgumentError(f"mask_rate must be a number from 0 to 1, not {self.mask_rate!r}.")

    def open(self, *, find_answers: bool = True) -> "Data":
        """Read the records once, to check and count them.

        With ``pack`` only the first is read, because windows cannot be counted without a tokenizer.

        Args:
            find_answers: Whether a column with a usual name for answers makes each record a chat.
        """
        from infometric.data.opening import open_data

        read_options = ReadOptions(
            text_columns=tuple(self.text_column),
            labelled=self.labelled,
            label_column=self.label_column,
            answer_column=self.answer_column,
            infer_answer_column=find_answers,
            pack=self.pack,
        )
        limit = 1 if self.pack else self.max_examples
        data = open_data(
            self.data,
            read_options,
            header=not self.no_header,
            encoding=self.encoding,
            limit=limit,
            whole=self.max_examples is None,
        )
        if not self.pack:
            log_examples(data)
        return data

    def without_answers(self, data: "Data") -> "Data":
        """Open the data again as plain texts, if two columns were detected as a prompt and its answer.

        This is for a model that generates no answers, such as a classifier.
        """
        if data.reader.kind != "chats" or self.answer_column:
            return data
        first_chat = next(iter(data)).value
        if first_chat.form in ("instruction", "completion"):
            return self.open(find_answers=False)
        return data

    def refuse_token_options(self) -> None:
        """Refuse the options about tokens, where nothing will be tokenized or truncated."""
        for name in ("max_length", "pack", "all_tokens"):
            if getattr(self, name):
                raise ArgumentError(
                    Phrase("{option} applies only to texts for a Hugging Face model.", option=Option(name)),
                    remedy="Leave it out.",
                )


@dataclass(frozen=True)
class ModelOptions:
    """Which model to use, and how to load and place it.

    A model that is already loaded is used as it is: it is never cast, moved or reconfigured.

    Attributes:
        model: A name on the Hub or a folder, of a model or a PEFT adapter; or a loaded model.
        tokenizer: The tokenizer of a loaded model. It is copied, and never changed.
        base_model: The model that an adapter goes on. By default, the one that its config names.
        head: One of `HEADS`. By default it comes from the config.
        family: One of `FAMILIES`: the distribution that the output describes. By default it comes from the
            config.
        params: Names or glob patterns of the parameters. By default, all that require a gradient.
        dtype: One of `DTYPES`, by name or as a ``torch.dtype``. By default float32, or as saved for a large
            model in half precision.
        device: A device. ``"auto"`` takes a GPU if there is one, and spreads a model that does not fit it.
        checkpointing: Whether to use activation checkpointing. ``"auto"`` does if memory would run out.
        shard: Whether to split the weights among the processes of a distributed run, with FSDP2.
        trust_remote_code: Whether to run the Python code that comes with a model.
    """

    model: Any
    _: KW_ONLY
    tokenizer: Any = None
    base_model: str | None = None
    head: str | None = None
    family: str | None = None
    params: Sequence[str] = ()
    dtype: str | None = None
    device: str = "auto"
    checkpointing: str = "auto"
    shard: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "base_model"):
            if isinstance(getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(getattr(self, name)))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        object.__setattr__(self, "device", str(self.device))
        object.__setattr__(self, "params", _as_names("params", self.params))

        _check_type("base_model", self.base_model, str | None, "a model's name or folder")
        check_choice("head", self.head, (*HEADS, None))
        check_choice("family", self.family, (*FAMILIES, None))
        check_choice("dtype", self.dtype, (*DTYPES, None))
        check_choice("checkpointing", self.checkpointing, CHECKPOINTING_MODES)
        for name in ("shard", "trust_remote_code"):
            _check_type(name, getattr(self, name), bool, "True or False")

        if self.is_loaded:
            self._check_loaded_model()
        elif self.tokenizer is not None:
            raise ArgumentError(
                f"{self.model} is loaded with the tokenizer that was saved with it.\n"
                "Leave out tokenizer, or give it with a model that you have loaded."
            )

    @property
    def is_loaded(self) -> bool:
        """Whether `model` is the model itself, and not its name."""
        return not isinstance(self.model, str)

    @property
    def is_script(self) -> bool:
        """Whether `model` is ``file.py`` or ``file.py:function``, which only the command runs."""
        return not self.is_loaded and re.search(r"\.py(:[^:/\\]*)?$", self.model) is not None

    @property
    def name(self) -> str:
        """The model's name, for messages and reports."""
        if self.is_loaded:
            return getattr(self.model, "name_or_path", None) or type(self.model).__name__
        return str(self.model)

    def _check_loaded_model(self) -> None:
        if not hasattr(getattr(self.model, "config", None), "get_text_config"):
            raise ArgumentError(
                f"The model is a {type(self.model).__name__}.\n"
                "Give a Hugging Face model, or its name or folder."
            )
        for name in ("base_model", "dtype", "device", "checkpointing", "shard"):
            if getattr(self, name) != getattr(ModelOptions, name):  # which is the default
                raise ArgumentError(
                    f"A model that is already loaded is used as it is, so {name} does not apply.\n"
                    "Leave that out and set the model up yourself, or give its name or folder."
                )


def parse_text_columns(names: object) -> tuple[str, ...]:
    """The names of the text's columns, of which a tokenizer takes at most two."""
    columns = _as_names("text_column", names)
    if len(columns) > 2:
        raise ArgumentError("Give one column, or two for a pair of texts.")
    return columns


def log_examples(data: "Data") -> None:
    """Log how many examples there are, and how they were read."""
    count = f"{data.reader.path}: {format_count(data.count, 'example')}."
    logger.info(" ".join([count, *data.reader.remarks.values()]))


def _as_names(option: str, names: object) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, str):
        return (names,)
    if isinstance(names, Sequence) and all(isinstance(name, str) for name in names):
        return tuple(names)
    raise ArgumentError(f"{option} must be a name or a list of names, not {names!r}.")


def _check_type(option: str, value: object, allowed: Any, description: str) -> None:
    if not isinstance(value, allowed):
        raise ArgumentError(f"{option} must be {description}, not {value!r}.")
