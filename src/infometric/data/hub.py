"""Stream the records of a data set on the Hugging Face Hub, through the package ``datasets``."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from infometric.core.errors import InfometricError
from infometric.core.extras import require
from infometric.core.files import lack_of_room
from infometric.data.iterables import CachedIterator, IterableRows
from infometric.data.records import data_error

logger = logging.getLogger(__name__)

_NAME = re.compile(
    r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<config>[^:\s]*)(:(?P<split>\S+))?)?", re.ASCII
)


def is_hub_name(name: str) -> bool:
    """Whether a name is ``owner/name[:config[:split]]``, and ``owner`` is not a folder here."""
    match = _NAME.fullmatch(name)
    return match is not None and not os.path.exists(match["owner"])


class HubRows:
    """Streams ``(row, record)`` from one split of a data set.

    Args:
        name: A name that `is_hub_name` accepts.
        whole: Whether all rows are needed. They are then downloaded into the cache of ``datasets``.
            Otherwise they are fetched as they are first read, and kept in memory.
    """

    def __init__(self, name: str, whole: bool) -> None:
        self.path = name
        self.remarks: dict[str, str] = {}
        match = _NAME.fullmatch(name)
        assert match is not None
        datasets = require(
            "datasets", "hf", f"There is no file or folder {name}, and reading it from the Hub"
        )

        # Neither the cache nor a slice, as in "train[:10%]", can be streamed.
        streaming = not (whole or datasets.config.HF_HUB_OFFLINE or "[" in name)
        logger.info(f"Loading {name} from the Hub ...")
        with self._explaining("there is no such file or folder, and it cannot be loaded from the Hub"):
            dataset = datasets.load_dataset(
                match["repository"], match["config"] or None, split=match["split"], streaming=streaming
            )
        if isinstance(dataset, Mapping):
            prefix = f"{match['repository']}:{match['config'] or ''}"
            dataset = dataset[self._choose_split(list(map(str, dataset)), prefix)]

        self._rows: Iterable[Any] = IterableRows(dataset)
        if streaming:
            self._rows = CachedIterator(iter(self._rows))

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self._explaining("it cannot be read from the Hub"):
            yield from self._rows

    def _choose_split(self, splits: list[str], prefix: str) -> str:
        if len(splits) > 1 and "train" not in splits:
            message = f"it has the splits {splits}. Name one, as in {prefix}:{splits[0]}."
            raise data_error(self.path, None, message)
        split = splits[0] if len(splits) == 1 else "train"
        self.remarks["split"] = f"The split {split!r} was read."
        return split

    @contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        try:
            yield
        except InfometricError:
            raise
        except Exception as error:  # datasets passes on those of its HTTP client and of each file format
            cause = lack_of_room(error) or " ".join(str(error).split())[:400].rstrip(".")
            remedy = "A data set is named as owner/name, owner/name:config or owner/name:config:split."
            raise data_error(self.path, None, f"{failure} ({cause}). {remedy}") from error
