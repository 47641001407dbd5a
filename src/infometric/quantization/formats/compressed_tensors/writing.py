"""Write the folder a tensor at a time, and tell its size beforehand."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import torch
from compressed_tensors.compressors import pack_to_int32
from torch import Tensor

from infometric.core.file_kinds import MODEL_FOLDER, FileKind
from infometric.core.tensor_files import bytes_of, encode_header, make_header
from infometric.hf.saved_model import metadata_of
from infometric.quantization.arguments import SCHEME_BITS
from infometric.quantization.formats.compressed_tensors.config import ignored_layers, quantization_config
from infometric.quantization.formats.compressed_tensors.layers import Layers
from infometric.quantization.formats.compressed_tensors.source import CONFIG, Source
from infometric.quantization.grid import Rounded

SHARD_BYTES = 5 * 10**9

_METADATA = {"format": "pt", "quantized_by": "infometric"}
_INDEX = "model.safetensors.index.json"
_MAX_PADDING = 7  # bytes, of a header

#: Tensors by their keys in the folder, on the meta device.
_Shapes = dict[str, Tensor]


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
        """The most bytes that `write` adds to codes and scales. It is exact if no weight has a choice."""
        widest = {name: max(schemes, key=self.bits) for name, schemes in candidates.items()}
        shards = [_merged(shard) for shard in self._shards(widest)]
        size = len(self._config(candidates)) + len(_index(shards))
        for shard in shards:
            size += len(encode_header(make_header(shard), _METADATA)) + _size_of(shard)

        if any(len(schemes) > 1 for schemes in candidates.values()):
            # Other schemes give a tensor other offsets in the header, perhaps with more digits.
            digits = len(str(size))
            for shard in shards:
                offsets = [
                    offset for entry in make_header(shard).values() for offset in entry["data_offsets"]
                ]
                size += sum(digits - len(str(offset)) for offset in offsets) + _MAX_PADDING
        return size - sum(self.weight_size(name, scheme) for name, scheme in widest.items())

    def write(self, folder: Path, schemes: Mapping[str, str], rounded: Callable[[str], Rounded]) -> None:
        """Write the weights and the config. ``rounded`` is asked for each weight once."""
        shards = self._shards(schemes)
        for number, shard in enumerate(shards, start=1):
            header = make_header(_merged(shard))
            with (folder / _shard_name(number, len(shards))).open("wb") as file:
                data_start = file.write(encode_header(header, _METADATA))
                for name in shard:
                    if name in schemes:
                        tensors = self._pack(name, schemes[name], rounded(name))
                    else:
                        tensors = {name: self._source.tensors[name]}
                    for key, tensor in tensors.items():
                        file.seek(data_start + header[key]["data_offsets"][0])
                        file.write(bytes_of(tensor))

        if index := _index([_merged(shard) for shard in shards]):
            (folder / _INDEX).write_bytes(index)
        (folder / CONFIG).write_bytes(self._config({name: [scheme] for name, scheme in schemes.items()}))

    def _pack(self, name: str, scheme: str, rounded: Rounded) -> dict[str, Tensor]:
        """The tensors that stand for a weight in the folder."""
        bits = SCHEME_BITS[scheme]
        zero = 2 ** (bits - 1)  # its code
        is_zero = rounded.scales == 0
        scales = rounded.scales.masked_fill(is_zero, 1).flatten(0, 1)  # loaders divide by them
        codes = rounded.codes.view(*is_zero.shape, -1).masked_fill(is_zero[..., None], zero)
        codes = codes.view(len(scales), -1)

        tensors = {}
        for module, rows in self._layers.weights[name].modules.items():
            integers = (codes[rows].short() - zero).to(torch.int8)
            tensors[f"{module}.weight_packed"] = pack_to_int32(integers, bits)
            tensors[f"{module}.weight_scale"] = scales[rows].to(self._source.dtype)
            tensors[f"{module}.weight_shape"] = torch.tensor(integers.shape, dtype=torch.int64, device="cpu")
        return tensors

    def _packed_shapes(self, name: str, scheme: str) -> _Shapes:
        """What `_pack` will give."""
        weight = self._layers.weights[name]
        words = weight.shape[2] * SCHEME_BITS[scheme] // 32
        groups = weight.shape[2] // self._layers.group_size
        shapes = {}
        for module, rows in weight.modules.items():
            height = rows.stop - rows.start
            shapes[f"{module}.weight_packed"] = torch.empty(height, words, dtype=torch.int32, device="meta")
            shapes[f"{module}.weight_scale"] = torch.empty(
                height, groups, dtype=self._source.dtype, device="meta"
            )
            shapes[f"{module}.weight_shape"] = torch.empty(2, dtype=torch.int64, device="meta")
        return shapes

    def _shards(self, schemes: Mapping[str, str]) -> list[dict[str, _Shapes]]:
        """The contents of each file, under the keys of plain tensors and the names of weights."""
        contents = {key: {key: tensor} for key, tensor in self._plain.items()}
        contents |= {name: self._packed_shapes(name, schemes[name]) for name in self._layers.weights}

        shards: list[dict[str, _Shapes]] = []
        room = -1
        for name, shapes in contents.items():
            if _size_of(shapes) > room:
                shards.append({})
                room = SHARD_BYTES
            shards[-1][name] = shapes
            room -= _size_of(shapes)
        return shards

    def _config(self, schemes: Mapping[str, Collection[str]]) -> bytes:
        quantization = quantization_config(self._layers, schemes, self._ignore)
        return _as_json({**self._source.config, "quantization_config": quantization})


def _merged(shard: Mapping[str, _Shapes]) -> _Shapes:
    return {key: tensor for shapes in shard.values() for key, tensor in shapes.items()}


def _size_of(shapes: _Shapes) -> int:
    return sum(tensor.nbytes for tensor in shapes.values())


def _shard_name(number: int, count: int) -> str:
    return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def _index(shards: Sequence[_Shapes]) -> bytes:
    """The file that lists each tensor's shard. A single shard has none."""
    if len(shards) == 1:
        return b""
    files = {
        key: _shard_name(number, len(shards)) for number, shard in enumerate(shards, start=1) for key in shard
    }
    return _as_json({"metadata": {"total_size": sum(map(_size_of, shards))}, "weight_map": files})


def _as_json(contents: Mapping[str, object]) -> bytes:
    return (json.dumps(contents, indent=2, sort_keys=True) + "\n").encode()
