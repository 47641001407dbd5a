"""Notice a dense matrix that is singular only because too few gradients were summed."""

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.wording import Phrase
from infometric.estimators.tally import Tally


def rank_notes(accumulator: Accumulator, tally: Tally) -> list[str]:
    """A note if a dense matrix sums too few outer products to reach the rank that the exact one may have.

    Without it, a user could conclude that the model is not identifiable.
    """
    matrices = accumulator.matrices() if isinstance(accumulator, MomentAccumulator) else []
    size = max((layout.size for layout, _ in matrices), default=0)
    possible_rank = min(size, tally.exact_passes)
    if tally.passes >= possible_rank:
        return []

    note = Phrase(
        "This run summed {count} gradients, so its matrix over {size} parameters has at most that rank, "
        "where the exact one may have {possible}. It is singular even if the model is identifiable. For its "
        "inverse or its small eigenvalues, use {exact}.",
        count=f"{tally.passes:,}",
        size=f"{size:,}",
        possible=f"{possible_rank:,}",
    )
    return [note]
