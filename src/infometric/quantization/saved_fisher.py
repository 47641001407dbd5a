"""Use a Fisher that was computed earlier, in place of computing one.

A Fisher is a mean over examples, and the KL is reported per token. So besides checking that the Fisher fits
the model, we need the number of its *scored* tokens: those whose prediction it covers. A result records that
number. For a file of an earlier release, the data is read again with the same preprocessing, and its tokens
are counted.
"""

import logging
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn

from infometric.core.errors import ArgumentError, DataError
from infometric.core.fingerprint import differing_weights, fingerprint_of
from infometric.core.layout import abridge
from infometric.core.short_names import short_name
from infometric.core.wording import Option, Phrase, printable
from infometric.data.records import format_count
from infometric.geometry.families.discrete import Categorical
from infometric.hf.options import DataOptions
from infometric.hf.preprocessing import Preprocessing, ScoredTokens
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import load
from infometric.model.validation import InputWarning
from infometric.quantization.calibration_data import CalibrationBatches

logger = logging.getLogger(__name__)

# The keys in ``Metric.provenance.settings`` under which earlier releases of ``save_fisher`` stored counts.
_TOKENS_KEY = "scored tokens"
_EXAMPLES_KEY = "examples"

_COMPUTE_AGAIN = Phrase(
    "Leave out {fisher}; {save_fisher} writes a file that fits.",
    fisher=Option("fisher"),
    save_fisher=Option("save_fisher"),
)


class SavedFisher:
    """A Fisher from a file or from the caller, checked to be one that predicts a language model's KL.

    Attributes:
        info: The Fisher, on the CPU and without any factor that it has been multiplied by.
        name: Its file, or a description, for messages.
    """

    def __init__(self, source: Path | Metric) -> None:
        if isinstance(source, Metric):
            self.name = "The Metric"
            self.info = source.to("cpu")
        else:
            self.name = str(source)
            self.info = load(source)

        self._check_predicts_kl()
        if self.info.provenance.scale != 1:
            self.info = self.info / self.info.provenance.scale

    def data_options(self, options: DataOptions) -> DataOptions:
        """Change the options so that they read the examples that the Fisher was computed on."""
        # If the number of tokens was recorded, the data is not needed, so read as little as possible.
        max_examples = 1 if self._recorded_tokens() else self.info.examples
        options = replace(options, max_examples=max_examples)

        recorded = Preprocessing.from_settings(self.info.provenance.settings)
        if recorded.max_length is None:  # as for a result of `fisher` in Python, whose notes tell of any cut
            cut = re.search(r"truncated to (\d+) tokens", " ".join(self.info.notes))
            return replace(options, max_length=int(cut[1])) if cut and not options.max_length else options
        all_tokens = recorded.scored is ScoredTokens.ALL
        return replace(options, max_length=recorded.max_length, pack=recorded.packed, all_tokens=all_tokens)

    def check_covers(self, model: nn.Module, model_name: str, parameters: Iterable[str]) -> None:
        """Refuse a Fisher that lacks one of ``parameters``, or that was computed for other weights."""
        for name in parameters:
            if self.info.layout.shapes.get(name) != model.get_parameter(name).shape:
                raise ArgumentError(
                    f"{self.name} has no Fisher for {name}: it is another model's, or covers only some "
                    "parameters, or treats as tied a head that the GGUF stores apart.",
                    remedy=_COMPUTE_AGAIN,
                )

        provenance = self.info.provenance
        if differing := differing_weights(
            provenance.fingerprint, fingerprint_of(dict(model.named_parameters()))
        ):
            raise ArgumentError(
                f"{self.name} was computed for other weights than those of {model_name}: they differ in "
                f"{abridge(differing, most=2)}.",
                remedy=_COMPUTE_AGAIN,
            )

        recorded_model = provenance.settings.get("model", model_name)
        if not provenance.fingerprint and Path(recorded_model).name != Path(short_name(model_name)).name:
            message = (
                f"{self.name} was computed for {recorded_model}, and is too old to have a fingerprint of "
                f"its weights. Is that {model_name}?"
            )
            warnings.warn(printable(message), InputWarning, stacklevel=2)

    def count_tokens(self, batches: CalibrationBatches, data_name: str) -> int:
        """The number of tokens that the Fisher scored. ``batches`` were read with `data_options`."""
        if recorded_tokens := self._recorded_tokens():
            return recorded_tokens

        remedy = "Give the data that it was computed on, whose tokens are to be counted."
        if batches.examples != self.info.examples:
            examples = format_count(self.info.examples, "example")
            raise DataError(
                f"{self.name} is a mean over {examples}, and {data_name} has {batches.examples:,}.",
                remedy=remedy,
            )
        recorded_data = self.info.provenance.settings.get("data", data_name)
        if Path(recorded_data).name != Path(data_name).name:  # the folder may have moved
            raise DataError(f"{self.name} was computed on {recorded_data}, not {data_name}.", remedy=remedy)
        logger.info(
            f"{self.name} is taken to be over the {batches.tokens:,} scored tokens of these examples."
        )
        return batches.tokens

    def _check_predicts_kl(self) -> None:
        provenance = self.info.provenance
        categorical = repr(Categorical())
        is_sum = any("a sum of metrics" in note for note in provenance.notes)  # which may lack a fingerprint
        if provenance.kind != "Fisher":
            cause = f"{self.name} holds an energetic metric, which does not predict a KL."
        elif provenance.estimator.startswith("Empirical"):
            cause = f"{self.name} holds the empirical Fisher, which does not predict a KL."
        elif provenance.family != categorical:
            cause = f"{self.name} is the Fisher of {provenance.family}, not {categorical}."
        elif is_sum or (provenance.fingerprint and not provenance.positions):
            cause = (
                f"{self.name} is no plain mean over a known number of tokens: it is a sum, has weighted "
                "examples, or has a part from an earlier release. Results are pooled with im.combine."
            )
        else:
            return
        raise ArgumentError(cause, remedy=Phrase("Leave out {fisher}.", fisher=Option("fisher")))

    def _recorded_tokens(self) -> int | None:
        """The Fisher's own count of its tokens, if it has one that covers all examples."""
        if self.info.provenance.positions:
            return self.info.provenance.positions

        settings = self.info.provenance.settings
        if _TOKENS_KEY not in settings:
            return None
        # A result that was pooled from several keeps only the settings of the first.
        if int(settings.get(_EXAMPLES_KEY, self.info.examples)) != self.info.examples:
            return None
        return int(settings[_TOKENS_KEY])
