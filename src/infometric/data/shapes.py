"""Tell records that hold chats, prompts with answers, or token ids from those that hold a text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from infometric.data.chats import holds_messages, read_chat, read_segments
from infometric.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    Fields,
    Wanted,
    candidates,
    canonical,
    names_text,
    place_of,
)
from infometric.data.lines import MAX_CHARACTERS
from infometric.data.records import Kind, Origin, broken

_CHAT_NAMES = ("messages", "conversations", "conversation", "prompt")
_INPUT_NAMES = ("input", "context")  # the second part of a prompt
_ID_NAMES = ("input ids", "token ids", "tokens", "ids")
_LISTED = re.compile(r"\[\s*-?\d")
_PER_TOKEN = ("attention_mask", "token_type_ids", "completion_mask", "assistant_masks")
# These are read as pairs even if the answers are single words, and so could pass for labels.
_SURE_PAIRS = {("prompt", "completion"), ("instruction", "output")}

Columns = Sequence[tuple[str, list[Any]]]  # each one's name and first values


@dataclass(frozen=True)
class Shape:
    """What records hold, in words for the user, and how to ``read`` one: as None if it is empty."""

    kind: Kind
    remark: str
    read: Callable[[Fields], Any]


def find_shape(path: Origin, row: int, columns: Columns, wanted: Wanted) -> Shape | None:
    """None for plain texts."""
    names = [name for name, _ in columns]
    chats = [name for name, values in columns if any(map(holds_messages, values))]
    ids = [name for name, values in columns if any(_holds_ids(name, own) for own in values)]
    pieces = _first([name for name, values in columns if any(map(_are_segments, values))], ["segments"])
    if pieces and not wanted.answer and {*map(canonical, wanted.texts)} <= {"segments"}:
        return Shape(
            "chats", f"The text is in the pieces of {pieces!r}.", partial(read_segments, name=pieces)
        )
    if wanted.texts or wanted.answer:
        asked = [names[place_of(path, row, names, name)] for name in wanted.texts]
        if wanted.answer:
            reply = names[place_of(path, row, names, wanted.answer)]
            if not (asked := asked or _prompts([own for own in names if own != reply])):
                raise broken(path, row, "name the prompt's column with --text-column.")
            return _answered(asked, reply)
        if len(asked) == 1 and asked[0] in ids:
            return _ids(asked[0])
        return _answered(asked, None) if len(asked) == 1 and asked[0] in chats else None
    _refuse_loose_messages(path, row, columns)
    strings = [(name, texts) for name, texts in strings_of(columns) if name not in chats + ids]
    texts = [strings[place][0] for place in candidates(strings) if strings[place][1]]
    only = canonical(texts[0]) if len(texts) == 1 else None
    if only and only != "prompt" and names_text(only):
        return None
    filled = [name for name, cells in strings if cells]
    prompts, answer = _prompts(filled), _first(filled + chats, ANSWER_NAMES)
    others = [name for name in chats if name != answer and not canonical(name).startswith("rejected")]
    if chat := _first(chats, _CHAT_NAMES) or (others[0] if len(others) == 1 else None):
        return _answered([chat], answer)
    if answer in chats:
        return _answered(prompts, answer) if prompts else _answered([answer], None)
    if others:
        raise broken(path, row, f"the chat could be in {others[:20]}. Choose with --text-column.")
    sure = prompts and answer and (not only or (canonical(prompts[0]), canonical(answer)) in _SURE_PAIRS)
    if sure and wanted.answered:
        given = {canonical(name) for name, values in columns if any(own is not None for own in values)}
        late = canonical(prompts[0]) == "instruction" and "input" not in given  # a later record may have one
        return _answered(prompts, answer, unseen=["input"] * late)
    return _ids(name) if not only and (name := _first(ids, _ID_NAMES)) else None


def strings_of(columns: Columns) -> list[tuple[str, list[str]]]:
    """The columns with only those values that are strings."""
    return [(name, [own for own in values if isinstance(own, str)]) for name, values in columns]


def _first(names: Sequence[str], usual: Sequence[str]) -> str | None:
    spelled = {canonical(name): name for name in names}
    return next((spelled[name] for name in usual if name in spelled), None)


def _prompts(names: Sequence[str]) -> list[str]:
    return [own for own in (_first(names, PROMPT_NAMES), _first(names, _INPUT_NAMES)) if own]


def _refuse_loose_messages(path: Origin, row: int, columns: Columns) -> None:
    """As texts, the messages of a chat would include its system prompt."""
    parts = {canonical(name): values for name, values in strings_of(columns)}
    for speaker, said in (("role", "content"), ("from", "value")):
        if said in parts and "system" in map(canonical, parts.get(speaker, ())):
            remedy = f'Save each chat as {{"messages": [...]}}, or pass --text-column {said} for plain texts.'
            raise broken(path, row, f"each record is one message, and some are system prompts. {remedy}")


def _answered(prompts: list[str], answer: str | None, unseen: Sequence[str] = ()) -> Shape:
    asked = " and ".join(map(repr, prompts))
    remark = (
        f"The prompt is in {asked}, and the answer in {answer!r}." if answer else f"The chat is in {asked}."
    )
    return Shape("chats", remark, partial(read_chat, prompts=[*prompts, *unseen], answer=answer))


def _ids(name: str) -> Shape:
    return Shape("token ids", f"The token ids are in {name!r}.", partial(_read_ids, name=name))


def _read_ids(fields: Fields, name: str) -> dict[str, list[int]] | None:
    """The ids, with what a tokenizer or a trainer has saved beside them."""
    if not (ids := fields.get(name)):
        return None
    found = {"input_ids": ids} | {key: own for key in _PER_TOKEN if (own := fields.optional(key))}
    if isinstance(labels := fields.optional("labels"), list) or _LISTED.match(str(labels)):
        found["labels"] = labels
    for key, saved in found.items():
        if (values := _whole(saved)) is None:
            raise fields.broken(f"{name if saved is ids else key!r} is not a list of whole numbers.")
        found[key] = values
        if len(values) > MAX_CHARACTERS:
            raise fields.broken(f"it has more than the limit of {MAX_CHARACTERS:,} tokens. Split it.")
        if key != "labels" and len(values) != (count := len(found["input_ids"])):
            raise fields.broken(f"there are {count:,} token ids, but {key!r} has {len(values):,} entries.")
    return found


def _are_segments(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and {"label", "text"} <= {*map(canonical, first)}


def _holds_ids(name: str, value: Any) -> bool:
    """A table's cell holds a list as text."""
    if isinstance(value, str):
        return canonical(name) in _ID_NAMES and bool(_LISTED.match(value))
    return bool(value) and isinstance(value, list) and (canonical(name) == "input ids" or bool(_whole(value)))


def _whole(values: Any) -> list[int] | None:
    """The numbers of a list, also as pandas writes it; None unless all are whole."""
    if isinstance(values, str) and _LISTED.match(values) and values.endswith("]"):
        values = values[1:-1].replace(",", " ").split()
    if not isinstance(values, list):
        return None
    with suppress(TypeError, ValueError, OverflowError):
        numbers = [own if isinstance(own, int) else float(own) for own in values]
        if (whole := list(map(int, numbers))) == numbers:
            return whole
    return None
