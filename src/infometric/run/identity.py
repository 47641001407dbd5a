"""Digests that tell whether two runs have the same weights, data and options.

A checkpoint stores an identity, and the ranks of a distributed run exchange theirs. What is stored depends
on values alone, so that it survives the renaming or moving of code. `infometric.run.checkpoint.sketch`
compares what the code does.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from tokenize import TokenError
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from infometric import __version__
from infometric.core.tensor_files import bytes_of
from infometric.engine.engine import Engine
from infometric.geometry.factors import Geometry

#: Digests and short texts, each under a name that an error message can show. Checkpoints store the names.
Identity = dict[str, str]

#: The entry for the fixed tensors that a sweep's sums are relative to, such as EKFAC's eigenvectors.
FIXED_TENSORS = "eigenbases or vectors"

_MAX_DEPTH = 12  # of the nesting that is hashed: far deeper than any batch, and it ends reference cycles

# Each value is hashed after the first of these tags that fits it. Checkpoints store the digests.
_TAGS: dict[type, str] = {
    nn.Parameter: "<Parameter>",
    Tensor: "<Tensor>",
    str: "<str>",
    list: "<list>",
    tuple: "<tuple>",
    Mapping: "<mapping>",
    type(None): "<none>",
    object: "<object>",
}


def digest(*values: object, with_code: bool = False) -> str:
    """A digest of the contents of tensors, containers and objects, the same in any process.

    Args:
        values: What to hash.
        with_code: Whether to hash the names of classes and the source of functions too. Such a digest
            changes with edits that have no effect, so it must not be stored.
    """
    hasher = hashlib.sha256()
    for chunk in _serialize(values, _MAX_DEPTH, with_code):
        hasher.update(chunk.encode(errors="replace") if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()[:16]


def model_identity(engine: Engine, remote_digest: str | None) -> Identity:
    """The weights, the buffers and the choice of parameters.

    ``remote_digest`` is the digest of the offloaded or sharded weights, if the model has any.
    """
    model = engine.runner.model
    identity = {
        "model": digest(resident_parameters(model, has_placeholders=remote_digest is not None)),
        "model buffers": digest(dict(model.named_buffers())),
        "choice of parameters": digest(list(engine.parameters)),
    }
    if remote_digest is not None:
        identity["remote weights"] = remote_digest
    return identity


def code_identity(engine: Engine, geometry: Geometry) -> Identity:
    """The classes and functions that a run uses, for its ranks to compare.

    Ranks have different batches, so they cannot compare outputs. But they run one program at one time, so
    names and source are a fair test.
    """
    modules = list(engine.runner.model.modules())
    # Modules from elsewhere may describe themselves by addresses, which differ between processes.
    torch_modules = [module for module in modules if type(module).__module__.startswith("torch.")]
    return {
        "version of infometric": __version__,
        "model layers": digest([type(module).__name__ for module in modules]),
        "model settings": digest([module.extra_repr() for module in torch_modules]),
        "forward function": digest(engine.runner.forward, with_code=True),
        "weights of the examples": digest(engine.runner.weights, with_code=True),
        "family or distance": digest(geometry, with_code=True),
    }


def resident_parameters(model: nn.Module, has_placeholders: bool) -> dict[str, nn.Parameter]:
    """The parameters that hold their values. A placeholder for a remote weight has strides of zero."""
    parameters = dict(model.named_parameters())
    if not has_placeholders:
        return parameters
    return {name: parameter for name, parameter in parameters.items() if 0 not in parameter.stride()}


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The names under which two identities differ."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


def _serialize(value: object, depth: int, with_code: bool) -> Iterator[str | memoryview]:
    if isinstance(value, Enum):
        value = value.value
    yield next(tag for base, tag in _TAGS.items() if isinstance(value, base))
    if with_code:
        yield _describe_code(value)

    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}"
        if value.numel():
            yield bytes_of(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}"
        yield memoryview(value.tobytes())
    elif isinstance(value, str | bytes | int | float | complex | torch.dtype):
        yield repr(value)
    elif depth:
        for child in _children(value):
            yield from _serialize(child, depth - 1, with_code)
        yield "</>"


def _children(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, FunctionType):
        return [value.__defaults__]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | ModuleType):
        return []
    if dataclasses.is_dataclass(value):
        # Fields that take no part in comparisons are caches.
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    return list(getattr(value, "__dict__", {}).items())


def _describe_code(value: object) -> str:
    """The source of a function, or else the name of a function, a class or an object's class."""
    if isinstance(value, FunctionType):
        # Code from a prompt has no source file, and a lambda's lines may not parse by themselves.
        with suppress(OSError, TypeError, SyntaxError, TokenError):
            return inspect.getsource(value)
    named = value if isinstance(value, FunctionType | type) else type(value)
    return named.__qualname__
