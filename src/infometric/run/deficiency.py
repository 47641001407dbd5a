"""Tell a matrix that its estimator has left singular from a model that is not identifiable."""

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.wording import Phrase
from infometric.estimators.base import Tally


def rank_notes(accumulator: Accumulator, tally: Tally) -> list[str]:
    """A note if a dense matrix is a sum of fewer outer products than its true rank may be."""
    matrices = accumulator.matrices() if isinstance(accumulator, MomentAccumulator) else []
    size = max((layout.size for layout, _ in matrices), default=0)
    if tally["passes"] >= (possible := min(size, tally["exact passes"])):
        return []
    note = Phrase(
        "This run summed {count} gradients, so its matrix over {size} parameters has at most that rank, "
        "where the exact one may have {possible}. It is singular even if the model is identifiable. For its "
        "inverse or its small eigenvalues, use {exact}.",
        count=f"{tally['passes']:,.0f}",
        size=f"{size:,}",
        possible=f"{possible:,.0f}",
    )
    return [note]
