"""Round the weights in a scheme: a sample of rows to price it, and all of them plainly or with feedback."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infometric.quantization.allocation import Assignment, KLSamples
from infometric.quantization.arguments import SCHEME_BITS
from infometric.quantization.calibration import Calibration, Calibrator
from infometric.quantization.factor_steps import Step
from infometric.quantization.factors import Factors
from infometric.quantization.formats.compressed_tensors.layers import Layers
from infometric.quantization.grid import Grid, Rounded
from infometric.quantization.pricing import column_importance, predict_costs, rows_to_sample
from infometric.quantization.rounding import Piece, round_tensor
from infometric.quantization.row_sampling import sample_rows


class Rounder:
    """Rounds the weights of ``layers``, for a folder of the given dtype.

    Attributes:
        grids: The values that each scheme can store.
        unreached: For each weight that has any, how many of its matrices have a Fisher of zero.
    """

    def __init__(
        self, calibrator: Calibrator, calibration: Calibration, layers: Layers, dtype: torch.dtype
    ) -> None:
        self._calibrator = calibrator
        self._calibration = calibration
        self._layers = layers
        # vLLM runs even a float32 model in half precision, which must not change the scales.
        scales = torch.float16 if dtype == torch.float16 else torch.bfloat16
        self.grids = {
            scheme: Grid(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), layers.group_size, scales)
            for scheme, bits in SCHEME_BITS.items()
        }

        self._importance = {}
        self.unreached = {}
        for name in layers.weights:
            _, (column_sums,) = calibration.margins([name], bootstrap=False)[name]
            self._importance[name] = column_importance(column_sums)
            if count := calibration.count_unreached(column_sums):
                self.unreached[name] = count

    def costs(self, name: str, schemes: Iterable[str], rng: np.random.Generator) -> list[KLSamples]:
        """The predicted KL of rounding a weight plainly, in each scheme."""
        weight = self._weight(name)
        margins = self._calibration.margins([name], bootstrap=True)[name]
        # A row's rounding error is roughly proportional to its norm.
        norms = torch.stack([matrix.float().norm(dim=1) for matrix in weight]).cpu()
        sample = sample_rows(
            margins[0][0] * norms.square(), rows_to_sample(self._layers.weights[name].shape), rng
        )
        indices = torch.from_numpy(sample.indices).to(weight.device)
        rows = weight.take_along_dim(indices[:, :, None], dim=1)

        errors = (
            self._round(name, scheme, rows, rows.device).values(self.grids[scheme]) - rows.cpu().float()
            for scheme in schemes
        )
        return predict_costs(self._calibration, margins, sample, errors)

    def round_plainly(self, name: str, scheme: str) -> Rounded:
        """Round a weight without error feedback."""
        weight = self._weight(name)
        return self._round(name, scheme, weight, weight.device)

    def steps(self, schemes: Assignment, *, feedback: bool) -> dict[str, Step]:
        """The work of rounding each weight in its scheme, for `FactorSteps.run`."""
        return {
            name: Step(
                [name] if feedback else [],
                partial(self._compute, name, scheme),
                (name, repr(self.grids[scheme]), feedback),
            )
            for name, scheme in schemes.items()
        }

    def _compute(
        self, name: str, scheme: str, factors: Mapping[str, Factors], device: torch.device
    ) -> dict[str, Tensor]:
        if factors:
            rounded = self._round(name, scheme, self._weight(name), device, factors[name])
        else:
            rounded = self.round_plainly(name, scheme)
        return {"codes": rounded.codes, "scales": rounded.scales}

    def _weight(self, name: str) -> Tensor:
        return self._calibrator.weight(name).reshape(self._layers.weights[name].shape)

    def _round(
        self, name: str, scheme: str, weight: Tensor, device: torch.device, factors: Factors | None = None
    ) -> Rounded:
        def read(matrices: slice, rows: slice) -> Piece:
            return Piece(weight[matrices, rows].float(), self._importance[name][matrices]).to(device)

        count, height, width = weight.shape
        factors_of = None if factors is None else partial(_factors_of, factors)
        return round_tensor((count, height, width), self.grids[scheme], read, factors_of)


def _factors_of(factors: Factors, matrices: slice) -> Factors:
    rows, columns = (None if side is None else side[matrices] for side in factors.sides)
    return Factors((rows, columns))
