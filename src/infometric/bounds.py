"""The inequalities of Soen and Sun (NeurIPS 2021), each named for what it bounds.

Most take the model at one input, from `infometric.expand`, and return a `Bound`. The formulas' letters are:

- ``J`` and ``H``: the Jacobian and the Hessian of the output's natural parameter, in the model's parameters.
- ``delta``: a label's sufficient statistic minus its mean.
- ``I`` and ``K``: the second and fourth moments of ``delta``.
- ``T``: the excess fourth moment ``K_abcd - I_ab I_cd``, which is the covariance of ``delta delta^T``.
- ``F``: the Fisher, ``J^T I J``.
- ``N``: the number of labels drawn for each position.

Every norm is entrywise unless it is called spectral. With induced matrix norms, Theorem A.6 would be false.
"""

from infometric.theory.bounds.concentration import confidence_radius, samples_needed
from infometric.theory.bounds.covariance import (
    hessian_covariance,
    hessian_entries,
    score_covariance,
    score_entries,
)
from infometric.theory.bounds.dataset_psd import dataset_psd_probability
from infometric.theory.bounds.definiteness import eigenvalue_floor, psd_probability
from infometric.theory.bounds.layers import Layer, layer_jacobians
from infometric.theory.bounds.moments import excess_moment, information
from infometric.theory.bounds.result import Bound

__all__ = [
    "Bound",
    "Layer",
    "confidence_radius",
    "dataset_psd_probability",
    "eigenvalue_floor",
    "excess_moment",
    "hessian_covariance",
    "hessian_entries",
    "information",
    "layer_jacobians",
    "psd_probability",
    "samples_needed",
    "score_covariance",
    "score_entries",
]
