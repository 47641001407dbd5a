"""Write the folder, and tell its size beforehand."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import torch
from compressed_tensors.compressors import pack_to_int32
from torch import Tensor

from infometric.core.file_kinds import MODEL_FOLDER, FileKind
from infometric.hf.saved_model import metadata_of, save_weights
from infometric.quantization.arguments import SCHEME_BITS
from infometric.quantization.formats.compressed_tensors.config import ignored_layers, quantization_config
from infometric.quantization.formats.compressed_tensors.layers import Layers
from infometric.quantization.formats.compressed_tensors.source import CONFIG, Source
from infometric.quantization.grid import Rounded

SHARD_BYTES = 2 * 10**9  # about as much is in memory at a time

_METADATA = {"format": "pt", "quantized_by": "infometric"}
_INDEX = "model.safetensors.index.json"
_SHAPE_BYTES = 16  # two int64
_SUFFIXES = ("weight_packed", "weight_scale", "weight_shape")


def _is_ours(folder: Path) -> bool:
    files = [file for file in folder.glob("model*.safetensors") if MODEL_FOLDER.has_part(file)]
    return bool(files) and all(metadata_of(file) == _METADATA for file in files)


QUANTIZED_FOLDER = FileKind("a quantized model", _is_ours, MODEL_FOLDER.parts)


class FolderWriter:
    """Writes a model with these layers quantized. ``schemes`` has the scheme of each of their weights."""

    def __init__(self, source: Source, layers: Layers) -> None:
        self._source = source
        self._layers = layers
        self._ignore = ignored_layers(source, layers)
        replaced = {f"{module}.weight" for weight in layers.weights.values() for module in weight.modules}
        self._plain = {key: source.tensors[key].to("meta") for key in source.tensors if key not in replaced}

    def bits(self, scheme: str) -> float:
        """The bits per weight of a scheme, with its scales."""
        return SCHEME_BITS[scheme] + 8 * self._source.dtype.itemsize / self._layers.group_size

    def weight_size(self, name: str, scheme: str) -> int:
        """The bytes of one weight's codes and scales."""
        return round(self._layers.weights[name].count * self.bits(scheme) / 8)

    def overhead(self, candidates: Mapping[str, Collection[str]]) -> int:
        """The most bytes that `write` adds to codes and scales, whichever candidate each weight gets."""
        widest = {name: max(schemes, key=self.bits) for name, schemes in candidates.items()}
        shards = self._shards(widest)
        total_size = sum(sum(shard.values()) for shard in shards)

        shapes = {key: tuple(tensor.shape) for key, tensor in self._plain.items()}
        for weight in self._layers.weights.values():
            for module in weight.modules:
                shapes |= {f"{module}.{suffix}": weight.shape[1:] for suffix in _SUFFIXES}
        overhead = len(self._config(candidates)) + _header_size(shapes, total_size, len(shards))
        if len(shards) > 1:
            overhead += len(_index(dict.fromkeys(shapes, _shard_name(1, len(shards))), total_size))

        modules = sum(len(weight.modules) for weight in self._layers.weights.values())
        return overhead + _SHAPE_BYTES * modules + sum(tensor.nbytes for tensor in self._plain.values())

    def write(self, folder: Path, schemes: Mapping[str, str], rounded: Callable[[str], Rounded]) -> None:
        """Write the weights and the config. ``rounded`` is asked for each weight once."""
        shards = self._shards(schemes)
        weight_map: dict[str, str] = {}
        total_size = 0
        for number, shard in enumerate(shards, start=1):
            tensors = {}
            for name in shard:
                if name in schemes:
                    tensors |= self._pack(name, schemes[name], rounded(name))
                else:
                    tensors[name] = self._source.tensors[name].cpu()
            file_name = _shard_name(number, len(shards))
            save_weights(tensors, folder / file_name, _METADATA)
            weight_map |= dict.fromkeys(tensors, file_name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())

        if len(shards) > 1:
            (folder / _INDEX).write_bytes(_index(weight_map, total_size))
        (folder / CONFIG).write_bytes(self._config({name: [scheme] for name, scheme in schemes.items()}))

    def _pack(self, name: str, scheme: str, rounded: Rounded) -> dict[str, Tensor]:
        """The tensors that stand for a weight in the folder."""
        bits = SCHEME_BITS[scheme]
        zero = 2 ** (bits - 1)  # its code
        is_zero = rounded.scales == 0
        scales = rounded.scales.masked_fill(is_zero, 1).flatten(0, 1)  # loaders divide by them
        codes = (
            rounded.codes.view(*is_zero.shape, -1).masked_fill(is_zero[..., None], zero).view(len(scales), -1)
        )

        tensors = {}
        for module, rows in self._layers.weights[name].modules.items():
            integers = (codes[rows].short() - zero).to(torch.int8)
            tensors[f"{module}.weight_packed"] = pack_to_int32(integers, bits)
            tensors[f"{module}.weight_scale"] = scales[rows].to(self._source.dtype, copy=True)
            tensors[f"{module}.weight_shape"] = torch.tensor(integers.shape, device="cpu")
        return tensors

    def _shards(self, schemes: Mapping[str, str]) -> list[dict[str, int]]:
        """The contents of each file: keys of plain tensors and names of weights, with their bytes."""
        sizes = {key: tensor.nbytes for key, tensor in self._plain.items()}
        for name, scheme in schemes.items():
            sizes[name] = self.weight_size(name, scheme) + _SHAPE_BYTES * len(
                self._layers.weights[name].modules
            )

        shards: list[dict[str, int]] = []
        room = -1
        for name, size in sizes.items():
            if size > room:
                shards.append({})
                room = SHARD_BYTES
            shards[-1][name] = size
            room -= size
        return shards

    def _config(self, schemes: Mapping[str, Collection[str]]) -> bytes:
        quantization = quantization_config(self._layers, schemes, self._ignore)
        return _as_json({**self._source.config, "quantization_config": quantization})


def _shard_name(number: int, count: int) -> str:
    return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def _index(weight_map: Mapping[str, str], total_size: int) -> bytes:
    return _as_json({"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _as_json(contents: Mapping[str, object]) -> bytes:
    return (json.dumps(contents, indent=2, sort_keys=True) + "\n").encode()


def _header_size(shapes: Mapping[str, Sequence[int]], total_size: int, files: int) -> int:
    """The most bytes that the headers of the safetensors files take: JSON, after its length, and padded."""
    entries = {
        key: {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [total_size, total_size]}
        for key, shape in shapes.items()
    }
    per_file = 8 + len(json.dumps({"__metadata__": _METADATA})) + 7
    return len(json.dumps(entries, separators=(",", ":"))) + files * per_file
