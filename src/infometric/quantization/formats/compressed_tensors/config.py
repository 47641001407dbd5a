"""The ``quantization_config`` of ``config.json``, which tells a loader the scheme of each layer.

A layer can have three names: its key in the files, and its names in transformers and in vLLM. They differ
mostly in their start, so layers are named here by their class, or by the end of their names.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import nn

from infometric.quantization.arguments import SCHEME_BITS
from infometric.quantization.formats.compressed_tensors.layers import EXPERTS, Layers
from infometric.quantization.formats.compressed_tensors.source import Source

_FORMAT = "pack-quantized"
_NAME_IN_BLOCK = re.compile(r"(?P<blocks>[^.]+)\.(?P<number>\d+)\.(?P<role>.*)")


def quantization_config(
    layers: Layers, schemes: Mapping[str, Collection[str]], ignore: list[str]
) -> dict[str, Any]:
    """The config that gives each weight its scheme, and leaves the layers ``ignore`` alone.

    A weight may have several schemes, to find the most room that the config could take.
    """
    config_groups = {}
    for index, (scheme, targets) in enumerate(_targets(layers, schemes)):
        entry = preset_name_to_scheme(scheme, targets)
        entry.weights.group_size = layers.group_size
        entry.format = _FORMAT
        config_groups[f"group_{index}"] = entry
    config = QuantizationConfig(
        config_groups=config_groups, format=_FORMAT, quantization_status="compressed", ignore=ignore
    )
    return {**config.model_dump(mode="json"), "version": compressed_tensors.__version__}


def ignored_layers(source: Source, layers: Layers) -> list[str]:
    """All that a loader may take for a linear layer, and that is not quantized."""
    quantized = set(_module_names(layers, layers.weights))
    names = []
    for name, parameter in source.model.named_parameters(remove_duplicate=False):
        module = source.model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim > 1 and not isinstance(module, nn.Embedding):
            names += [name, source.keys.get(name, name)]

    unloaded = [key for key in source.unloaded if source.tensors[key].ndim > 1 and key.endswith(".weight")]
    modules = {name.removesuffix(".weight") for name in (*names, *unloaded) if name.endswith(".weight")}
    return [*sorted(modules - quantized), *_unloaded_parts(unloaded, quantized)]


def _targets(layers: Layers, schemes: Mapping[str, Collection[str]]) -> list[tuple[str, list[str]]]:
    """Schemes with the layers that they apply to, in the order that transformers needs."""
    # With dequantize=True it reads all linear layers by their first scheme. If that is the widest, it fails
    # on the others, where it would otherwise load wrong values.
    used = sorted(set().union(*schemes.values()), key=SCHEME_BITS.__getitem__, reverse=True)
    if len(used) == 1:
        return [(used[0], ["Linear"])]

    # It gives all stacked experts the first scheme that has "experts" in a pattern.
    stacks = layers.groups.get(EXPERTS, [])
    targets = [(scheme, [r"re:.*\.experts(\..*)?$"]) for name in stacks[:1] for scheme in schemes[name]]
    for scheme in used:
        if weights := [name for name in schemes if scheme in schemes[name] and name not in stacks]:
            targets.append((scheme, _patterns(_module_names(layers, weights))))
    return targets


def _module_names(layers: Layers, weights: Iterable[str]) -> Iterator[str]:
    """The names of these weights' layers, in transformers and in the files."""
    for name in weights:
        yield name.removesuffix(".weight")
        yield from layers.weights[name].modules


def _patterns(modules: Iterable[str]) -> list[str]:
    r"""A pattern for each kind of layer, with the numbers of its blocks.

    >>> _patterns(["model.layers.0.mlp.up_proj", "model.layers.12.mlp.up_proj"])
    ['re:(.*\\.)?layers\\.(0|12)\\.mlp\\.up_proj$']
    """
    numbers = defaultdict(set)
    for match in filter(None, map(_NAME_IN_BLOCK.search, modules)):
        role = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(match["role"]))
        numbers[match["blocks"], role].add(int(match["number"]))
    return [
        rf"re:(.*\.)?{re.escape(blocks)}\.({'|'.join(map(str, sorted(found)))})\.{role}$"
        for (blocks, role), found in numbers.items()
    ]


def _unloaded_parts(keys: Iterable[str], quantized: Collection[str]) -> list[str]:
    """Patterns for whole parts of the model that were not loaded, and that another class may rename."""
    quantized_names = "\n".join(f".{name}." for name in quantized)
    parts = set()
    for key in keys:
        prefixes = accumulate(key.removeprefix("model.").split(".")[:-1], "{}.{}".format)
        parts.add(next((prefix for prefix in prefixes if f".{prefix}." not in quantized_names), None))
    return [rf"re:(.*\.)?{re.escape(part)}(\..*)?$" for part in sorted(filter(None, parts))]
