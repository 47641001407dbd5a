"""Choose how texts, chats and token ids become batches, from the model's head and the kind of records.

A head is the model's task, one of `options.HEADS`. The command ``infometric fisher`` and
`infometric.text_batches` both go through `TextPreprocessor`, so their batches agree.
"""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, Self

from infometric.core.errors import ArgumentError, ModelError
from infometric.core.wording import Option, Phrase
from infometric.data.chats import Chat
from infometric.data.opening import Data, check_records
from infometric.data.records import Record
from infometric.data.texts import RunningTextReader
from infometric.hf.batches import Collate, ExampleCounts
from infometric.hf.labels import LabelReader
from infometric.hf.lengths import MAX_LENGTH_SETTING, WINDOW_LENGTH, Lengths
from infometric.hf.options import LANGUAGE_MODEL_HEADS, DataOptions, log_examples
from infometric.hf.templates import LEFT_OUT, ChatEncoder
from infometric.hf.texts import Seq2SeqCollator, TextCollator, seq2seq_length, text_length
from infometric.hf.token_ids import (
    Encode,
    EncodedReader,
    PackedReader,
    SavedIdsEncoder,
    TokenIds,
    TokenIdsCollator,
)
from infometric.model.roles import IGNORE_INDEX
from infometric.model.text_batch import TextBatch

logger = logging.getLogger(__name__)

# The heads that need two texts, and what those are.
_TEXT_PAIRS = {"seq2seq": "a source and its target", "question-answering": "a question and its context"}


class ScoredTokens(Enum):
    """The tokens whose prediction counts towards a result. The values are stored in its settings."""

    ALL = "all tokens"
    ANSWERS = "the answers only"
    TARGETS = "the targets"
    AS_SAVED = "the tokens that the file's labels or masks keep"


@dataclass(frozen=True)
class Preprocessing:
    """What is done to the records. A field is None where it does not apply.

    Attributes:
        head: The head of a Hugging Face model.
        max_length: The most tokens that an example has, or the length of a window.
        chat_template: Whether chats go through the tokenizer's template.
        scored: Which tokens count, where there is a choice.
        packed: Whether the examples are windows of the concatenated records.
        mask_rate: The share of tokens that a masked language model predicts.
    """

    head: str | None = None
    max_length: int | None = None
    chat_template: bool | None = None
    scored: ScoredTokens | None = None
    packed: bool = False
    mask_rate: float | None = None

    def to_settings(self) -> dict[str, str]:
        """The fields in words. Results and checkpoints store these keys and values, in this order."""
        settings = {}
        if self.head is not None:
            settings["head"] = self.head
        if self.max_length is not None:
            settings[MAX_LENGTH_SETTING] = str(self.max_length)
        # "packed" precedes "scored", except for chats. Assigning it again below does not move it.
        if self.packed and self.chat_template is None:
            settings["packed"] = "yes"
        if self.chat_template is not None:
            settings["chat template"] = "the tokenizer's" if self.chat_template else "none"
        if self.scored is not None:
            settings["scored"] = self.scored.value
        if self.packed:
            settings["packed"] = "yes"
        if self.mask_rate is not None:
            settings["mask rate"] = f"{self.mask_rate:g}"
        return settings

    @classmethod
    def from_settings(cls, settings: Mapping[str, str]) -> Self:
        """Parse a saved result's settings: the inverse of `to_settings`."""
        scored_by_value = {scored.value: scored for scored in ScoredTokens}
        return cls(
            head=settings.get("head"),
            max_length=int(settings[MAX_LENGTH_SETTING]) if MAX_LENGTH_SETTING in settings else None,
            chat_template=settings["chat template"] != "none" if "chat template" in settings else None,
            scored=scored_by_value.get(settings.get("scored", "")),
            packed="packed" in settings,
            mask_rate=float(settings["mask rate"]) if "mask rate" in settings else None,
        )


@dataclass(frozen=True)
class PreparedData:
    """Records, with the function that makes a model's batches of them.

    Attributes:
        records: The examples as `collate` takes them, such as windows of token ids in place of texts.
        preprocessing: What is done to them.
        has_saved_labels: Whether the tokens' labels are those that the data holds.
    """

    records: Data
    collate: Collate
    preprocessing: Preprocessing = Preprocessing()
    has_saved_labels: bool = False

    def for_causal_model(self) -> Self:
        """The same data in `TextBatch` batches, whose class says that each label is at its own token."""
        return replace(self, collate=self._collate_text_batch)

    def _collate_text_batch(self, records: Sequence[Record], counts: ExampleCounts) -> TextBatch:
        batch = TextBatch(self.collate(records, counts))
        batch.has_saved_labels = self.has_saved_labels
        return batch


@dataclass(frozen=True)
class TextPreprocessor:
    """Prepares records for a model of text. It needs a few facts about the model, and not the model itself.

    Attributes:
        data: The records, as ``options.open()`` gave them.
        model_name: For messages.
        max_positions: The most tokens that the model takes.
        pad_token_id: What token ids are padded with. Plain texts are padded by their tokenizer.
        read_labels: Reads a classifier's labels, if they are wanted.
    """

    options: DataOptions
    data: Data
    head: str
    model_name: str
    max_positions: float = math.inf
    pad_token_id: int = 0
    read_labels: LabelReader | None = None

    def prepare_token_ids(self, vocabulary_size: int) -> PreparedData:
        """Prepare records that are token ids already."""
        encode = SavedIdsEncoder(self.head, vocabulary_size, self.options.all_tokens)
        lengths = self._lengths(least=2)
        records, collate = self._encode_all(encode, lengths)

        scored = None
        if self.head in LANGUAGE_MODEL_HEADS:
            some_ignored = any(IGNORE_INDEX in record.value["labels"] for record in records)
            scored = ScoredTokens.AS_SAVED if some_ignored else ScoredTokens.ALL
            _log_scored(scored)

        preprocessing = Preprocessing(self.head, collate.max_length, scored=scored, packed=self.options.pack)
        has_saved_labels = "labels" in self._first_example() and not self.options.all_tokens
        return PreparedData(records, collate, preprocessing, has_saved_labels)

    def prepare_texts(self, tokenizer: Any) -> PreparedData:
        """Prepare texts or chats, with a tokenizer that has been through `set_up_padding`."""
        # An example needs one token besides the special ones, and a causal model another to predict.
        least = tokenizer.num_special_tokens_to_add() + (2 if self.head == "causal-lm" else 1)
        lengths = self._lengths(least, tokenizer.model_max_length)
        self._check_pairs()

        if self.head == "seq2seq":
            max_length = self._choose_length(lengths, partial(seq2seq_length, tokenizer))
            _log_scored(ScoredTokens.TARGETS)
            preprocessing = Preprocessing(self.head, max_length, scored=ScoredTokens.TARGETS)
            return PreparedData(self.data, Seq2SeqCollator(tokenizer, max_length), preprocessing)
        if self.data.reader.kind == "chats":
            return self._prepare_chats(tokenizer, lengths)
        if self.options.pack:
            return self._prepare_packed_texts(tokenizer, lengths)

        max_length = self._choose_length(lengths, partial(text_length, tokenizer))
        mask_rate = self.options.mask_rate
        collate = TextCollator(
            tokenizer, self.head, max_length, self.read_labels, mask_rate, self.options.seed
        )
        if self.head == "masked-lm":
            return PreparedData(self.data, collate, Preprocessing(self.head, max_length, mask_rate=mask_rate))
        return PreparedData(self.data, collate, Preprocessing(self.head, max_length))

    def _prepare_chats(self, tokenizer: Any, lengths: Lengths) -> PreparedData:
        pack = self.options.pack
        all_tokens = self.options.all_tokens or self.head != "causal-lm"
        remarks = self.data.reader.remarks
        encoder = ChatEncoder(tokenizer, all_tokens, None if pack else self.options.max_length, remarks)

        chat_template = encoder.takes_template(self._first_example())
        logger.info("Chat template: the tokenizer's." if chat_template else "Chat template: none.")
        scored = None
        if self.head == "causal-lm":
            scored = ScoredTokens.ALL if all_tokens else ScoredTokens.ANSWERS
            _log_scored(scored)

        def encode_with_eos(chat: Chat) -> TokenIds:
            """Packed chats need a token between them. A template ends each turn by itself."""
            example = encoder(chat)
            eos = tokenizer.eos_token_id
            if eos is None or encoder.takes_template(chat) or example["input_ids"][-1:] == [eos]:
                return example
            return {key: [*values, eos] for key, values in example.items()}

        records, collate = self._encode_all(encode_with_eos if pack else encoder, lengths)
        if LEFT_OUT in remarks and not pack:
            logger.info(remarks[LEFT_OUT])
        preprocessing = Preprocessing(self.head, collate.max_length, chat_template, scored, packed=pack)
        return PreparedData(records, collate, preprocessing)

    def _prepare_packed_texts(self, tokenizer: Any, lengths: Lengths) -> PreparedData:
        """End each document with EOS, and start each window with BOS if the tokenizer adds that."""
        # The records of running text are pieces of one document.
        are_documents = not isinstance(self.data.reader, RunningTextReader)
        suffix = []
        if are_documents and tokenizer.eos_token_id is not None:
            suffix = [tokenizer.eos_token_id]

        prefix = []
        if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
            prefix = [tokenizer.bos_token_id]

        def encode(texts: tuple[str, ...]) -> TokenIds:
            input_ids = tokenizer(*texts, add_special_tokens=False, verbose=False)["input_ids"]
            return {"input_ids": input_ids + suffix}

        records, collate = self._encode_all(encode, lengths, window_prefix=prefix)
        return PreparedData(records, collate, Preprocessing(self.head, collate.max_length, packed=True))

    def _encode_all(
        self, encode: Encode, lengths: Lengths, window_prefix: list[int] | None = None
    ) -> tuple[Data, TokenIdsCollator]:
        """The records as token ids, and their collator.

        Every record is encoded once here, so that a faulty one is found now and not late in a long run.
        """
        reader = self.data.reader
        if self.options.pack:
            max_length = lengths.check(self.options.max_length or lengths.window)
            windows = PackedReader(reader, encode, max_length, window_prefix or [])
            records = check_records(windows, self.options.max_examples)
            log_examples(records)
        else:
            cut = self.options.max_length and lengths.check(self.options.max_length)
            records = check_records(EncodedReader(reader, encode, lengths), self.data.count)
            max_length = cut or lengths.for_all(records)

        collator = TokenIdsCollator(self.head, max_length, self.pad_token_id, self.read_labels)
        if self.head == "causal-lm" and not any(collator.has_scored_token(record) for record in records):
            if self.options.max_length is None or self.options.pack:
                raise ArgumentError(
                    f"No example of {reader.path} has an answer to score.",
                    remedy=Phrase("Score the prompts too with {option}.", option=Option("all_tokens", True)),
                )
            raise ArgumentError(
                f"No example of {reader.path} has an answer to score in its first {max_length:,} tokens.",
                remedy=Phrase(
                    "Raise {max_length}, or score the prompts too with {all_tokens}.",
                    max_length=Option("max_length"),
                    all_tokens=Option("all_tokens", True),
                ),
            )
        return records, collator

    def _lengths(self, least: int, tokenizer_limit: float = math.inf) -> Lengths:
        is_causal = self.head == "causal-lm"
        most = min(tokenizer_limit, self.max_positions)
        window = int(min(WINDOW_LENGTH, most))
        if is_causal and self.max_positions < math.inf:
            most = self.max_positions  # the tokenizer's limit is often just the length of some fine-tuning
        return Lengths(least, most, window, may_pack=is_causal)

    def _choose_length(self, lengths: Lengths, length_of: Callable[[Record], int]) -> int:
        """The user's length, or else one that cuts no text."""
        if self.options.max_length is not None:
            return lengths.check(self.options.max_length)
        for record in self.data:
            lengths.add(record.row, length_of(record))
        return lengths.for_all(self.data)

    def _check_pairs(self) -> None:
        reader = self.data.reader
        if reader.kind == "texts" and self.head in _TEXT_PAIRS and len(self._first_example()) < 2:
            raise ArgumentError(
                f"{self.model_name} needs {_TEXT_PAIRS[self.head]}, and {reader.path} gives single texts.",
                remedy=Phrase(
                    "Name both columns, in that order, each with {option}.", option=Option("text_column")
                ),
            )

    def _first_example(self) -> Any:
        return next(iter(self.data)).value


def copy_tokenizer(tokenizer: Any) -> Any:
    """A copy of the user's tokenizer. Even calling a fast tokenizer changes its padding and truncation."""
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "tokenizer"):  # a processor
        copied = copy_tokenizer(tokenizer.tokenizer)
        copied.chat_template = copied.chat_template or tokenizer.chat_template
        return copied
    if not hasattr(tokenizer, "num_special_tokens_to_add") or not hasattr(tokenizer, "pad_token_id"):
        raise ArgumentError(
            f"The tokenizer is a {type(tokenizer).__name__}.\n"
            "Give one of transformers, as from AutoTokenizer.from_pretrained(name)."
        )
    return copy.deepcopy(tokenizer)


def set_up_padding(tokenizer: Any, head: str, model_pad_token_id: int | None = None) -> None:
    """Change a tokenizer in place so that it can pad batches, and check that it suits the head."""
    tokenizer.padding_side = "right"  # so that padding changes no token's position
    if head == "text-classification" and model_pad_token_id is not None:
        tokenizer.pad_token_id = model_pad_token_id  # a decoder finds the text's last token by it
    elif tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id or 0

    if head == "masked-lm" and tokenizer.mask_token_id is None:
        raise ModelError(
            "The tokenizer has no mask token.\nUse the tokenizer that the model was trained with."
        )


def _log_scored(scored: ScoredTokens) -> None:
    if scored is ScoredTokens.ANSWERS:
        option = Option("all_tokens", True)
        logger.info(
            Phrase("Scored: {tokens}; {option} scores the prompts too.", tokens=scored.value, option=option)
        )
    else:
        logger.info(f"Scored: {scored.value}.")
