"""`Posterior`, the result of `infometric.laplace`: its predictions, and its file."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from infometric.applications.inverse import paired, stored
from infometric.applications.laplace.linearised import LinearisedModel
from infometric.core.errors import ArgumentError, DataError
from infometric.core.files import FileError, PathLike
from infometric.engine.engine import Engine
from infometric.geometry.families.lookup import FAMILIES, FamilyLike, as_family
from infometric.geometry.predictive import predictive
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import load
from infometric.model.runner import Forward
from infometric.run.numbering import step_of


class Posterior:
    """A normal posterior over some of a model's weights. `laplace` and `Posterior.load` return one.

    Attributes:
        metric: The Fisher on the training data.
        prior: The precision of the prior, which is normal around zero.
        log_evidence: The logarithm of the training data's marginal likelihood under that prior. None if
            they had no labels, or could be read only once.
    """

    def __init__(
        self, model: LinearisedModel, prior: float, log_evidence: float | None, check_fingerprints: bool
    ) -> None:
        self.metric: Metric = model.metric
        self.prior = prior
        self.log_evidence = log_evidence
        self._model = model
        self._check_fingerprints = check_fingerprints

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats to read before relying on the predictions, such as that only some classes are covered."""
        return (*self.metric.notes, *self._model.notes)

    def predict(self, batch: Any) -> Any:
        """The distribution of one batch's outcomes, as a ``torch.distributions`` object.

        It is a ``Categorical``, ``Bernoulli`` or ``Normal`` for those families, and a ``MixtureSameFamily``
        for the others. A model with several heads gets a dict.
        """
        mean, covariance = self.moments(batch)
        family = self._model.engine.runner.family
        if not family.event_ndim:
            covariance = covariance.diagonal(dim1=-2, dim2=-1).reshape(*mean.shape, 1, 1)
        return predictive(family, mean, covariance)

    def moments(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of the linearised model's outputs for one batch.

        This takes a backward pass for each output that is covered, at each position.

        Returns:
            The mean ``(B, C)``, which is the model's own output, and the covariance ``(B, C, C)``. Any axes
            of positions come after B. With more than ``max_classes`` classes, the covariance is over those
            of ``mean.topk(max_classes).indices``, in that order.
        """
        engine = self._model.engine
        paired(self.metric, engine, self._check_fingerprints)  # the model may have been trained since
        with engine.eval_context():
            parts = list(engine.runner.prepare(batch, in_order=True))
            if not parts or any(part is None or engine.runner.is_empty(part) for part in parts):
                raise DataError("The batch is empty, or has an example without tokens.\nLeave that out.")

            moments = [self._model.moments(step_of(engine, part), self.prior) for part in parts]

        means, covariances = zip(*moments, strict=True)
        if parts[0] is not batch and covariances[0].ndim > 3:
            raise DataError(
                "The batch is packed, padded on the left or not padded, so its outputs would not line up "
                "with its tokens.\nGive tensors with a text in each row, padded on the right."
            )
        return torch.cat(means), torch.cat(covariances)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the posterior to one safetensors file, as `Metric.save` does. It does not hold the model."""
        settings = {
            "prior": repr(self.prior),
            "log evidence": repr(self.log_evidence),
            "max classes": str(self._model.max_classes),
            "forward": "default" if self._model.engine.runner.forward is None else "custom",
        }
        metric = copy.copy(self.metric)
        metric.provenance = replace(metric.provenance, settings=metric.provenance.settings | settings)
        metric.save(path, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: nn.Module,
        family: FamilyLike | None = None,
        *,
        forward: Forward | None = None,
        check_fingerprints: bool = True,
    ) -> Self:
        """Read a posterior that `save` wrote.

        Args:
            path: The file.
            model: The model that it was computed for, on any device.
            family: The family that it was computed with, unless that has a name, such as ``"categorical"``.
            forward: The function that it was computed with, if any.
            check_fingerprints: Whether to refuse a model with other weights.
        """
        metric = load(path)
        settings = metric.provenance.settings
        try:
            prior = float(settings["prior"])
            log_evidence = None if settings["log evidence"] == "None" else float(settings["log evidence"])
            max_classes = int(settings["max classes"])
            if not (0 < prior < math.inf and max_classes > 1):
                raise ValueError
        except (KeyError, ValueError) as error:
            raise FileError(
                f"{path} holds a metric, but no posterior.\nPass it to im.laplace as metric=im.load(path)."
            ) from error

        saved_family = metric.provenance.family
        named = {repr(known): known for known in FAMILIES.values()}
        resolved = named.get(saved_family) if family is None else as_family(family)
        if resolved is None or repr(resolved) != saved_family:
            raise ArgumentError(f"The posterior is for the family {saved_family}.\nPass that as family=...")
        if settings.get("forward") == "custom" and forward is None:
            raise ArgumentError("The posterior was computed with a forward function.\nPass it as forward=...")

        engine = Engine(model, resolved, list(metric.layout.shapes), forward)
        blocks = stored(paired(metric, engine, check_fingerprints), prior / metric.examples)
        return cls(LinearisedModel(engine, blocks, max_classes), prior, log_evidence, check_fingerprints)

    def __repr__(self) -> str:
        metric = self.metric
        return f"<Posterior: {metric.structure}, {metric.layout.size:,} parameters, prior {self.prior:.3g}>"
