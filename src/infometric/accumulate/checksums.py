"""Evidence that two sweeps saw the same matrix."""

import math
import zlib

import torch

from infometric.accumulate.base import Accumulator
from infometric.core.errors import DataError
from infometric.core.numerics import float64_device
from infometric.core.random import keyed_generator
from infometric.estimators.base import Step
from infometric.model.batches import tensors_in

Checksums = dict[str, float]

_SKETCHES = 4  # one could come out the same for two orders by chance


class ChecksumAccumulator(Accumulator):
    """An accumulator that keeps checksums of the parameters, the outputs and the examples' order."""

    repeatable = True

    def open_batch(self, step: Step) -> None:
        output, place = step.output, step.generator.initial_seed()  # of the rank and the batch
        sizes = output.values.detach().nan_to_num(0, 0, 0).abs_()
        sizes = _sum(sizes.reshape(*sizes.shape[:2], -1), 2).cpu()
        sizes = (sizes if output.mask is None else sizes * output.mask.cpu()).sum(1)
        if "parameters" not in self.sums:
            for parameter in step.parameters.values():
                self.record("parameters", float(_sum(parameter.detach().abs())))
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

    def evidence(self) -> Checksums:
        """The totals of what was given to `record`, and the relative ``"tolerance"`` for the outputs."""
        totals = {key: float(running.total()) for key, running in self.sums.items() if not running.head.ndim}
        return totals | {"tolerance": totals["rounding"] / self.weight}


def check_same(first: Checksums, later: Checksums) -> None:
    """Refuse a later sweep that saw something else. The order matters only if anything was drawn."""
    if not (
        math.isclose(later["outputs"], first["outputs"], rel_tol=first["tolerance"])
        and math.isclose(later["parameters"], first["parameters"], rel_tol=1e-12)
    ):
        raise DataError(
            "The model's parameters or outputs have changed since this implicit metric was made, so it "
            "is no longer the same matrix. The model was trained, or the data varies (augmentation).\n"
            "Compute the metric again, or compute it from copy.deepcopy(model) and list(loader)."
        )
    before, after = ([own[f"sketch{number}"] for number in range(_SKETCHES)] for own in (first, later))
    slack = math.sqrt(first["tolerance"]) * math.hypot(*before)
    if first.get("drawn") and (later["order"] != first["order"] or math.dist(after, before) > slack):
        raise DataError(
            "The batches come in another order each time they are read, so a sampled implicit metric "
            "would be another matrix in each product.\nGive list(loader), switch shuffling off, or use "
            "im.Exact()."
        )


def _sum(values: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    return values.to(float64_device(values.device)).sum(dim, dtype=torch.float64)


def _checksum(batch: object, start: int) -> int:
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    return start
