"""Say whether an estimate that may be indefinite is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.provenance import Provenance
from infometric.estimators.hessian import MAY_BE_INDEFINITE

_REMEDY = "More samples make that rarer; im.Probe() and im.Score() never give one."


def judge(
    provenance: Provenance, matrices: Sequence[Tensor], diagonal: Callable[[], Mapping[str, Tensor]]
) -> Provenance:
    """Replace the estimator's caution, if it gave one, by what the ``matrices`` or else the diagonal show."""
    if MAY_BE_INDEFINITE not in provenance.notes:
        return provenance
    spectra = [torch.linalg.eigvalsh(matrix) for matrix in matrices]
    values = torch.cat(spectra or [part.flatten() for part in diagonal().values()])
    rounding = 64 * torch.finfo(values.dtype).eps * values.abs().max() if spectra else 0
    what = "eigenvalues" if spectra else "diagonal entries"
    if negative := int((values < -rounding).sum()):
        finding = (
            f"The estimate is indefinite: {negative:,} of its {len(values):,} {what} are negative, down to "
            f"{values.min():.3g}. {_REMEDY}"
        )
    else:
        finding = f"None of the estimate's {what} is negative, but other draws could give some that are."
    notes = (finding if note == MAY_BE_INDEFINITE else note for note in provenance.notes)
    return replace(provenance, notes=tuple(notes))
