"""A running checksum of what the user's functions of the batch return: weights, labels, spreads, distances.

Such a function may look its values up by index, so repeating one batch says nothing of the others. But it
needs no model, so it is cheap to call again for every batch that a checkpoint covers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from infometric.engine.engine import Engine
from infometric.estimators.empirical import Empirical
from infometric.geometry.batch_values import BatchFunction, BatchValue
from infometric.geometry.factors import Geometry
from infometric.run.checkpoint.projection import project
from infometric.run.checkpoint.user_code import preserve_random_states, user_code_in

_WIDTH = 2  # a projection has _WIDTH x _WIDTH numbers
_TOLERANCE = 1e-4  # the values may be computed, and then rounded differently on another machine


class ValueChecksum(TypedDict):
    """The sum over batches of random projections of one function's results, as values that JSON can hold.

    Attributes:
        values: The sum of the projections.
        tolerance: The distance between two such sums that rounding can explain.
    """

    values: list[float]
    tolerance: float


#: A checksum for each function, by its name in error messages and in `Checkpoint.ignore`.
ValueChecksums = dict[str, ValueChecksum]


class ExampleValues:
    """Finds the user's functions of the batch in a run, and adds their results to the checksums."""

    def __init__(self, engine: Engine, geometry: Geometry, estimator: object) -> None:
        self._engine = engine
        self._functions: dict[str, BatchFunction] = {}
        if engine.runner.weights is not None:
            self._functions["weights of the examples"] = engine.runner.weights.function
        if isinstance(estimator, Empirical) and estimator.labels is not None:
            self._functions["labels"] = estimator.labels

        wrappers = {id(code): code for code in user_code_in(geometry) if isinstance(code, BatchValue)}
        if wrappers:
            functions = [wrapper.function for wrapper in wrappers.values()]
            self._functions["spreads or distances of the examples"] = lambda batch: {
                index: function(batch) for index, function in enumerate(functions)
            }

    def add(self, checksums: ValueChecksums, batch: Any, number: int) -> ValueChecksums:
        """New checksums that also cover ``batch``, whose index in the data is ``number``."""
        if not self._functions or self._engine.runner.is_empty(batch):
            return checksums

        updated = dict(checksums)
        with preserve_random_states(self._engine.layout.device):
            for name, function in self._functions.items():
                tensors = _as_tensors(function(batch))
                updated[name] = _add_tensors(checksums.get(name), tensors, number)
        return updated


def changed_values(saved: ValueChecksums, current: ValueChecksums) -> list[str]:
    """The names of the functions that gave other values, or that only one of the two runs has."""
    changed = sorted(saved.keys() ^ current.keys())
    for name in sorted(saved.keys() & current.keys()):
        if math.dist(saved[name]["values"], current[name]["values"]) > saved[name]["tolerance"]:
            changed.append(name)
    return changed


def _add_tensors(checksum: ValueChecksum | None, tensors: Sequence[Tensor], number: int) -> ValueChecksum:
    values = checksum["values"] if checksum else [0.0] * _WIDTH**2
    tolerance = checksum["tolerance"] if checksum else 0.0
    for index, tensor in enumerate(tensors):
        # Each tensor has coefficients of its own, so that changes in two of them cannot cancel.
        projection = project(tensor, _WIDTH, key=number * len(tensors) + index)
        values = [total + value for total, value in zip(values, projection["values"], strict=True)]

        relative = _TOLERANCE
        if tensor.is_floating_point():
            relative = max(relative, 4 * torch.finfo(tensor.dtype).eps)
        tolerance = math.hypot(tolerance, _WIDTH * relative * projection["norm"])
    return ValueChecksum(values=values, tolerance=tolerance)


def _as_tensors(result: Any) -> list[Tensor]:
    """A function's result: a tensor, array-like numbers, or for several heads a mapping of these."""
    if result is None:
        return []
    if isinstance(result, Mapping):
        return [tensor for head in result.values() for tensor in _as_tensors(head)]
    if isinstance(result, Tensor):
        return [result]
    return [torch.tensor(np.array(result), device="cpu")]
