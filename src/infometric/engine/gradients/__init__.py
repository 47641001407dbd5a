"""Per-example gradients of one parameter, in the compact forms that they arise in.

Each form stands for a tensor ``(K, B, size)``: K directions, B examples, and the parameter flat.
"""

from infometric.engine.gradients.base import DenseGradient, Gradient
from infometric.engine.gradients.convolutions import ConvGradient
from infometric.engine.gradients.lookups import EmbeddingGradient
from infometric.engine.gradients.products import FactoredGradient, LinearGradient
from infometric.engine.gradients.routed import RoutedGradient
from infometric.engine.gradients.uses import GradientSum, sum_gradients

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
