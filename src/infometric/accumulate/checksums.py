"""Checksums that show whether two sweeps (passes over the data set) saw the same model and data.

An implicit metric does not store its matrix, but sweeps the data again for every matrix-vector product. If
the weights, the data or the order of the random draws changed in between, each product would be with a
different matrix.
"""

import math
import zlib

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.core.errors import DataError
from infometric.core.numerics import float64_device
from infometric.core.random import keyed_generator
from infometric.estimators.base import Step
from infometric.model.batches import tensors_in
from infometric.model.runner import Output

Checksums = dict[str, float]

_SKETCHES = 4  # random projections of the outputs; a single one could match for two orders by chance


class ChecksumAccumulator(Accumulator):
    """An accumulator that also keeps checksums of the parameters, the outputs and the examples' order."""

    repeatable = True  # every sweep must see the same order of batches and the same random draws

    def open_batch(self, step: Step) -> None:
        if "parameters" not in self.sums:
            for parameter in step.parameters.values():
                self.add_checksum("parameters", float(_sum_in_float64(parameter.detach().abs())))

        output_norms = _l1_norms(step.output)
        self.add_checksum("outputs", float(output_norms.sum()))

        batch_seed = step.generator.initial_seed()  # depends on the process's rank and on the batch's index
        self.add_checksum("order", _crc32(step.batch, batch_seed % 2**32))

        # A batch may hold text or objects that the CRC does not cover. Their order shows in the outputs.
        projection = output_norms.new_empty(_SKETCHES, len(output_norms))
        projection.normal_(generator=keyed_generator(projection.device, batch_seed))
        for index, sketch in enumerate((projection @ output_norms).tolist()):
            self.add_checksum(f"sketch{index}", sketch)

        # Summed over the examples like a checksum; `checksums` divides by their number, `example_count`.
        tolerance = min(100 * torch.finfo(step.output.values.dtype).eps, 1e-3)
        self.add_checksum("rounding", tolerance * len(output_norms))

    def add_checksum(self, key: str, amount: float) -> None:
        """Add to a checksum, which is kept in `sums` so that it is pooled over processes and checkpointed."""
        self.sum(key, (), torch.float64).buffer.add_(amount)

    def checksums(self) -> Checksums:
        """All checksums, and under ``"tolerance"`` the relative rounding error to allow in the outputs."""
        checksums = {}
        for key, running_sum in self.sums.items():
            if running_sum.buffer.ndim == 0:  # the checksums are scalars
                checksums[key] = float(running_sum.total())
        checksums["tolerance"] = checksums["rounding"] / self.example_count
        return checksums


def require_same_matrix(first: Checksums, later: Checksums) -> None:
    """Raise a `DataError` if a later sweep saw another matrix than the first."""
    same_outputs = math.isclose(later["outputs"], first["outputs"], rel_tol=first["tolerance"])
    same_parameters = math.isclose(later["parameters"], first["parameters"], rel_tol=1e-12)
    if not (same_outputs and same_parameters):
        raise DataError(
            "The model's parameters or outputs have changed since this implicit metric was made, so it "
            "is no longer the same matrix. The model was trained, or the data varies (augmentation).\n"
            "Compute the metric again, or compute it from copy.deepcopy(model) and list(loader)."
        )

    # `ImplicitAccumulator` sets "drawn" if the estimator drew random vectors. Only then does the order
    # matter, since the draws are seeded by the batch's index.
    if first.get("drawn") and _order_differs(first, later):
        raise DataError(
            "The batches come in another order each time they are read, so a sampled implicit metric "
            "would be another matrix in each product.\nGive list(loader), switch shuffling off, or use "
            "im.Exact()."
        )


def _order_differs(first: Checksums, later: Checksums) -> bool:
    first_sketch = [first[f"sketch{index}"] for index in range(_SKETCHES)]
    later_sketch = [later[f"sketch{index}"] for index in range(_SKETCHES)]
    tolerance = math.sqrt(first["tolerance"]) * math.hypot(*first_sketch)
    return later["order"] != first["order"] or math.dist(later_sketch, first_sketch) > tolerance


def _l1_norms(output: Output) -> Tensor:
    """The L1 norm of each example's output over its unmasked positions: ``(B,)``, on the CPU."""
    magnitudes = output.values.detach().nan_to_num(nan=0, posinf=0, neginf=0).abs_()
    by_position = _sum_in_float64(magnitudes.reshape(*magnitudes.shape[:2], -1), dim=2).cpu()
    if output.mask is not None:
        by_position = by_position * output.mask.cpu()
    return by_position.sum(1)


def _sum_in_float64(values: Tensor, dim: int | None = None) -> Tensor:
    return values.to(float64_device(values.device)).sum(dim, dtype=torch.float64)


def _crc32(batch: object, crc: int) -> int:
    """Continue a CRC over the bytes of a batch's dense tensors."""
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return crc
