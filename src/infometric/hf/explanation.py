"""The work of ``infometric influence``: rank a workload's examples, and look up their rows and texts."""

from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from infometric.applications.influence import Influence, influence
from infometric.core.errors import DataError, ModelError
from infometric.core.short_names import short_name
from infometric.core.wording import Option, Phrase
from infometric.data.chats import Chat
from infometric.data.opening import Data
from infometric.hf.options import DataOptions
from infometric.hf.placement import place
from infometric.hf.pretrained import Pretrained
from infometric.hf.workload import Workload
from infometric.metric.block_diagonal import load
from infometric.report.influence import Example, Explanation, Query, ScoredExample
from infometric.run.ranks import RankError, Ranks

_SUM_BYTES = 16  # for each parameter element, roughly: EKFAC's eigenvalues and eigenvectors, and a query

_MEANING = (
    "A positive score means that training on the example lowers the query's loss. The scores are for this "
    "model alone: one trained with another seed may depend on other examples."
)
_UNCHECKED = Phrase(
    "{option} tells whether the ranking survives another estimate of the Fisher.",
    option=Option("recheck", True),
)


def explain(
    train: Workload,
    train_data: Data,
    query_options: DataOptions,
    query_data: Data,
    device: torch.device,
    group: "dist.ProcessGroup | None",
    *,
    top: int,
    fisher: Path | None,
    damping: float | None,
    recheck: bool,
    check_fingerprints: bool,
) -> Explanation:
    """Place the model on ``device``, and rank. With a ``group``, every rank makes this call.

    ``train_data`` and ``query_data`` are as their options opened them. The keywords are the command's.
    """
    ranks = None if group is None else Ranks(group, device)
    batches = train.batches()
    with nullcontext() if ranks is None else ranks.working():
        queries = replace(train, data_options=query_options, data=train.prepare(query_options, query_data))
        query_batches = queries.batches()
        metric = None if fisher is None else load(fisher)
        placement = place(train, batches, device, ranks=ranks.size if ranks else 1, sum_bytes=_SUM_BYTES)
    if ranks and len(set(ranks.gather((train.data.records.digest, queries.data.records.digest)))) > 1:
        raise RankError("The ranks find different contents in the data files.\nGive all the same files.")

    def rank(model: Any, batches: Any, family: str, **options: Any) -> Influence:
        options = {"top": top, "damping": damping, "progress": True, "group": group} | options
        with query_batches.locating_errors():
            return influence(model, batches, query_batches, family, **options)

    seed = train.data_options.seed
    estimate: dict[str, Any] = {"seed": seed} if metric is None else {"metric": metric}
    found = train.run(rank, batches, check_fingerprints=check_fingerprints, **estimate)
    for workload, count in ((train, found.examples), (queries, len(found.scores))):
        if count != workload.data.records.count:
            raise DataError(
                f"The {workload.data.records.count:,} rows of {workload.data.records.reader.path} gave "
                f"{count:,} examples, so a score names no row.\nGive each example a row of its own."
            )

    stability: list[float | None] = [None] * len(found.scores)
    if recheck:
        same_parameters = replace(train.model_options, params=list(found.metric.layout.shapes))
        other = replace(train, model_options=same_parameters).run(rank, batches, seed=seed + 1)
        stability = found.stability(other, top).tolist()

    notes = [*batches.counts.notes(train.data.preprocessing.max_length)]
    for note in query_batches.counts.notes(queries.data.preprocessing.max_length):
        notes.append(Phrase("Of the queries, {note}", note=note))
    if train.data_options.pack:
        notes.append("Each example is a window of tokens, and has the row in which that ends.")
    notes += [_MEANING] if recheck else [_MEANING, _UNCHECKED]

    settings = train.settings(placement) | {"queries": short_name(query_data.reader.path)}
    settings["Fisher"] = "EKFAC on the data" if fisher is None else short_name(fisher)
    decode = partial(_decode, cache(partial(_tokenizer, train)))
    listed = _list_queries(found, stability, partial(_look_up, train, train_data, decode))
    shown = _look_up(queries, query_data, decode, range(len(listed)))
    rows = [Query(**asdict(shown[index]), **fields) for index, fields in enumerate(listed)]
    return Explanation(rows, found.examples, found.damping, notes, settings)


def _list_queries(
    found: Influence,
    stability: list[float | None],
    look_up: Callable[[Collection[int]], dict[int, Example]],
) -> list[dict[str, Any]]:
    """For each query, the fields that a `Query` has beyond those of an `Example`."""
    assert found.harmful_scores is not None
    assert found.harmful_indices is not None
    examples = look_up(set(torch.cat([found.indices, found.harmful_indices]).flatten().tolist()))

    def scored(scores: Tensor, indices: Tensor, sign: int) -> list[ScoredExample]:
        pairs = zip(scores.tolist(), indices.tolist(), strict=True)
        return [
            ScoredExample(**asdict(examples[index]), score=score)
            for score, index in pairs
            if score * sign > 0
        ]

    return [
        {
            "helpful": scored(found.scores[query], found.indices[query], sign=1),
            "harmful": scored(found.harmful_scores[query], found.harmful_indices[query], sign=-1),
            "stability": share,
        }
        for query, share in enumerate(stability)
    ]


def _look_up(
    workload: Workload, opened: Data, decode: Callable[[list[int]], str], indices: Collection[int]
) -> dict[int, Example]:
    """The examples with some indices. Chats are shown as they were read, and not as their tokens."""
    records = workload.data.records
    if (
        opened.reader.kind == "chats"
        and records.reader.kind == "token ids"
        and not workload.data_options.pack
    ):
        records = opened

    examples = {}
    for index, record in enumerate(records):
        if index not in indices:
            continue
        value = record.value
        text = ""
        if isinstance(value, Chat):
            text = "\n".join(f"{message['role']}: {message['content']}" for message in value.messages)
        elif records.reader.kind == "texts":
            text = "\n".join(value)
        elif records.reader.kind == "token ids":
            text = decode(value["input_ids"])
        elif records.reader.kind == "images":
            text = f"{value.parent.name}/{value.name}"
        examples[index] = Example(record.row, text, None if record.label is None else str(record.label))
    return examples


def _tokenizer(workload: Workload) -> Any:
    """The model's tokenizer; None if it has none, which token ids do not need."""
    options = workload.model_options
    if not options.is_script:
        with suppress(ModelError):
            return Pretrained.named_by(options).tokenizer()
    return None


def _decode(tokenizer: Callable[[], Any], ids: list[int]) -> str:
    return " ".join(map(str, ids)) if tokenizer() is None else str(tokenizer().decode(ids))
