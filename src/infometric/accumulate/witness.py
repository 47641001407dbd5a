"""Evidence that two sweeps saw the same matrix."""

import math
import zlib
from dataclasses import dataclass
from typing import Self

import torch

from infometric.accumulate.base import Accumulator
from infometric.core.errors import DataError
from infometric.core.random import keyed_generator
from infometric.estimators.base import Step
from infometric.model.batches import tensors_in

_SKETCHES = 4  # one could come out the same for two orders by chance


class Witness(Accumulator):
    """An accumulator that keeps checksums of the parameters, the outputs and the examples' order."""

    repeatable = True

    def open_batch(self, step: Step) -> None:
        output, place = step.output, step.generator.initial_seed()  # of the rank and the batch
        sizes = output.values.detach().nan_to_num(0, 0, 0).abs_()
        sizes = sizes.reshape(*sizes.shape[:2], -1).sum(2, dtype=torch.float64)
        sizes = (sizes if output.mask is None else sizes * output.mask).sum(1).cpu()
        if "parameters" not in self.sums:
            for parameter in step.parameters.values():
                self.record("parameters", float(parameter.detach().abs().sum(dtype=torch.float64)))
        self.record("outputs", float(sizes.sum()))
        self.record("order", _checksum(step.batch, place % 2**32))
        # A batch may hold text or objects, whose order shows only in the outputs.
        weights = torch.empty(_SKETCHES, len(sizes), dtype=sizes.dtype, device=sizes.device)
        weights.normal_(generator=keyed_generator(sizes.device, place))
        for number, sketch in enumerate((weights @ sizes).tolist()):
            self.record(f"sketch{number}", sketch)
        self.record("rounding", min(100 * torch.finfo(output.values.dtype).eps, 1e-3) * len(sizes))

    def record(self, key: str, amount: float) -> None:
        """Add to a number that is part of the state."""
        self.sum(key, (), torch.float64).head.add_(amount)

    def recorded(self, key: str) -> float:
        """The total of what was given to `record`."""
        return float(self.sums[key].total()) if key in self.sums else 0.0


@dataclass(frozen=True)
class Evidence:
    """What a sweep saw.

    Attributes:
        parameters: The checksum of the parameters.
        outputs: That of the outputs.
        order: That of the batches' tensors.
        sketches: Sums of the outputs, with random weights for each place in the data.
        drawn: Whether anything was drawn. If not, the order does not matter.
        tolerance: The relative change in the outputs that rounding can explain.
    """

    parameters: float
    outputs: float
    order: float
    sketches: tuple[float, ...]
    drawn: bool
    tolerance: float

    @classmethod
    def of(cls, witness: Witness) -> Self:
        """What ``witness`` has recorded."""
        return cls(
            witness.recorded("parameters"),
            witness.recorded("outputs"),
            witness.recorded("order"),
            tuple(witness.recorded(f"sketch{number}") for number in range(_SKETCHES)),
            bool(witness.recorded("drawn")),
            witness.recorded("rounding") / witness.weight,
        )

    def check(self, witness: Witness) -> None:
        """Refuse a later sweep that saw something else."""
        later = self.of(witness)
        if not (
            math.isclose(later.outputs, self.outputs, rel_tol=self.tolerance)
            and math.isclose(later.parameters, self.parameters, rel_tol=1e-12)
        ):
            raise DataError(
                "The model's parameters or outputs have changed since this implicit metric was made, so it "
                "is no longer the same matrix. The model was trained, or the data varies (augmentation).\n"
                "Compute the metric again, or compute it from copy.deepcopy(model) and list(loader)."
            )
        slack = math.sqrt(self.tolerance) * math.hypot(*self.sketches)
        if self.drawn and (later.order != self.order or math.dist(later.sketches, self.sketches) > slack):
            raise DataError(
                "The batches come in another order each time they are read, so a sampled implicit metric "
                "would be another matrix in each product.\nGive list(loader), switch shuffling off, or use "
                "im.Exact()."
            )


def _checksum(batch: object, start: int) -> int:
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    return start
