"""Say whether an estimate that may be indefinite is."""

import torch

from infometric.core.wording import Phrase
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock


def definiteness(metric: BlockDiagonal) -> str:
    """A note on what its eigenvalues show or, where it keeps no more, its diagonal."""
    spectra = [
        torch.linalg.eigvalsh(block.matrix) for block in metric.blocks if isinstance(block, DenseBlock)
    ]
    values = torch.cat(spectra or [part.flatten() for part in metric.diagonal().values()])
    rounding = 64 * torch.finfo(values.dtype).eps * values.abs().max() if spectra else 0
    what = "eigenvalues" if spectra else "diagonal entries"
    if not (negative := int((values < -rounding).sum())):
        return f"None of the estimate's {what} is negative, but other draws could give some that are."
    return Phrase(
        "The estimate is indefinite: {finding}. More {samples} make that rarer; {probe} and {score} never "
        "give one.",
        finding=f"{negative:,} of its {len(values):,} {what} are negative, down to {values.min():.3g}",
    )
