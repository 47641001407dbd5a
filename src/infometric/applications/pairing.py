"""What a merge reads from the provenance of a metric: its weights, and the length of its examples."""

from collections.abc import Sequence

from infometric.core.errors import ArgumentError
from infometric.core.fingerprint import Fingerprint, differing_weights
from infometric.core.layout import abridge
from infometric.core.provenance import Provenance
from infometric.core.wording import Option, Phrase


def require_own_weights(record: Provenance, fingerprint: Fingerprint, metric: str, model: str) -> None:
    """Refuse a metric that was computed for other weights. ``metric`` and ``model`` are for the message."""
    if differing := differing_weights(record.fingerprint, fingerprint):
        raise ArgumentError(
            f"{metric} was computed for other weights than those of {model}: they differ in "
            f"{abridge(differing, most=2)}.",
            remedy=Phrase(
                "Give each model its own Fisher, and compute that again if the model has changed since. "
                "To use it all the same, pass {unchecked}.",
                unchecked=Option("check_fingerprints", False),
            ),
        )


def length_scales(records: Sequence[Provenance], shares: Sequence[float]) -> list[float]:
    """The factor that brings each metric to the mean number of positions per example; 1 if it has no count.

    Dividing by that number would do as well, but this way a damping keeps the units of the metrics.
    """
    lengths = {
        index: record.positions / record.examples for index, record in enumerate(records) if record.positions
    }
    total_share = sum(shares[index] for index in lengths)
    if not total_share or len(set(lengths.values())) == 1:
        return [1.0] * len(records)
    mean = sum(shares[index] * length for index, length in lengths.items()) / total_share
    return [mean / lengths.get(index, mean) for index in range(len(records))]


def length_remarks(records: Sequence[Provenance]) -> list[str]:
    """A sentence if the examples are sequences, and some metric does not say how long."""
    unknown = [str(index) for index, record in enumerate(records) if not record.positions]
    if not unknown or all((record.positions or 0) <= record.examples for record in records):
        return []
    return [
        f"Metric {abridge(unknown)} has no count of its positions, as it is a sum, weighted or from an "
        "earlier release. Its examples are taken to be as long as the others'."
    ]
