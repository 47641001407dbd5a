"""Predict the KL divergence that rounding a tensor causes, from its errors on a sample of rows.

The *margins* of a weight matrix are the row sums ``r`` and the column sums ``c`` of the Fisher's diagonal.
A rounding error ``D`` of the matrix then costs a KL of about

    sum over i, j of r[i] c[j] D[i, j]^2 / (2 sum(c))

(Thomas et al., 2016, appendix A, for rounding errors that are uncorrelated). Plain rounding takes each row by
itself, so a sample that favours the costly rows gives that sum in a small part of the time.

In shapes, ``matrices`` is the number of experts that a tensor stacks, and 1 for any other tensor.
"""

import logging
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from infometric.core.errors import DataError
from infometric.core.wording import Option, Phrase
from infometric.metric.margins import RowsAndColumns
from infometric.quantization.allocation import KLSamples
from infometric.quantization.calibration import Calibration
from infometric.quantization.row_sampling import RowSample

logger = logging.getLogger(__name__)

# One row in 32 is tried, but at least _MIN_ROWS of each matrix, and about _MIN_WEIGHTS of each tensor.
_ROWS_PER_SAMPLED_ROW = 32
_MIN_ROWS = 8
_MIN_WEIGHTS = 2**16

# The floor on a column's importance, as a share of the median. With it, a column that the data never uses is
# still rounded with care.
_MIN_IMPORTANCE = 0.01


def column_importance(column_sums: Tensor) -> Tensor:
    """Put a floor under column margins, ``(matrices, columns)``, and scale each matrix's to mean 1."""
    positive = column_sums.where(column_sums > 0, math.nan)
    median = positive.nanmedian(1, keepdim=True).values.nan_to_num(1)
    floored = column_sums.maximum(_MIN_IMPORTANCE * median)
    return (floored / floored.mean(1, keepdim=True)).float()


def rows_to_sample(shape: tuple[int, int, int]) -> int:
    """How many rows of each matrix are tried, of a tensor ``(matrices, rows, columns)``."""
    matrices, rows, columns = shape
    wanted = max(rows // _ROWS_PER_SAMPLED_ROW, _MIN_ROWS, _MIN_WEIGHTS // (matrices * columns))
    return min(wanted, rows)


def predict_costs(
    calibration: Calibration, margins: RowsAndColumns, sample: RowSample, errors: Iterable[Tensor]
) -> list[KLSamples]:
    """The KL per token of each of several ways to round one tensor.

    Args:
        calibration: The Fisher.
        margins: The tensor's, shaped as those of `Calibration.margins` with the bootstrap.
        sample: The rows that were rounded.
        errors: For each way to round, ``(matrices, sampled rows, columns)``.
    """
    row_sums, column_sums = margins
    column_shares = (column_sums / column_sums.sum(2, keepdim=True)).nan_to_num_(0).float()
    matrices = torch.arange(len(sample.indices), device="cpu")[:, None]
    row_sums = row_sums[:, matrices, sample.indices] * sample.weights
    # The Fisher is a mean over examples, and the KL is wanted per token.
    scale = calibration.info.examples / calibration.tokens / 2

    costs = []
    for error in errors:
        # b: bootstrap samples, m: matrices, r: sampled rows, c: columns
        row_errors = torch.einsum("mrc,bmc->bmr", error.square(), column_shares)
        costs.append((scale * row_sums * row_errors).sum((1, 2)).numpy())
    return costs


def check_reached(unreached: Mapping[str, int], undecidable: Iterable[str]) -> None:
    """Refuse to choose a type for a tensor of which the data says nothing: it would get the coarsest.

    Args:
        unreached: For each tensor that has any, how many of its matrices have a Fisher of zero.
        undecidable: The tensors that have several candidates, and no Fisher to choose by.
    """
    for name in undecidable:
        raise DataError(
            f"No prediction on this data depends on {name}, so its type cannot be chosen.",
            remedy=Phrase(
                "Give more or longer texts, or fix its type with {option}.", option=Option("tensor_type")
            ),
        )
    if unreached:
        logger.info(
            f"No token reaches {sum(unreached.values()):,} of the matrices, such as experts of "
            f"{next(iter(unreached))}. They are rounded without an importance matrix, in their tensor's type."
        )
