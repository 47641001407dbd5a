"""Resume from checkpoints of format 1, which versions 0.1 and 0.2 wrote.

Their sums and counts are stored as in format 2. But they hold no sketch, and their digests cover the names
of classes and the bytecode of functions. This module computes those digests again. The names of the library's
internals in them come from the frozen strings here and never from live code, so no string here may change.

Such a file cannot show whether the code inside the model has changed, or the variables and other functions
that the user's functions refer to. It cannot confirm some distances either: see `_freeze_distance`.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.core.files import PathLike
from infometric.core.tensor_files import bytes_of
from infometric.engine.engine import Engine
from infometric.run.checkpoint.user_code import is_library_code
from infometric.run.identity import FIXED_TENSORS, Identity, differences, resident_parameters

#: The setting in which the command passes the digest of a model's Python file. Only format 1 compares it.
SCRIPT_DIGEST = "model definition (format 1)"


class _Frozen(NamedTuple):
    """An object of the library as format 1 hashed it: the name of its class, and its contents."""

    class_name: str
    contents: list[object]


# The entries of an identity whose values are the same in both formats.
_UNCHANGED_ENTRIES = (
    "remote weights",
    "estimator",
    "number of replicates",
    "kind of error bars",
    "number of ranks",
    "seed",
    "kind of device",
)
# The accumulator's class name, by the result's structure and the number of the pass over the data.
_ACCUMULATORS = {
    ("diagonal", 1): "DiagonalAccumulator",
    ("margins", 1): "MarginsAccumulator",
    ("dense", 1): "DenseAccumulator",
    ("block", 1): "BlockAccumulator",
    ("kfac", 1): "KfacAccumulator",
    ("ekfac", 1): "KfacAccumulator",
    ("ekfac", 2): "EigenvalueAccumulator",
    ("implicit", 1): "_FirstSweep",
}
# What each family's name stood for. The contents are the values of its _FAMILY_FIELDS.
_NAMED_FAMILIES = {
    "categorical": _Frozen("Categorical", [-1]),
    "bernoulli": _Frozen("Bernoulli", []),
    "poisson": _Frozen("Poisson", []),
    "gaussian": _Frozen("Gaussian", [1.0]),
    "distribution": _Frozen("Distribution", [None, 512]),
}
# The constructor's arguments of each public family.
_FAMILY_FIELDS = {
    "Bernoulli": (),
    "Categorical": ("dim",),
    "Distribution": ("function", "draws"),
    "Gamma": (),
    "Gaussian": ("std",),
    "HeteroscedasticGaussian": (),
    "NaturalGaussian": (),
    "Poisson": (),
}
# The distances with default arguments, by their repr.
_PLAIN_DISTANCES = {
    "Ordinal()": _Frozen("Ordinal", [("values", None)]),
    "ZeroOne()": _Frozen("ZeroOne", []),
    "FisherInducing()": _Frozen("FisherInducing", []),
    "Euclidean()": _Frozen("Euclidean", [("joint", False), ("embedding", None), ("_table", None)]),
}
# The class that paired each family with a distance.
_GEOMETRIES = {
    "Categorical": "_Classes",
    "Bernoulli": "_Coin",
    "Poisson": "_Counts",
    "Gaussian": "_Normal",
    "HeteroscedasticGaussian": "_Normal",
    "KnownSpread": "_Normal",
    "NaturalGaussian": "_Normal",
}
_MAX_DEPTH = 12  # of the nesting that is hashed


class Migration:
    """Compares a run, given by the arguments of its call, with the identity in a file of format 1."""

    def __init__(self, structure: str, family: object, distance: object, settings: Mapping[str, str]) -> None:
        self._structure = structure
        self._family = family
        self._distance = distance
        self._settings = dict(settings)
        if SCRIPT_DIGEST in self._settings:
            self._settings["model definition"] = self._settings.pop(SCRIPT_DIGEST)
        self._model_entries: Identity = {}

    def differences(
        self, saved: Identity, current: Identity, engine: Engine, accumulator: Accumulator, sweep: int
    ) -> list[str]:
        """The names under which the ``saved`` identity differs from the ``current`` one, of format 2."""
        if not self._model_entries:
            self._model_entries = _model_entries(engine, has_placeholders="remote weights" in current)

        expected = self._model_entries | self._likelihood_entries(saved)
        expected["version of infometric"] = saved["version of infometric"]
        expected["forward function"] = _forward_entry(engine.runner.forward, saved["forward function"])
        if engine.runner.weights is not None:
            weights = _Frozen("Given", ["weights", engine.runner.weights.function])
            expected["weights of the examples"] = digest(weights)
        expected["structure"] = _ACCUMULATORS.get((self._structure, sweep), self._structure)
        expected[FIXED_TENSORS] = digest(accumulator.fixed_tensors())
        expected |= {name: current[name] for name in _UNCHANGED_ENTRIES if name in current}
        return differences(saved, expected | self._settings)

    def caveat(self, folder: PathLike) -> str:
        """The warning that says what could not be compared."""
        unchecked = "the model's code, or anything that your functions call or read,"
        if self._geometry() is None:
            unchecked = f"the distance, the family, {unchecked}"
        return (
            f"The checkpoint in {folder} is from infometric 0.2 or earlier. Its weights, data and settings "
            f"are compared, but it cannot show whether {unchecked} has changed. If so, start again."
        )

    def _geometry(self) -> object | None:
        """The family with its distance, if any; None if that cannot be reconstructed."""
        family = _freeze_family(self._family)
        if self._distance is None:
            return family
        return _freeze_geometry(family, _freeze_distance(self._distance))

    def _likelihood_entries(self, saved: Identity) -> Identity:
        family = _freeze_family(self._family)
        entries = {"family": digest(family), "geometry": digest(self._geometry())}
        if self._geometry() is not None:
            return entries

        # This run's digests cannot be reconstructed. So accept the saved ones, unless they are recognisably
        # those of another family or distance.
        if saved["family"] not in map(digest, _NAMED_FAMILIES.values()):
            entries["family"] = saved["family"]
        recognised = [digest(_freeze_geometry(family, distance)) for distance in _PLAIN_DISTANCES.values()]
        is_fisher = saved["geometry"] == saved["family"]
        if not is_fisher and saved["geometry"] not in recognised:
            entries["geometry"] = saved["geometry"]
        return entries


def digest(*values: object) -> str:
    """The digest that format 1 had of tensors, containers, functions and objects."""
    hasher = hashlib.sha256()
    for chunk in _serialize(values, _MAX_DEPTH):
        hasher.update(chunk.encode(errors="replace") if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()[:16]


def _model_entries(engine: Engine, has_placeholders: bool) -> Identity:
    model = engine.runner.model
    class_names = [type(module).__name__ for module in model.modules()]
    torch_modules = [module for module in model.modules() if type(module).__module__.startswith("torch.")]
    return {
        "model": digest(resident_parameters(model, has_placeholders), class_names),
        "model buffers": digest(dict(model.named_buffers())),
        "model settings": digest([module.extra_repr() for module in torch_modules]),
        "choice of parameters": digest(list(engine.parameters)),
    }


def _forward_entry(forward: object, saved: str) -> str:
    # The library's one forward function was the command's, for question answering. The command's setting
    # "head" tells whether the saved run used it.
    if is_library_code(forward) and saved != digest(None):
        return saved
    return digest(forward)


def _freeze_family(family: Any) -> object:
    """The object that a ``family`` argument became. One of the user's class stays as it is."""
    if isinstance(family, str):
        return _NAMED_FAMILIES.get(family, family)
    if isinstance(family, Mapping):
        return _Frozen("Heads", [{key: _freeze_family(head) for key, head in family.items()}])

    class_name = type(family).__name__
    if not is_library_code(family) or class_name not in _FAMILY_FIELDS:
        return family
    if class_name == "Gaussian" and callable(family.std):
        return _Frozen("KnownSpread", [_Frozen("Given", ["std", family.std])])
    return _Frozen(class_name, [getattr(family, name) for name in _FAMILY_FIELDS[class_name]])


def _freeze_distance(distance: Any) -> _Frozen | None:
    """The object that a ``distance`` argument became, if it can be reconstructed.

    A matrix or an embedding cannot: it was hashed with its eigenvectors, which differ between machines.
    Nor can a joint distance, one for each head, or one that depends on the batch.
    """
    if not is_library_code(distance):
        return _Frozen("Varying", [("_function", distance)]) if callable(distance) else None
    if type(distance).__name__ == "Ordinal" and distance.values is not None:
        return _Frozen("Ordinal", [("values", distance.values)])
    return _PLAIN_DISTANCES.get(repr(distance))


def _freeze_geometry(family: object, distance: _Frozen | None) -> _Frozen | None:
    if distance is None or not isinstance(family, _Frozen) or family.class_name not in _GEOMETRIES:
        return None
    return _Frozen(_GEOMETRIES[family.class_name], [family, distance])


def _serialize(value: object, depth: int) -> Iterator[str | memoryview]:
    class_name = value.class_name if isinstance(value, _Frozen) else type(value).__name__
    yield f"<{class_name}>"

    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}"
        if value.numel():
            yield bytes_of(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}"
        yield memoryview(value.tobytes())
    elif isinstance(value, str | bytes | int | float | complex | np.generic | torch.dtype):
        yield repr(value)
    elif depth:
        for child in _children(value):
            yield from _serialize(child, depth - 1)
        yield "</>"


def _children(value: object) -> list[object]:
    if isinstance(value, _Frozen):
        return value.contents
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [value.__qualname__]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    return list(getattr(value, "__dict__", {}).items())
