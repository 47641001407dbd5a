"""Distances between outcomes, for the energetic information, and divergences between distributions.

The Fisher information treats all outcomes as equally far apart. `infometric.energetic` takes a
``distance`` between them:

| The outcomes are | Distance |
|---|---|
| Ordered classes, such as ratings | `Ordinal` |
| Unrelated classes | `ZeroOne` |
| Classes with feature vectors | ``Euclidean(embedding)`` |
| Classes with a table of distances | `Matrix` |
| Numbers or vectors | ``Euclidean()`` |

A distance must be conditionally negative definite, which `violating_vector` tests.
"""

from infometric.geometry.energetic.distances import Euclidean, FisherInducing, Matrix, Ordinal, ZeroOne
from infometric.geometry.energetic.embedding import euclidean_embedding, violating_vector
from infometric.geometry.energetic.joint import gaussian_information
from infometric.geometry.energetic.losses import kl_divergence, squared_energy_distance

__all__ = [
    "Euclidean",
    "FisherInducing",
    "Matrix",
    "Ordinal",
    "ZeroOne",
    "euclidean_embedding",
    "gaussian_information",
    "kl_divergence",
    "squared_energy_distance",
    "violating_vector",
]
