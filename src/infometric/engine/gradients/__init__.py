"""Per-example gradients of one parameter, kept in the compact form in which they arise.

Each form represents a tensor ``(K, B, P)``: K directions (backward passes), B examples, and the P elements of
the flattened parameter. That tensor is usually too large to hold, so a `Gradient` reduces itself, or is
materialised one tile at a time.

    DenseGradient        the tensor itself: biases, norms, and whatever plain autograd computes
    LinearGradient       a linear map's ``grad_output`` and ``input``, whose product is the gradient
    ConvGradient         the same for a convolution
    RoutedGradient       the same for rows that each have their own example and matrix, as with experts
    EmbeddingGradient    the rows of a table that were looked up, and their gradients
    GradientSum          a sum of those, for a parameter with several uses
"""

from infometric.engine.gradients.base import DenseGradient, Gradient
from infometric.engine.gradients.convolutions import ConvGradient
from infometric.engine.gradients.lookups import EmbeddingGradient
from infometric.engine.gradients.products import FactoredGradient, LinearGradient
from infometric.engine.gradients.routed import RoutedGradient
from infometric.engine.gradients.summed import GradientSum, sum_gradients

__all__ = [
    "ConvGradient",
    "DenseGradient",
    "EmbeddingGradient",
    "FactoredGradient",
    "Gradient",
    "GradientSum",
    "LinearGradient",
    "RoutedGradient",
    "sum_gradients",
]
