"""Evidence that two sweeps saw the same matrix."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from infometric.core.errors import DataError
from infometric.engine.batches import tensors_in
from infometric.estimators.base import Estimator, Step, Term
from infometric.structures.accumulator import Accumulator
from infometric.structures.sums import RunningSum


class Witness(Accumulator):
    """An accumulator that keeps two checksums: one of the outputs, and one of the examples' order."""

    def terms(self, estimator: Estimator, step: Step) -> Iterator[Term]:
        output = step.evaluation.output
        sizes = output.values.detach().nan_to_num(0, 0, 0).abs_()
        sizes = sizes.reshape(*sizes.shape[:2], -1).sum(2, dtype=torch.float64)
        order = step.generator.initial_seed() % 2**32  # which tells the rank and the batch's place
        for tensor in tensors_in(step.evaluation.batch):
            if tensor.layout == torch.strided and not tensor.is_nested:
                octets = (
                    tensor.detach()
                    .cpu()
                    .flatten()
                    .clone(memory_format=torch.contiguous_format)
                    .view(torch.uint8)
                )
                order = zlib.crc32(octets.numpy().data, order)
        self.record("outputs", float((sizes if output.mask is None else sizes[output.mask]).sum()))
        self.record("order", order)
        self.record("rounding", min(100 * torch.finfo(output.values.dtype).eps, 1e-3) * len(sizes))
        return super().terms(estimator, step)

    def record(self, key: str, amount: float) -> None:
        """Add to a number that is part of the state."""
        if key not in self.sums:
            self.sums[key] = RunningSum((), torch.float64, self.layout.device)
        self.sums[key].head.add_(amount)

    def recorded(self, key: str) -> float:
        """The total of what was given to `record`."""
        return float(self.sums[key].total()) if key in self.sums else 0.0


@dataclass(frozen=True)
class Evidence:
    """What a first sweep saw.

    Attributes:
        outputs: The checksum of the outputs.
        order: That of the batches; None if nothing was drawn, so that their order does not matter.
        tolerance: The relative change in the first that rounding can explain.
    """

    outputs: float
    order: float | None
    tolerance: float

    def check(self, witness: Witness) -> None:
        """Refuse a later sweep that saw something else."""
        if not math.isclose(witness.recorded("outputs"), self.outputs, rel_tol=self.tolerance):
            raise DataError(
                "The model's outputs have changed since this implicit metric was made, so it is no longer "
                "the same matrix. The model was trained or moved, or the data varies (augmentation).\n"
                "Compute the metric again, or compute it from copy.deepcopy(model) and list(loader)."
            )
        if self.order not in (None, witness.recorded("order")):
            raise DataError(
                "The batches come in another order each time they are read, so a sampled implicit metric "
                "would be another matrix in each product.\nGive list(loader), switch shuffling off, or use "
                "im.Exact()."
            )
