"""A loaded model together with its data, ready for a function such as `infometric.fisher`."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from infometric.core.short_names import short_name
from infometric.data.opening import Data
from infometric.hf.arrays import input_dtype
from infometric.hf.batches import Batches
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.preprocessing import PreparedData
from infometric.model.runner import Forward

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workload:
    """A model with all that is needed to run it on the data.

    Attributes:
        family: The distribution that the model's output describes, such as ``"categorical"`` for logits.
        definition: What defines the model besides its weights, such as its config. A run that resumes
            from a checkpoint compares it.
        prepare: Prepares other data for the same model.
        forward: How to call the model on a batch, if not in the usual way.
    """

    model_options: ModelOptions
    data_options: DataOptions
    model: nn.Module
    family: str
    data: PreparedData
    definition: str
    prepare: Callable[[DataOptions, Data], PreparedData]
    forward: Forward | None = None

    def batches(self, rank: int = 0, ranks: int = 1) -> Batches:
        """The batches of process number ``rank`` out of ``ranks``, in the order of the data."""
        return Batches(self.data.records, self.data.collate, self.data_options.batch_size, rank, ranks)

    def run(self, function: Callable[..., Result], batches: Iterable[Any], **options: Any) -> Result:
        """Call ``function(model, batches, family, params=..., **options)``.

        If ``batches`` is a `Batches`, an error that one of them may have caused gets a note with its rows.
        """
        if self.forward is not None:
            options["forward"] = self.forward
        params = self.model_options.params or None
        with batches.locating_errors() if isinstance(batches, Batches) else nullcontext():
            return function(self.model, batches, self.family, params=params, **options)

    def settings(self, placement: str) -> dict[str, str]:
        """How the model and the data were read, in words, for a result's provenance.

        Args:
            placement: Where the model is, as `placement.place` returned it.
        """
        settings = {"model": short_name(self.model_options.name)}
        if self.model_options.base_model:
            settings["base model"] = short_name(self.model_options.base_model)
        settings["data"] = short_name(self.data.records.reader.path)
        settings |= self.data.preprocessing.to_settings()

        default_parameters = "the adapter's" if hasattr(self.model, "peft_config") else "all"
        settings["parameters"] = ", ".join(self.model_options.params) or default_parameters
        settings["batch size"] = str(self.data_options.batch_size)
        settings["dtype"] = str(input_dtype(self.model)).removeprefix("torch.")
        settings["device"] = placement
        return settings
