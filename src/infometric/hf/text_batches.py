"""`text_batches`: the command's preprocessing of text for a causal language model, from Python."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from infometric.core.errors import ArgumentError, DataError
from infometric.core.files import PathLike
from infometric.data.records import Record
from infometric.hf.batches import Batches, ExampleCounts
from infometric.hf.options import DataOptions
from infometric.hf.preprocessing import PreparedData, TextPreprocessor, copy_tokenizer, set_up_padding
from infometric.model.text_batch import TextBatch
from infometric.model.uncut_texts import UncutTexts

logger = logging.getLogger(__name__)


class TextBatches:
    """What `text_batches` returns: an iterable of batches, which has a length and can be read again.

    Attributes:
        examples: The number of examples, or of windows if they are packed.
        max_length: The most tokens that an example may have, or the length of a window.
        notes: A sentence each on the examples that are truncated, and on those that count as zero.
    """

    def __init__(self, data: PreparedData, options: DataOptions) -> None:
        self._batches = Batches(data.records, partial(_collate, data.for_causal_model()), options.batch_size)
        self.examples = data.records.count
        self.max_length = data.preprocessing.max_length

        # Read all the batches now, so that the notes are complete before a run, even one on a few of them.
        size = UncutTexts.of(self._batches)
        self._uncut = size if options.max_length is None else None
        self.notes = tuple(self._batches.counts.notes(self.max_length))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[TextBatch]:
        for batch in self._batches:
            if self._uncut and self._batches.counts.truncated:
                raise DataError(
                    "The data has a longer text than when it was first read.\n"
                    "Give data that has the same items each time, such as list(data)."
                )
            batch.notes = self.notes
            batch.uncut = self._uncut
            yield batch

    def __repr__(self) -> str:
        return f"<TextBatches: batches={len(self)}, examples={self.examples}, max_length={self.max_length}>"


def _collate(data: PreparedData, records: Sequence[Record], counts: ExampleCounts) -> TextBatch:
    batch: TextBatch = data.collate(records, counts)
    batch.skipped = tuple(record.skipped for record in records)
    return batch


def text_batches(
    data: PathLike | Iterable[Any],
    tokenizer: Any,
    batch_size: int = 8,
    max_length: int | None = None,
    pack: bool = False,
    all_tokens: bool = False,
    *,
    text_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    no_header: bool = False,
    encoding: str | None = None,
    max_examples: int | None = None,
) -> TextBatches:
    """Batches of text for a causal language model, read as the command ``infometric fisher`` reads them.

    A token is scored if the model's prediction of it counts towards the result. Texts are scored on every
    token. Chats go through the tokenizer's chat template, and are scored on the assistant's answers. Each
    batch is a dict of ``input_ids``, ``attention_mask`` and ``labels``, of shape ``(examples, tokens)`` and
    padded on the right. The label is -100 where a token is not scored.

    No text is cut unless ``max_length`` is given. One that is beyond the tokenizer's limit is refused here.
    `fisher` refuses, before it starts, one that is beyond the model's, and any other kind of model. Examples
    that are cut, or that have nothing to score and so count as zero, are counted in the result's notes.

    Args:
        data: The path of a file or folder that the command reads, or the name of a data set on the Hub; or an
            iterable of strings, chats (lists of messages) or records, such as a ``datasets.Dataset``.
        tokenizer: The model's tokenizer or processor, from transformers. It is copied, and never changed.
        batch_size: Examples per batch.
        max_length: The number of tokens to cut texts to. With ``pack``, a window's length: by default 512.
        pack: Whether to concatenate the examples and cut them into windows of ``max_length`` tokens. The
            last tokens, which fill no window, are left out.
        all_tokens: Whether to score the prompts of chats too.
        text_column: The column or key of the text, or of the messages. By default it is detected.
        answer_column: The column or key of the text's answer. By default it is detected.
        no_header: Whether a table's first row is data. Its columns are then named "1", "2", ...
        encoding: The encoding of a text file that is not UTF-8 and has no byte-order mark.
        max_examples: How many examples to read, or with ``pack`` how many windows. By default, all.

    Example:
        >>> import infometric as im
        >>> from transformers import ByT5Tokenizer
        >>> batches = im.text_batches(["Hello", "Hi"], ByT5Tokenizer())
        >>> next(iter(batches))["labels"]
        tensor([[  75,  104,  111,  111,  114,    1],
                [  75,  108,    1, -100, -100, -100]])
    """
    options = DataOptions(
        data,
        text_column=text_column,
        answer_column=answer_column,
        no_header=no_header,
        encoding=encoding,
        max_examples=max_examples,
        max_length=max_length,
        pack=pack,
        all_tokens=all_tokens,
        batch_size=batch_size,
    )
    tokenizer = copy_tokenizer(tokenizer)
    set_up_padding(tokenizer, "causal-lm")

    records = options.open()
    reader = records.reader
    preprocessor = TextPreprocessor(
        options, records, head="causal-lm", model_name="The model", pad_token_id=tokenizer.pad_token_id
    )
    if reader.kind == "token ids":
        prepared = preprocessor.prepare_token_ids(len(tokenizer))
    elif reader.kind in ("texts", "chats"):
        prepared = preprocessor.prepare_texts(tokenizer)
    else:
        raise ArgumentError(
            f"{reader.path} holds {reader.kind}, and not text.\n"
            "Load them as tensors, and give those to im.fisher. An array of token ids is read with pack=True."
        )

    batches = TextBatches(prepared, options)
    for note in batches.notes:
        logger.info(note)
    return batches
