"""Write a stored metric to a safetensors file, and read and validate one. docs/file-format.md is the spec.

A stored metric is block-diagonal. Each *block*, the matrix over some of the parameters, is saved by itself.

While a file is parsed, anything malformed raises a built-in error, such as `ValueError` or `KeyError`. One
place turns those into a `FileError` that names the file.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from infometric.core.files import FileError, PathLike
from infometric.core.fingerprint import decode_sample
from infometric.core.layout import Layout
from infometric.core.numerics import absmax
from infometric.core.provenance import Provenance
from infometric.core.structures import STRUCTURES
from infometric.core.tensor_files import TensorFile, open_tensors, write_tensors
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.metric.checks import require_finite
from infometric.metric.kronecker import LinearMapBlock
from infometric.metric.margins import MarginsBlock, as_stack
from infometric.metric.uncertainty import Uncertainty

VERSION = 1

# The fields of `Provenance` that are stored as plain text.
_TEXT_FIELDS = ("kind", "family", "estimator")

# The fields of `Provenance` that are stored as JSON, each with a test of whether a value is valid.
_JSON_FIELDS: dict[str, Callable[[Any], bool]] = {
    "seed": lambda value: type(value) is int,
    "error": lambda value: value in ("dataset", "population", None),
    "examples": lambda value: type(value) is int and value > 0,
    "passes": lambda value: type(value) in (int, float) and 0 <= value < math.inf,
    "paths": lambda value: _is_container_of(value, dict, str),
    "notes": lambda value: _is_container_of(value, list, str),
    "converged": lambda value: value is None or type(value) is bool,
    "scale": lambda value: type(value) in (int, float) and 0 <= value < math.inf,
    "settings": lambda value: _is_container_of(value, dict, str),
    "other_seeds": lambda value: _is_container_of(value, list, int),
    "exact": lambda value: type(value) is bool,
    "positions": lambda value: type(value) is int and value > 0,
    "fingerprint": lambda value: _is_container_of(value, dict, str) and _are_samples(value.values()),
    "kernels": lambda value: _is_container_of(value, dict, str),
}
_OMITTED_IF_EMPTY = ("positions", "fingerprint", "kernels")


@dataclass(frozen=True)
class MetricFile:
    """Everything that a metric's file holds. `BlockDiagonal` takes the same arguments, and describes them."""

    structure: str
    blocks: Sequence[Block]
    layout: Layout
    provenance: Provenance
    stderr: Mapping[str, Tensor] | None
    uncertainty: Uncertainty

    def write(self, path: PathLike) -> None:
        """Write the file, atomically."""
        tensors = {f"stderr/{name}": errors for name, errors in (self.stderr or {}).items()}
        tensors |= {f"replicates/{name}": means for name, means in self.uncertainty.group_means.items()}
        for block in self.blocks:
            for field, tensor in block.tensors.items():
                key = _tensor_key(block, field)
                if key in tensors or key == "__metadata__":
                    raise FileError(f"The name {key!r} has another use in the file.\nRename it.")
                tensors[key] = require_finite(tensor, key, "Scale less, or use float64.")
        write_tensors(path, tensors, self._metadata())

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, and validate its shapes, its values and its checksums."""
        with open_tensors(path) as file:
            return cls._read_validated(path, file, header_only=False)

    @classmethod
    def read_header(cls, path: PathLike, file: TensorFile) -> Self:
        """Describe an open file without loading its tensors, which the caller can then read one by one.

        The tensors of the result are placeholders with the right shapes and dtypes, and no values.
        """
        return cls._read_validated(path, file, header_only=True)

    def _metadata(self) -> dict[str, str]:
        metadata = {
            "format": "pt",  # what readers of PyTorch weights look for
            "infometric_format": str(VERSION),
            "structure": self.structure,
            "parameters": json.dumps(list(self.layout.shapes.items())),
            "blocks": json.dumps([_describe_block(block) for block in self.blocks]),
        }
        for field in _TEXT_FIELDS:
            metadata[field] = getattr(self.provenance, field)
        for field in _JSON_FIELDS:
            value = getattr(self.provenance, field)
            if value or field not in _OMITTED_IF_EMPTY:
                metadata[field] = json.dumps(value)

        if self.uncertainty.trace_stderr:
            metadata["trace_errors"] = json.dumps(self.uncertainty.trace_stderr)
        if self.uncertainty.group_sizes:
            metadata["replicates"] = json.dumps(self.uncertainty.group_sizes)
        return metadata

    @classmethod
    def _read_validated(cls, path: PathLike, file: TensorFile, header_only: bool) -> Self:
        _check_version(path, file.metadata.get("infometric_format", ""))
        try:
            tensors = file.meta_tensors() if header_only else file
            contents = cls._parse(tensors, file.metadata)
            _check_block_shapes(contents)
            _check_error_shapes(contents)
            if not header_only:
                _check_values(contents)
            file.verify()
        except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise FileError(f"{path} is damaged: {reason}.\nCopy or compute it again.") from error
        return contents

    @classmethod
    def _parse(cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Self:
        parameters = json.loads(metadata["parameters"])
        shapes = {name: torch.Size(shape) for name, shape in parameters}
        if len(shapes) < len(parameters):
            raise ValueError("it lists a parameter twice")

        blocks = _parse_blocks(tensors, metadata)
        provenance = _parse_provenance(metadata)
        stderr = None
        if provenance.error or any(f"stderr/{name}" in tensors for name in shapes):
            stderr = {name: tensors[f"stderr/{name}"] for name in shapes}
        uncertainty = _parse_uncertainty(tensors, metadata, shapes)

        used_tensors = [tensor for block in blocks for tensor in block.tensors.values()]
        used_tensors.extend((stderr or {}).values())
        used_tensors.extend(uncertainty.group_means.values())
        layout = Layout(shapes, _widest_dtype(used_tensors), torch.device("cpu"))
        return cls(metadata["structure"], blocks, layout, provenance, stderr, uncertainty)


def block_classes(structure: str) -> dict[str, type[Block]]:
    """The classes of block that a structure may have, by their `Block.kind`, in the order of `STRUCTURES`."""
    classes = [resolve_name(f"{__package__}.{name}") for name in STRUCTURES[structure].blocks]
    return {block_class.kind: block_class for block_class in classes}


def _tensor_key(block: Block, field: str) -> str:
    """The key of a block's tensor. A diagonal has its parameter's name, so that other tools can read it."""
    if isinstance(block, DiagonalBlock):
        return block.names[0]
    return f"{field}/{block.names[0]}"


def _describe_block(block: Block) -> dict[str, Any]:
    """A block's entry in the metadata: its kind, its plain fields, and the keys of its tensors."""
    tensor_keys = {field: _tensor_key(block, field) for field in block.tensors}
    entry: dict[str, Any] = {"kind": block.kind}
    for field in fields(block):
        if field.name not in tensor_keys:
            entry[field.name] = getattr(block, field.name)
    entry["tensors"] = tensor_keys
    return entry


def _check_version(path: PathLike, version: str) -> None:
    if not version.isdecimal() or int(version) == 0:
        raise FileError(
            f"{path} is a safetensors file, but not a metric that infometric saved.\n"
            "Give a file from info.save(...). For a model's weights, use safetensors.torch.load_file."
        )
    if int(version) > VERSION:
        raise FileError(
            f"{path} has the format version {version}, and this release reads up to {VERSION}.\n"
            "Upgrade infometric."
        )


def _parse_blocks(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Block]:
    """The blocks that `_describe_block` wrote entries for."""
    classes = block_classes(metadata["structure"])
    blocks = []
    for entry in json.loads(metadata["blocks"]):
        block_class = classes[entry.pop("kind")]
        tensor_keys = entry.pop("tensors")
        names = tuple(entry.pop("names"))
        tensor_fields = {field: tensors[key] for field, key in tensor_keys.items()}
        blocks.append(block_class(names, **entry, **tensor_fields))
    return blocks


def _parse_provenance(metadata: Mapping[str, str]) -> Provenance:
    values: dict[str, Any] = {field: metadata[field] for field in _TEXT_FIELDS}
    for field in _TEXT_FIELDS:
        if not values[field]:
            raise ValueError(f"its {field} is empty")

    for field, is_valid in _JSON_FIELDS.items():
        if field not in metadata:
            continue
        value = json.loads(metadata[field])
        if not is_valid(value):
            raise ValueError(f"its {field} cannot be {metadata[field]:.60}")
        values[field] = tuple(value) if isinstance(value, list) else value

    if "exact" not in values:
        values["exact"] = _migrate_exact(values["estimator"])
    return Provenance(**values)


def _migrate_exact(estimator: str) -> bool:
    """Infer `Provenance.exact` from the estimators' names, for older files that lack the key ``exact``."""
    return all(name.startswith("Exact(") for name in estimator.split(" and "))


def _parse_uncertainty(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], names: Collection[str]
) -> Uncertainty:
    stored_stderr = json.loads(metadata.get("trace_errors", "{}"))
    group_sizes = json.loads(metadata.get("replicates", "[]"))
    are_numbers = _is_container_of(stored_stderr, dict, float) and _is_container_of(group_sizes, list, int)
    if not are_numbers or any(number < 0 for number in [*stored_stderr.values(), *group_sizes]):
        raise ValueError("its trace_errors or replicates are not numbers of at least zero")

    group_means = {}
    if group_sizes:
        group_means = {name: tensors[f"replicates/{name}"] for name in names}
    trace_stderr = {}
    if stored_stderr:
        trace_stderr = {name: stored_stderr[name] for name in names}
    return Uncertainty(trace_stderr, tuple(group_sizes), group_means)


def _is_container_of(value: Any, container_type: type, item_type: type) -> bool:
    """Whether a JSON value is a list, or a dict, whose items or values all have exactly this type."""
    items = value.values() if isinstance(value, dict) else value
    return type(value) is container_type and all(type(item) is item_type for item in items)


def _are_samples(texts: Collection[str]) -> bool:
    return all(decode_sample(text).numel() for text in texts)


def _widest_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    if not dtypes <= {torch.float32, torch.float64}:
        raise ValueError("a tensor is neither float32 nor float64")
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def _check_block_shapes(contents: MetricFile) -> None:
    names = tuple(contents.layout.shapes)
    covered_names = [name for block in contents.blocks for name in block.names]
    if sorted(covered_names) != sorted(names):
        raise ValueError("its blocks do not cover each parameter once")
    if STRUCTURES[contents.structure].single_block and contents.blocks[0].names != names:
        raise ValueError("its matrix is not over all the parameters")

    for block in contents.blocks:
        if not _fits_parameters(block, contents.layout):
            raise ValueError(f"the block of {block.names[0]} does not fit its parameters")


def _fits_parameters(block: Block, layout: Layout) -> bool:
    """Whether a block's tensors have the shapes that its parameters call for."""
    first_shape, *other_shapes = (layout.shapes[name] for name in block.names)
    if isinstance(block, DiagonalBlock):
        return not other_shapes and block.values.shape == first_shape
    if isinstance(block, MarginsBlock):
        return not other_shapes and tuple(block.stack) == as_stack(block.names[0], first_shape)

    if isinstance(block, LinearMapBlock):
        groups, outputs, _ = block.shape
        bias_sizes = [shape.numel() for shape in other_shapes]
        if type(block.transposed) is not bool or bias_sizes not in ([], [groups * outputs]):
            return False
    return block.size == layout.only(block.names).size


def _check_error_shapes(contents: MetricFile) -> None:
    """Check that the standard errors and the replicates (groups' means) fit the values that they describe."""
    measured_shapes = dict(contents.layout.shapes)
    for block in contents.blocks:
        if isinstance(block, MarginsBlock):
            measured_shapes[block.names[0]] = block.values.shape

    for name, errors in (contents.stderr or {}).items():
        if errors.shape != measured_shapes[name]:
            raise ValueError(f"the standard errors of {name} are not of its shape")

    replicable = STRUCTURES[contents.structure].replicable
    groups = len(contents.uncertainty.group_sizes)
    for name, means in contents.uncertainty.group_means.items():
        if not replicable or means.shape != (groups, *measured_shapes[name]):
            raise ValueError(f"the replicates of {name} do not fit it")


def _check_values(contents: MetricFile) -> None:
    for block in contents.blocks:
        if not all(absmax(tensor).isfinite() for tensor in block.tensors.values()):
            raise ValueError(f"the block of {block.names[0]} is NaN or infinite")
    for name, errors in (contents.stderr or {}).items():
        if not (errors >= 0).all():
            raise ValueError(f"the standard errors of {name} are negative or NaN")
