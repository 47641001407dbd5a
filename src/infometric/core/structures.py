"""The table of the structures that a result can have, such as diagonal or K-FAC, and what each supports.

It names classes by strings instead of importing them, so that any module can read it, even for ``--help``.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerDefaults:
    """The optimizer's defaults for a structure, on minibatches.

    Attributes:
        damping: The optimizer damps by ``damping * sqrt(number of parameters) * mean eigenvalue``. The root
            is a rule of thumb: the larger a model, the further its mean eigenvalue lies below the eigenvalues
            that a batch can measure.
        refresh: How many steps go by between two estimates of the matrix.
        passes: How many backward passes the estimator takes on each batch.
    """

    damping: float
    refresh: int
    passes: int


@dataclass(frozen=True)
class Structure:
    """A way to represent the information matrix, and what it supports.

    Attributes:
        accumulator: The class that computes it, as ``module:class`` in `infometric.accumulate`. None if it
            is not computed from data.
        blocks: A result is stored as blocks on the matrix's diagonal. These are their possible classes, each
            a ``module:class`` in `infometric.metric`. Without any, it cannot be saved or averaged.
        optimizer_defaults: The optimizer's defaults for it; None if the optimizer cannot use it.
        single_block: Whether it is one block over all parameters, including the entries that couple them.
        additive: Whether a sum of such matrices has the same structure, so that results can be averaged.
        replicable: Whether it can also keep separate sums for groups of examples (replicates).
    """

    accumulator: str | None
    blocks: tuple[str, ...] = ()
    optimizer_defaults: OptimizerDefaults | None = None
    single_block: bool = False
    additive: bool = False
    replicable: bool = False


_DIAGONAL = "blocks:DiagonalBlock"
_DENSE = "blocks:DenseBlock"

STRUCTURES = {
    "diagonal": Structure(
        "diagonal:DiagonalAccumulator",
        (_DIAGONAL,),
        OptimizerDefaults(damping=3e-3, refresh=1, passes=1),
        additive=True,
        replicable=True,
    ),
    # Each weight's diagonal, summed along its rows and along its columns.
    "margins": Structure(
        "margins:MarginsAccumulator", ("margins:MarginsBlock",), additive=True, replicable=True
    ),
    "dense": Structure(
        "dense:DenseAccumulator",
        (_DENSE,),
        OptimizerDefaults(damping=3e-4, refresh=1, passes=32),
        single_block=True,
        additive=True,
    ),
    "block": Structure("dense:BlockAccumulator", (_DENSE,), additive=True),
    "kfac": Structure(
        "kfac:KfacAccumulator",
        ("kronecker:KroneckerBlock", _DIAGONAL),
        OptimizerDefaults(damping=3e-3, refresh=10, passes=1),
    ),
    "ekfac": Structure("ekfac:EkfacAccumulator", ("kronecker:CorrectedBlock", _DIAGONAL)),
    # The whole matrix, never stored: each product with it reads the data again.
    "implicit": Structure(
        "implicit:ImplicitAccumulator",
        (),
        OptimizerDefaults(damping=3e-3, refresh=1, passes=32),
        single_block=True,
    ),
    # A low-rank matrix, built from a sample of gradients.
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
