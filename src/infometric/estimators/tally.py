"""`Tally`, the counts that a run keeps while it sums squared per-example gradients into a Fisher matrix.

They say what the run cost, and whether its error bars can be trusted. A *pass* is a backward pass of one
example. A *position* is one prediction: a classifier has one for each example, and a language model one for
each token.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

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
    """Counts over the examples read so far. Every field is a sum, so tallies of disjoint examples add up.

    The second group of fields is for estimators that draw labels from the model, such as `Score`. A label's
    *score* is the gradient of its log-likelihood with respect to the model's output.

    The third group is for `Adaptive`, the estimator that spends passes until the error is small enough. It
    plans them for one *pool* of consecutive batches at a time, from a *pilot*: a trial pass of each example,
    whose gradient is measured.

    Attributes:
        examples: The examples whose gradients have been summed.
        positions: Their positions, without those that are masked or padding.
        passes: The passes, summed over the examples.
        exact_passes: The passes that an exact result would take, summed over the examples.
        sampled_factors: The chunks of positions at which the information matrix over the model's output had
            no closed form, and was estimated from drawn outcomes. If there are any, the result gets a note.
        noisy_diagonals: The batches for which `NegativeHessian` or `Mixed` gave a diagonal that depends on
            the drawn labels. These estimators use the log-likelihood's second derivatives.

        expected_score_squared: The expectation of ``score_squared``, from a closed form.
        score_squared: The squared norms of the drawn labels' scores.
        score_fourth: The fourth powers of those norms.
        score_eighth: The eighth powers of those norms.
        surprises: For each class, the draws that chose it although its probability was at most a half, or
            missed it although that was at least a half. Of many classes, only an evenly spaced few are
            counted, and the keys number those. The counts are whole, but typed like the other mappings.

        pools: The finished pools.
        pilot_examples: The examples that have had a pilot.
        pilot_fourths: The fourth powers of the pilot gradients' elements, by the parameter's name, or under
            ``""`` for the whole model.
        predicted_variance: The variance that the planned passes were predicted to add, by the same keys.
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
            total = sum(record.get(key, 0) for record in records)
            setattr(self, name, int(total) if name in _INTEGER_FIELDS else float(total))

        for name, prefix in _MAPPING_KEYS.items():
            counts = _counts()
            for record in records:
                for key, count in record.items():
                    key_prefix, _, item = key.partition("/")
                    if key_prefix == prefix:
                        counts[item] += count
            setattr(self, name, counts)


_INTEGER_FIELDS = {entry.name for entry in fields(Tally) if isinstance(entry.default, int)}
