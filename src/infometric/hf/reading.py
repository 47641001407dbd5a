"""How a Hugging Face model reads DATA: the batches for each head and each kind of record."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from infometric.cli.messages import say
from infometric.cli.options import Inputs, announce
from infometric.core.errors import ArgumentError
from infometric.data.opening import Data, checked
from infometric.data.texts import RunningText
from infometric.hf.collators import (
    ArrayCollator,
    ImageCollator,
    Labeller,
    TextCollator,
    fit_length,
    fit_tokenizer,
    white_of_raw_images,
)
from infometric.hf.pairs import TargetCollator, answer_spans
from infometric.hf.pretrained import Pretrained
from infometric.hf.sequences import Encoded, Ids, IdsCollator, SavedIds, Windows
from infometric.hf.subject import Collate, Subject, float_type
from infometric.hf.templates import ChatEncoder
from infometric.model.roles import IGNORED

_ANSWERING = ("causal-lm", "seq2seq")
_PAIRS = {"seq2seq": "a source and its target", "question-answering": "a question and its context"}


def load_pretrained(inputs: Inputs, data: Data) -> Subject:
    """The model on the CPU, set up for the kind of DATA that it is to read."""
    source = Pretrained(inputs.model, inputs.trust_remote_code, base_model=inputs.base_model)
    if inputs.base_model and not source.adapter:
        raise ArgumentError(f"--base-model is for a PEFT adapter, and {inputs.model} is none.\nLeave it out.")
    model, head = source.model(inputs.head, getattr(torch, inputs.dtype) if inputs.dtype else None)
    if not inputs.dtype and (dtype := float_type(model)) != torch.float32:
        say(f"The weights stay in {str(dtype).removeprefix('torch.')}; --dtype float32 is more precise.")
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    if head != "causal-lm" and (inputs.pack or inputs.all_tokens):
        raise ArgumentError(f"--pack and --all-tokens are for a causal-lm, not {head}.\nLeave them out.")
    if head == "question-answering" and inputs.labelled:
        raise ArgumentError("The command reads no answer spans as labels.\nUse another estimator.")
    data = data if head in _ANSWERING else inputs.without_answers(data)
    family = inputs.family or _family(head, model.config)
    labeller = Labeller(data.reader.path, model.config, family) if inputs.labelled else None
    reading = _Reading(inputs, source, model, head, labeller, data)
    collate = reading.collator()
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    if source.adapter:
        config["adapter"] = source.adapter.definition
    forward = answer_spans if head == "question-answering" else None
    settings = {"head": head} | reading.settings
    return Subject(model, family, reading.data, collate, json.dumps(config, default=str), settings, forward)


def _family(head: str, config: Any) -> str:
    """The distribution whose log-likelihood is the loss that the model would be trained with."""
    if not head.endswith("-classification"):
        return "categorical"
    problem = getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        return "bernoulli"
    return "gaussian" if problem == "regression" or config.num_labels == 1 else "categorical"


@dataclass
class _Reading:
    """Chooses a collator. On the way it notes its ``settings``, and may turn ``data`` into token ids."""

    inputs: Inputs
    source: Pretrained
    model: Any
    head: str
    labeller: Labeller | None
    data: Data
    settings: dict[str, str] = field(default_factory=dict)

    def collator(self) -> Collate:
        kind, images = self.data.reader.kind, self.head == "image-classification"
        readable = ["images"] if images else ["texts", "token ids"]
        readable += ["chats"] * (self.head in (*_ANSWERING, "text-classification"))
        if kind not in (*readable, "arrays"):
            cause = f"{self.inputs.model} reads {readable[0]}, and {self.inputs.data} holds {kind}."
            raise ArgumentError(f"{cause}\nGive it {readable[0]}.")
        if images:
            return self._images()
        if kind == "arrays":
            if self.head == "causal-lm" and not any(row.ndim for row in self._first().values()):
                raise ArgumentError(f"A row of {self.inputs.data} is one token.\nJoin them with --pack.")
            return ArrayCollator(self.model.main_input_name, float_type(self.model))
        if kind == "token ids":
            return self._saved_ids()
        tokenizer = self.source.tokenizer()
        length = self._limited(fit_tokenizer(tokenizer, self.model, self.head, self.inputs.max_length))
        if kind == "texts" and self.head in _PAIRS and len(self._first()) < 2:
            raise ArgumentError(
                f"{self.inputs.model} needs {_PAIRS[self.head]}, and {self.inputs.data} gives single texts.\n"
                "Name both columns, in that order, each with --text-column."
            )
        if self.head == "seq2seq":
            self._scoring("the targets")
            return TargetCollator(tokenizer, length)
        if kind == "chats":
            return self._chats(tokenizer, length)
        if self.inputs.pack:
            return self._packed_texts(tokenizer, length)
        if self.head == "masked-lm":
            self.settings["mask rate"] = f"{self.inputs.mask_rate:g}"
        return TextCollator(
            tokenizer, self.head, length, self.labeller, self.inputs.mask_rate, self.inputs.seed
        )

    def _images(self) -> Collate:
        white = None
        if self.data.reader.kind == "arrays":
            if (white := white_of_raw_images(self.data, self.model.config)) is None:
                say("The rows are taken for the image processor's output, and reach the model as they are.")
                return ArrayCollator(self.model.main_input_name, float_type(self.model))
            say(f"The rows are taken for pixels from 0 to {white:,}, and go through the image processor.")
        return ImageCollator(self.source.image_processor(), float_type(self.model), self.labeller, white)

    def _saved_ids(self) -> Collate:
        """These need no tokenizer, except to tell a classifier where the padding starts."""
        if self.head == "text-classification":
            fit_tokenizer(self.source.tokenizer(), self.model, self.head, None)
        length = self._limited(fit_length(self.model, self.inputs.max_length))
        vocabulary = len(self.model.get_input_embeddings().weight)
        collate = self._encoded(SavedIds(self.head, vocabulary, self.inputs.all_tokens), length, [])
        if self.head.endswith("-lm"):
            chosen = any(IGNORED in record.value["labels"] for record in self.data)
            self._scoring("the tokens that the file's labels or masks keep" if chosen else "all tokens")
        return collate

    def _chats(self, tokenizer: Any, length: int) -> Collate:
        whole = self.inputs.all_tokens or self.head != "causal-lm"
        encoder = ChatEncoder(tokenizer, whole, None if self.inputs.pack else length)
        template = "the tokenizer's" if encoder.takes_template(self._first()) else "none"
        self.settings["chat template"] = template
        say(f"Chat template: {template}.")
        if self.head == "causal-lm":
            self._scoring("all tokens" if whole else "the answers only", hint=not whole)

        def ended(chat: Any) -> Ids:
            ids, end = encoder(chat), tokenizer.eos_token_id
            if end is None or encoder.takes_template(chat) or ids["input_ids"][-1:] == [end]:
                return ids
            return {key: [*values, end] for key, values in ids.items()}

        return self._encoded(ended if self.inputs.pack else encoder, length, [])

    def _packed_texts(self, tokenizer: Any, length: int) -> Collate:
        """The end token follows each document. If the tokenizer starts texts with a token, so do windows."""
        running = isinstance(self.data.reader, RunningText)
        end = [] if running or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        start = [own for own in tokenizer("")["input_ids"][:1] if own == tokenizer.bos_token_id]

        def encode(texts: tuple[str, ...]) -> Ids:
            return {
                "input_ids": tokenizer(*texts, add_special_tokens=False, verbose=False)["input_ids"] + end
            }

        return self._encoded(encode, length, start)

    def _encoded(self, encode: Any, length: int, start: list[int]) -> Collate:
        """Encode every record once now, so that none ends a long run."""
        reader, inputs = self.data.reader, self.inputs
        if inputs.pack:
            self.data = checked(Windows(reader, encode, length, start), inputs.max_examples)
            self.settings["packed"] = "yes"
            announce(self.data)
        else:
            self.data = checked(Encoded(reader, encode), self.data.count)
        padding = max(0, getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0)
        collator = IdsCollator(self.head, length, padding, self.labeller)
        if self.head == "causal-lm" and not any(map(collator.scores, self.data)):
            raise ArgumentError(
                f"No example of {inputs.data} has an answer to score in its first {length:,} tokens.\n"
                "Raise --max-length, or score the prompts too with --all-tokens."
            )
        return collator

    def _first(self) -> Any:
        return next(iter(self.data)).value

    def _limited(self, length: int) -> int:
        self.settings["max length"] = str(length)
        return length

    def _scoring(self, what: str, hint: bool = False) -> None:
        self.settings["scored"] = what
        say(f"Scored: {what}{'; --all-tokens scores the prompts too' * hint}.")
