"""The counts that a run keeps beside its sums."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

# The key of each field in a checkpoint. These are part of the file format, and must not change.
_SCALAR_KEYS = {
    "examples": "examples",
    "positions": "positions",
    "passes": "passes",
    "exact_passes": "exact passes",
    "sampled_factors": "sampled factors",
    "noisy_diagonals": "noisy diagonals",
    "expected_score_squared": "expected score^2",
    "score_squared": "score^2",
    "score_fourth": "score^4",
    "score_eighth": "score^8",
    "pools": "pools",
    "pilot_examples": "looked at",
}
_MAPPING_KEYS = {"surprises": "surprises", "pilot_fourths": "fourths", "predicted_variance": "predicted"}


def _counts() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class Tally:
    """Counts over one pass through the data. Every field is a sum, so tallies of disjoint examples add up.

    Attributes:
        examples: The examples that are in the sums.
        positions: Their predictions that a loss would score, such as a text's tokens.
        passes: Backward passes, summed over the examples.
        exact_passes: The backward passes that an exact result would take, summed over the examples.
        sampled_factors: How often output-space matrices had no closed form, and were estimated from draws.
        noisy_diagonals: The batches whose diagonal from second derivatives was not exact.
        expected_score_squared: Over the drawn labels, the expected squared norm of the score, which is the
            log-likelihood's gradient with respect to the output.
        score_squared: The squared norms of the scores that were drawn.
        score_fourth: The fourth powers of those norms.
        score_eighth: The eighth powers of those norms.
        surprises: For each monitored class, the drawn labels that went against its predicted probability.
        pools: The pools of batches that `Adaptive` has finished.
        pilot_examples: The examples that have had `Adaptive`'s pilot pass.
        pilot_fourths: The pilot gradients' fourth powers, by parameter, or under ``""`` for the whole model.
        predicted_variance: The variance that `Adaptive` predicted for its passes, by the same keys.
    """

    examples: int = 0
    positions: int = 0
    passes: int = 0
    exact_passes: int = 0
    sampled_factors: int = 0
    noisy_diagonals: int = 0

    expected_score_squared: float = 0.0
    score_squared: float = 0.0
    score_fourth: float = 0.0
    score_eighth: float = 0.0
    surprises: defaultdict[str, float] = field(default_factory=_counts)

    pools: int = 0
    pilot_examples: int = 0
    pilot_fourths: defaultdict[str, float] = field(default_factory=_counts)
    predicted_variance: defaultdict[str, float] = field(default_factory=_counts)

    def to_record(self) -> dict[str, float]:
        """The counts as a flat mapping, for a checkpoint or for another rank."""
        record = {key: getattr(self, name) for name, key in _SCALAR_KEYS.items()}
        for name, prefix in _MAPPING_KEYS.items():
            for item, count in getattr(self, name).items():
                record[f"{prefix}/{item}" if item else prefix] = count
        return record

    def load_records(self, *records: Mapping[str, float]) -> None:
        """Replace the counts by the sum of some results of `to_record`. Unknown keys are ignored."""
        for name, key in _SCALAR_KEYS.items():
            number_type = type(getattr(Tally, name))
            setattr(self, name, number_type(sum(record.get(key, 0) for record in records)))

        for name, prefix in _MAPPING_KEYS.items():
            counts = _counts()
            for record in records:
                for key, count in record.items():
                    key_prefix, _, item = key.partition("/")
                    if key_prefix == prefix:
                        counts[item] += count
            setattr(self, name, counts)
