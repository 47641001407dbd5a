"""What `infometric.quantize` returns: the chosen types, and their measured and predicted KL.

A *type* is the format that one tensor is stored in, such as Q4_K. A *preset* is one of llama.cpp's own
mixtures of types, such as Q4_K_M.
"""

from dataclasses import dataclass, field
from pathlib import Path

from infometric.core.wording import Option, Phrase

_SETTLED_EXCESS_KL = 0.02  # see `Stability.settled`
_SAME_SIZE = 0.005  # files that differ by less than this share are described as equal in size


@dataclass(frozen=True)
class Prediction:
    """The size of a quantized model, and how far its predictions are expected to move.

    Attributes:
        size: The file's size in bytes.
        bits: The file's size in bits per weight.
        predicted_kl: The KL divergence per token from the unquantized model, on text like the data.
        predicted_kl_stderr: The standard error from having only this data, if it is known. It leaves out the
            error of the quadratic approximation.
    """

    size: int
    bits: float
    predicted_kl: float
    predicted_kl_stderr: float | None


@dataclass(frozen=True)
class PresetPrediction(Prediction):
    """The prediction for one of llama.cpp's presets, such as Q4_K_M, made with ``llama-imatrix``."""

    name: str


@dataclass(frozen=True)
class Measurement:
    """The real KL divergence per token of a quantized model from the original, on held-out examples.

    Attributes:
        kl: Its value.
        stderr: The standard error from having only those examples; None if there is only one.
        tokens: The number of their tokens that were scored.
        held_out: False if the KL is that on all examples, as the few held-out ones had clearly less.
    """

    kl: float
    stderr: float | None
    tokens: int
    held_out: bool = True


@dataclass(frozen=True)
class Stability:
    """How much the choice of types depends on the sample of data, estimated by the bootstrap.

    Attributes:
        changed: How many tensors would get another type with other data, on average.
        tensors: How many tensors are quantized.
        excess_kl: The share by which the KL exceeds that of a choice made with unlimited data.
    """

    changed: int
    tensors: int
    excess_kl: float

    @property
    def settled(self) -> bool:
        """Whether the excess KL is below 2%, so that more data is not worth its time."""
        return self.excess_kl < _SETTLED_EXCESS_KL


@dataclass(frozen=True)
class TensorChoice:
    """The type that was chosen for one tensor.

    Attributes:
        type: Its name, such as ``"Q4_K"``.
        bits: The type's bits per weight.
        size: The tensor's size in bytes.
        predicted_kl: The tensor's part of the predicted KL per token.
        preset_type: The tensor's type in the preset, if there is one.
    """

    type: str
    bits: float
    size: int
    predicted_kl: float
    preset_type: str | None


@dataclass(frozen=True)
class QuantizationResult(Prediction):
    """What `infometric.quantize` has chosen and written.

    Attributes:
        size: The output's size in bytes. With ``files_only`` it is an upper bound.
        bits: Its size in bits per weight.
        predicted_kl: The KL divergence per token from the unquantized model, as the Fisher predicts it.
        predicted_kl_stderr: The standard error from having only this data, if it is known.
        measured_kl: The real KL divergence per token, on examples that were held out of the data. It is None
            with ``files_only`` or ``fisher``, and if the data has only one example. If under 1,024 tokens
            were held out and the KL on all examples is over 20% higher, it is that KL, and a note says so.
        measured_kl_stderr: Its standard error, if two examples or more were held out.
        plain: The ``kl``, ``stderr`` and ``tokens`` that were measured on the same examples for plain
            rounding, that is, for the types and codes that are best without error feedback.
        error_feedback: Whether the output was rounded with error feedback. It is not if nothing could be
            measured, or if plain rounding measured better.
        limit: The most bytes that the file was allowed.
        preset: The first four values above, and the ``name``, for the preset of llama.cpp that ``like``
            named, or else for the one nearest in size. A folder has None.
        stability: How many tensors would get another type with other data (``changed`` of ``tensors``), the
            share of KL that this costs (``excess_kl``), and whether that is negligible (``settled``). It is
            None if the Fisher has too few groups of examples to tell.
        examples: The number of examples that the Fisher is a mean over.
        tokens: The number of their tokens that were scored, that is, whose prediction the Fisher covers.
        notes: Such as on how many texts were truncated, and on what an option has left out.
        files: The paths that were written, under the keys ``"output"`` (or with ``files_only``,
            ``"imatrix"`` and ``"types_file"``), ``"report"`` and ``"fisher"``.
        command: With ``files_only``, the shell command that writes the model.
        tensors: For each quantized tensor, its ``type``, ``bits``, ``size``, ``predicted_kl`` and
            ``preset_type``.
    """

    limit: int
    preset: PresetPrediction | None
    stability: Stability | None
    examples: int
    tokens: int
    notes: tuple[str, ...]
    files: dict[str, Path]
    command: str | None
    tensors: dict[str, TensorChoice] = field(repr=False)
    measured_kl: float | None = None
    measured_kl_stderr: float | None = None
    plain: Measurement | None = None
    error_feedback: bool = False

    @property
    def types(self) -> dict[str, str]:
        """The type of each quantized tensor, by its name in the file."""
        return {name: choice.type for name, choice in self.tensors.items()}

    @property
    def comparison(self) -> str:
        """Sentences that compare the KL with that of plain rounding, and with the preset's."""
        sentences = []
        if self.plain and self.measured_kl is not None and self.error_feedback:
            kl = _less_or_more(self.measured_kl, self.plain.kl)
            tokens = f"{self.plain.tokens:,} {'held-out tokens' if self.plain.held_out else 'tokens'}"
            sentences.append(f"Measured: {kl} KL than plain rounding, on {tokens}.")
        if self.preset:
            sentences.append(self._compare_with(self.preset))
        return " ".join(sentences)

    def _compare_with(self, preset: PresetPrediction) -> str:
        kl = _less_or_more(self.predicted_kl, preset.predicted_kl)
        growth = self.size / preset.size - 1
        if abs(growth) < _SAME_SIZE:
            size = "of the same size"
        elif growth > 0:
            size = f"{growth:.0%} larger"
        else:
            size = f"{-growth:.0%} smaller"
        return f"Predicted: {kl} KL than {preset.name} with llama-imatrix, in a file {size}."

    @property
    def verdict(self) -> str:
        """A sentence on whether more data would change the choice of types."""
        stability = self.stability
        if stability is None:
            return Phrase(
                "Whether more data would change the choice is unknown: that takes 8 examples or more, and "
                "for a saved Fisher {option}.",
                option=Option("replicates", 16),
            )
        if stability.settled and not stability.changed:
            return "More data would hardly change the choice: resampled data gives the same types."

        change = (
            f"about {stability.changed} of {stability.tensors} tensors would get another type, "
            f"for {stability.excess_kl:.1%} less KL"
        )
        if stability.settled:
            return f"More data would hardly change the choice: {change}."
        return Phrase(
            "More data would change the choice: {change}. Give more text, and raise {tokens}.",
            change=change,
            tokens=Option("tokens"),
        )


def _less_or_more(kl: float, other: float) -> str:
    ratio = kl / other if other else 1
    return f"{1 - ratio:.0%} less" if ratio <= 1 else f"{ratio - 1:.0%} more"


def format_kl(prediction: Prediction) -> str:
    """The predicted KL with its standard error, if that is known.

    >>> format_kl(Prediction(size=81_520_000, bits=5.24, predicted_kl=0.04862, predicted_kl_stderr=0.00318))
    '0.0486 +- 0.0032'
    """
    if prediction.predicted_kl_stderr is None:
        return f"{prediction.predicted_kl:.3g}"
    return f"{prediction.predicted_kl:.3g} +- {prediction.predicted_kl_stderr:.2g}"


def format_size(size: float) -> str:
    """A number of bytes in decimal units, as the option ``size`` reads them.

    >>> format_size(95_040_000), format_size(4.2e9), format_size(51_200)
    ('95.04 MB', '4.2 GB', '51.2 kB')
    """
    if size >= 1e9:
        return f"{size / 1e9:.4g} GB"
    if size >= 1e6:
        return f"{size / 1e6:.4g} MB"
    return f"{size / 1e3:.4g} kB"
