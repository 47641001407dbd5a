"""The inequalities of Soen and Sun (NeurIPS 2021), each named for what it bounds."""

from infometric.theory.bound import Bound
from infometric.theory.layers import Layer, layer_jacobians
from infometric.theory.norms import (
    excess_moment,
    hessian_covariance,
    hessian_entries,
    information,
    score_covariance,
    score_entries,
)
from infometric.theory.tails import confidence_radius, eigenvalue_floor, psd_probability, samples_needed

__all__ = [
    "Bound",
    "Layer",
    "confidence_radius",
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
