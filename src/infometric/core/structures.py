"""The table of the structures that a result can have, such as diagonal or K-FAC, and what each supports.

It names classes by strings and imports nothing, so that every layer can read it, and so can ``--help``.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerDefaults:
    """The optimizer's defaults for a structure, on minibatches.

    Attributes:
        damping: The relative damping, before it is multiplied by the square root of the number of parameters.
            That is a rule of thumb: the larger a model, the further its mean eigenvalue lies below the
            eigenvalues that a batch can measure.
        refresh: How many steps go by between two measurements of the metric.
        passes: How many backward passes the estimator takes on each batch.
    """

    damping: float
    refresh: int
    passes: int


@dataclass(frozen=True)
class Structure:
    """A way to represent the matrix, and what it supports.

    Attributes:
        accumulator: The class that computes it, as ``module:class`` in `infometric.accumulate`. None if it
            is not computed from data.
        blocks: The classes of block that it is stored as, each a ``module:class`` in `infometric.metric`.
            Without any, it cannot be saved or averaged.
        training: The optimizer's defaults for it; None if the optimizer cannot use it.
        single_block: Whether it is one block over all parameters, with the entries between different ones.
        linear: Whether a sum of such metrics has the same structure, so that they can be pooled.
        replicable: Whether it can also keep separate sums for groups of examples (replicates).
    """

    accumulator: str | None
    blocks: tuple[str, ...] = ()
    training: OptimizerDefaults | None = None
    single_block: bool = False
    linear: bool = False
    replicable: bool = False


_DIAGONAL = "blocks:DiagonalBlock"
_DENSE = "blocks:DenseBlock"

STRUCTURES = {
    "diagonal": Structure(
        "diagonal:DiagonalAccumulator",
        (_DIAGONAL,),
        OptimizerDefaults(3e-3, 1, 1),
        linear=True,
        replicable=True,
    ),
    "margins": Structure(
        "margins:MarginsAccumulator", ("margins:MarginsBlock",), linear=True, replicable=True
    ),
    "dense": Structure(
        "dense:DenseAccumulator", (_DENSE,), OptimizerDefaults(3e-4, 1, 32), single_block=True, linear=True
    ),
    "block": Structure("dense:BlockAccumulator", (_DENSE,), linear=True),
    "kfac": Structure(
        "kfac:KfacAccumulator", ("kronecker:KroneckerBlock", _DIAGONAL), OptimizerDefaults(3e-3, 10, 1)
    ),
    "ekfac": Structure("ekfac:EkfacAccumulator", ("kronecker:CorrectedBlock", _DIAGONAL)),
    "implicit": Structure(
        "implicit:ImplicitAccumulator", (), OptimizerDefaults(3e-3, 1, 32), single_block=True
    ),
    "sampled": Structure(None, ("lowrank:LowRankBlock",), single_block=True),
}


def structures_with(*fields: str) -> tuple[str, ...]:
    """The names of the structures for which these fields are set.

    >>> structures_with("accumulator", "single_block")
    ('dense', 'implicit')
    """
    names = []
    for name, structure in STRUCTURES.items():
        if all(getattr(structure, field) for field in fields):
            names.append(name)
    return tuple(names)
