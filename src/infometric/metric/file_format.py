"""The saved format of a stored metric; docs/file-format.md specifies it."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from infometric.core.files import FileError, PathLike
from infometric.core.layout import Layout
from infometric.core.numerics import absmax
from infometric.core.provenance import Provenance
from infometric.core.structures import STRUCTURES
from infometric.core.tensor_files import TensorFile, open_tensors, write_tensors
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.metric.kronecker import LinearMapBlock
from infometric.metric.margins import MarginsBlock, as_stack
from infometric.metric.solvers import require_finite
from infometric.metric.spread import Spread

VERSION = 1

_TEXTS = ("kind", "family", "estimator")  # provenance that is stored as it is; the rest is JSON
_FACTS: dict[str, Callable[[Any], bool]] = {  # what that JSON may hold
    "seed": lambda value: type(value) is int,
    "error": lambda value: value in ("dataset", "population", None),
    "examples": lambda value: type(value) is int and value > 0,
    "passes": lambda value: type(value) in (int, float) and 0 <= value < math.inf,
    "paths": lambda value: _holds(value, dict, str),
    "notes": lambda value: _holds(value, list, str),
    "converged": lambda value: value is None or type(value) is bool,
    "scale": lambda value: type(value) in (int, float) and 0 <= value < math.inf,
    "settings": lambda value: _holds(value, dict, str),
    "other_seeds": lambda value: _holds(value, list, int),
    "exact": lambda value: type(value) is bool,
}


class Contents(NamedTuple):
    """All that a file holds."""

    structure: str
    blocks: Sequence[Block]
    layout: Layout
    provenance: Provenance
    stderr: dict[str, Tensor] | None
    spread: Spread = Spread()

    def write(self, path: PathLike) -> None:
        """Write the file, atomically."""
        tensors = {f"stderr/{name}": part for name, part in (self.stderr or {}).items()}
        tensors |= {f"replicates/{name}": part for name, part in self.spread.groups.items()}
        entries = []
        for block in self.blocks:
            keys = {field: _key(block, field) for field in block.tensors}
            for field, tensor in block.tensors.items():
                if keys[field] in tensors or keys[field] == "__metadata__":
                    raise FileError(f"The name {keys[field]!r} has another use in the file.\nRename it.")
                tensors[keys[field]] = require_finite(tensor, keys[field], "Scale less, or use float64.")
            plain = {
                field.name: getattr(block, field.name) for field in fields(block) if field.name not in keys
            }
            entries.append({"kind": block.kind, **plain, "tensors": keys})
        metadata = {
            "format": "pt",  # what readers of PyTorch weights look for
            "infometric_format": str(VERSION),
            "structure": self.structure,
            "parameters": json.dumps(list(self.layout.shapes.items())),
            "blocks": json.dumps(entries),
        }
        metadata |= {key: getattr(self.provenance, key) for key in _TEXTS}
        metadata |= {key: json.dumps(getattr(self.provenance, key)) for key in _FACTS}
        spread = {"trace_errors": self.spread.traces, "replicates": self.spread.counts}
        metadata |= {key: json.dumps(value) for key, value in spread.items() if value}
        write_tensors(path, tensors, metadata)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, and check that its parts fit together."""
        with open_tensors(path) as file:
            return cls._checked(path, file, outline=False)

    @classmethod
    def outline(cls, path: PathLike, file: TensorFile) -> Self:
        """The contents of an open file with tensors that hold no numbers. Those can be read one by one."""
        return cls._checked(path, file, outline=True)

    @classmethod
    def _checked(cls, path: PathLike, file: TensorFile, outline: bool) -> Self:
        _check_version(path, file.metadata.get("infometric_format", ""))
        try:
            contents = cls._parse(file.outlines() if outline else file, file.metadata)
            contents._check()
            if not outline:
                contents._check_numbers()
            file.verify()
        except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise FileError(f"{path} is damaged: {reason}.\nCopy or compute it again.") from error
        return contents

    @classmethod
    def _parse(cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Self:
        pairs = json.loads(metadata["parameters"])
        if len(shapes := {name: torch.Size(shape) for name, shape in pairs}) < len(pairs):
            raise ValueError("it lists a parameter twice")
        blocks, kinds = [], kinds_of(metadata["structure"])
        for entry in json.loads(metadata["blocks"]):
            kind, keys, names = kinds[entry.pop("kind")], entry.pop("tensors"), tuple(entry.pop("names"))
            blocks.append(kind(names, **entry, **{field: tensors[key] for field, key in keys.items()}))
        provenance = _provenance(metadata)
        has_stderr = provenance.error or any(f"stderr/{name}" in tensors for name in shapes)
        stderr = {name: tensors[f"stderr/{name}"] for name in shapes} if has_stderr else None
        used = [part for block in blocks for part in block.tensors.values()] + list((stderr or {}).values())
        spread = _spread(tensors, metadata, shapes)
        used += spread.groups.values()
        if not (types := {part.dtype for part in used}) <= {torch.float32, torch.float64}:
            raise ValueError("a tensor is neither float32 nor float64")
        layout = Layout(shapes, max(types, key=lambda dtype: dtype.itemsize), torch.device("cpu"))
        return cls(metadata["structure"], blocks, layout, provenance, stderr, spread)

    def _check(self) -> None:
        shapes = self.layout.shapes
        if sorted(name for block in self.blocks for name in block.names) != sorted(shapes):
            raise ValueError("its blocks do not cover each parameter once")
        if STRUCTURES[self.structure].whole and self.blocks[0].names != tuple(shapes):
            raise ValueError("its matrix is not over all the parameters")
        for block in self.blocks:
            if not _fits(block, self.layout):
                raise ValueError(f"the block of {block.names[0]} does not fit its parameters")
        shapes = shapes | {b.names[0]: b.values.shape for b in self.blocks if isinstance(b, MarginsBlock)}
        for name, part in (self.stderr or {}).items():
            if part.shape != shapes[name]:
                raise ValueError(f"the standard errors of {name} are not of its shape")
        for name, part in self.spread.groups.items():
            if not STRUCTURES[self.structure].replicable or part.shape != (
                len(self.spread.counts),
                *shapes[name],
            ):
                raise ValueError(f"the replicates of {name} do not fit it")

    def _check_numbers(self) -> None:
        for block in self.blocks:
            if not all(absmax(tensor).isfinite() for tensor in block.tensors.values()):
                raise ValueError(f"the block of {block.names[0]} is NaN or infinite")
        for name, part in (self.stderr or {}).items():
            if not (part >= 0).all():
                raise ValueError(f"the standard errors of {name} are negative or NaN")


def kinds_of(structure: str) -> dict[str, type[Block]]:
    """The classes of block that the table of structures names, by their `Block.kind`."""
    classes = (resolve_name(f"{__package__}.{name}") for name in STRUCTURES[structure].blocks)
    return {own.kind: own for own in classes}


def _check_version(path: PathLike, version: str) -> None:
    if not version.isdecimal() or not int(version):
        raise FileError(
            f"{path} is a safetensors file, but not a metric that infometric saved.\n"
            "Give a file from info.save(...). For a model's weights, use safetensors.torch.load_file."
        )
    if int(version) > VERSION:
        raise FileError(
            f"{path} has the format version {version}, and this release reads up to {VERSION}.\n"
            "Upgrade infometric."
        )


def _provenance(metadata: Mapping[str, str]) -> Provenance:
    facts: dict[str, Any] = {key: metadata[key] for key in _TEXTS}
    if empty := [key for key, text in facts.items() if not text]:
        raise ValueError(f"its {empty[0]} is empty")
    for key in _FACTS.keys() & metadata.keys():
        if not _FACTS[key](value := json.loads(metadata[key])):
            raise ValueError(f"its {key} cannot be {metadata[key]:.60}")
        facts[key] = tuple(value) if isinstance(value, list) else value
    facts.setdefault("exact", all(name.startswith("Exact(") for name in facts["estimator"].split(" and ")))
    return Provenance(**facts)


def _spread(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], names: Collection[str]) -> Spread:
    traces, counts = (
        json.loads(metadata.get("trace_errors", "{}")),
        json.loads(metadata.get("replicates", "[]")),
    )
    if not (_holds(traces, dict, float) and _holds(counts, list, int)) or min([0, *traces.values(), *counts]):
        raise ValueError("its trace_errors or replicates are not numbers of at least zero")
    groups = {name: tensors[f"replicates/{name}"] for name in names if counts}
    return Spread({name: traces[name] for name in names if traces}, tuple(counts), groups)


def _holds(value: Any, container: type, kind: type) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return type(value) is container and all(type(item) is kind for item in items)


def _fits(block: Block, layout: Layout) -> bool:
    """Whether the block's tensors have the shapes that its parameters call for."""
    first, *others = (layout.shapes[name] for name in block.names)
    if isinstance(block, DiagonalBlock):
        return not others and block.values.shape == first
    if isinstance(block, MarginsBlock):
        return not others and tuple(block.stack) == as_stack(block.names[0], first)
    if isinstance(block, LinearMapBlock):
        biases = [shape.numel() for shape in others]
        if type(block.transposed) is not bool or biases not in ([], [block.shape[0] * block.shape[1]]):
            return False
    return block.size == layout.only(block.names).size


def _key(block: Block, field: str) -> str:
    return block.names[0] if isinstance(block, DiagonalBlock) else f"{field}/{block.names[0]}"
