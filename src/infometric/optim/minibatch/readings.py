"""What a head's gradient shows of targets that the optimizer never sees.

For each row, the gradient has two parts: the mean of the examples' gradients, and their covariance with the
head's inputs. No factor on the loss changes the ratio of the two, and no clipping. For nearly any loss,

    ratio = (offset - best offset) / (the spread of the residuals that the inputs can explain)

near the best offset, and further off its sign is right. All tensors here are float64, on the CPU.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

LARGEST_RATIO = 8.0  # beyond this, it is mostly rounding
_MAX_ROWS = 1024
_RIDGE = 4.0
_TINY = 1e-100


class Evidence(NamedTuple):
    """The inputs of a head on one batch.

    Attributes:
        inputs: ``(N, inputs)``, scaled so that their Gram matrix is their second moment.
        information: The Fisher information of each row's output at one place.
        examples: The number of examples that the inputs are from.
    """

    inputs: Tensor
    information: Tensor
    examples: float


def joint_inputs(batches: list[Evidence]) -> Tensor:
    """The inputs of several batches, scaled as those of one."""
    examples = sum(batch.examples for batch in batches)
    return torch.cat([batch.inputs * math.sqrt(batch.examples / examples) for batch in batches])


class Reading:
    """One gradient of a head, row by row.

    Args:
        matrix: The head, ``(rows, inputs)``, with any bias as the last column.
        gradient: The gradient of that.
        direction: The row whose output is a constant 1, or as near to that as the head can come.
        batches: The batches that the gradient is from.

    Attributes:
        mean: The mean input, so that a row times this is its *offset*.
        offset: The mean output.
        spread: The standard deviation of the outputs.
        information: The Fisher information of an output.
        covariance: That of the inputs and the outputs' gradient.
        size: The spread of that gradient's part which the inputs explain.
        degrees: The number of directions of the inputs that count in `size`.
        visibility: The share of a typical linear function's spread that `size` shows.
        slope: The mean of that gradient.
        ratio: That over `size`; NaN for a row without a gradient.
        norm: The length of both together.
        alignment: The cosine between that gradient and the outputs. It is near 1 if they dwarf the targets.
    """

    def __init__(self, matrix: Tensor, gradient: Tensor, direction: Tensor, batches: list[Evidence]) -> None:
        examples = sum(batch.examples for batch in batches)
        inputs = joint_inputs(batches)
        self.information = torch.stack([batch.information for batch in batches]).mean(0)

        constant = inputs @ direction
        self.mean = constant @ inputs / (constant @ constant + _TINY)
        centred = inputs - constant.outer(self.mean)
        centred = centred[:: math.ceil(len(inputs) / _MAX_ROWS)]
        centred *= math.sqrt(len(inputs) / len(centred))
        self._centred = centred
        self.offset = matrix @ self.mean
        self.spread = self.spread_of(matrix)

        triangle = torch.linalg.qr(centred, mode="r").R  # spares the left singular vectors
        _, roots, vectors = torch.linalg.svd(triangle, full_matrices=False)
        variances = roots.square()
        # Dropout, or another batch, gave the gradient another mean input. The ridge hides that difference.
        sampling = (_RIDGE * variances.sum() + self.mean[:-1].square().sum()) / examples
        ridged = variances + sampling + variances.sum() / len(direction) + _TINY
        self._whitening = vectors.T * ridged.rsqrt()
        self.degrees = (variances / ridged).sum() + _TINY
        self.visibility: Tensor = ((variances.square() / ridged).sum() / variances.sum()).sqrt().nan_to_num(1)

        self.slope = gradient @ direction
        self.covariance = gradient - self.slope.outer(self.mean)
        self.size: Tensor = (self.covariance @ self._whitening).norm(dim=1)
        self.ratio: Tensor = (self.slope / self.size).clamp(-LARGEST_RATIO, LARGEST_RATIO)
        self.norm = self.size.hypot(self.slope)
        self.alignment = self.agreement(matrix @ centred.T @ centred)

    def spread_of(self, matrix: Tensor) -> Tensor:
        """The standard deviation of the outputs of any head on these inputs."""
        return (self._centred @ matrix.T).square().sum(0).sqrt()

    def agreement(self, covariance: Tensor) -> Tensor:
        """The cosine between the covariance and another. It is near 0 if either is noise."""
        return (self._whiten(self.covariance) * self._whiten(covariance)).sum(1)

    def _whiten(self, covariance: Tensor) -> Tensor:
        return normalize(covariance @ self._whitening, eps=_TINY)
