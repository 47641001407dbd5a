"""Which weights can be quantized so that both transformers and vLLM load the folder, and which go together.

They are the linear layers and the experts in the language model's blocks. The embedding and the head stay as
they are, and so do routers, which vLLM reads unquantized, and other towers, which text does not reach.
"""

import copy
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from infometric.core.errors import ModelError
from infometric.core.layout import abridge
from infometric.hf.ties import tied_groups
from infometric.metric.margins import as_stack
from infometric.quantization.formats.compressed_tensors.source import Source, is_stack, row_numbers

logger = logging.getLogger(__name__)

EXPERTS = "experts"  # the group of all stacked experts, for which transformers reads one scheme

_GROUP_SIZES = (128, 64, 32)  # those of vLLM's Marlin kernels
_IN_BLOCK = re.compile(r"\.\d+\.")
_ROUTER = re.compile(r"\.(gate|shared_expert_gate|[^.]*router[^.]*|indexer)\.")
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.\d+\..*")
_OUTPUT_PROJECTIONS = (
    "o_proj",
    "out_proj",
    "down_proj",
    "dense",
    "c_proj",
    "wo",
    "w2",
    "fc2",
    "output_linear",
)
_USE_GGUF = "Write a GGUF file for llama.cpp: end the output's name in .gguf."


@dataclass(frozen=True)
class Weight:
    """A parameter to quantize.

    Attributes:
        shape: ``(matrices, rows, columns)``. A stack of experts has several matrices.
        modules: The layers that the folder stores it as, each with its part of all the matrices' rows.
    """

    shape: tuple[int, int, int]
    modules: dict[str, slice]

    @property
    def count(self) -> int:
        matrices, rows, columns = self.shape
        return matrices * rows * columns


@dataclass(frozen=True)
class Layers:
    """All that is quantized.

    Attributes:
        weights: By their names in the loaded model.
        groups: The names of the weights that must have the same scheme, under a name for them all.
        group_size: How many neighbours in a row share a scale.
    """

    weights: dict[str, Weight]
    groups: dict[str, list[str]]
    group_size: int

    @property
    def count(self) -> int:
        return sum(weight.count for weight in self.weights.values())


def find_layers(source: Source) -> Layers:
    """The weights that can be quantized. A model is refused if its experts, or most of its blocks, cannot."""
    parameters = dict(_block_matrices(source.model))
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        groups[_group_of(name, parameter)].append(name)

    weights = {name: _weight(source, name, parameter) for name, parameter in parameters.items()}
    obstacles = _obstacles(source.model, weights)
    left_out = defaultdict[str, list[str]](list)
    for group, names in list(groups.items()):
        if obstacle := next(filter(None, map(obstacles.get, names)), None):
            if group == EXPERTS:
                raise ModelError(
                    f"The experts of {source.name} cannot be quantized: {obstacle}.\n{_USE_GGUF}"
                )
            left_out[obstacle] += groups.pop(group)
    _report_left_out(source.name, left_out, parameters)

    chosen = {name: weights[name] for names in groups.values() for name in names}
    columns = {weight.shape[2] for weight in chosen.values()}
    group_size = next(size for size in _GROUP_SIZES if all(count % size == 0 for count in columns))
    return Layers(chosen, dict(groups), group_size)


def _block_matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    in_decoder = {id(parameter) for parameter in model.get_decoder().parameters()}
    for name, parameter in model.named_parameters():
        if id(parameter) not in in_decoder or not _IN_BLOCK.search(name) or _ROUTER.search(name):
            continue
        is_linear = isinstance(_module_of(model, name), nn.Linear | Conv1D) and name.endswith(".weight")
        if is_linear or is_stack(name, parameter.shape):
            yield name, parameter


def _module_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _group_of(name: str, parameter: Tensor) -> str:
    """A name that all weights share which vLLM may join into one layer.

    It joins a block's experts, and neighbours that have the same input, such as q, k and v, or gate and up.
    Which neighbours those are depends on the architecture, so all that could be are taken to.
    """
    if is_stack(name, parameter.shape):
        return EXPERTS
    if _EXPERT_NUMBER.search(name):
        return _EXPERT_NUMBER.sub("", name)
    parent, layer, _ = name.rsplit(".", 2)
    return name if layer in _OUTPUT_PROJECTIONS else f"{parent}, from {parameter.shape[1]} inputs"


def _weight(source: Source, name: str, parameter: Tensor) -> Weight:
    """A weight with the layers that it is stored as: none, if it is not stored as linear layers."""
    shape = as_stack(name, parameter.shape)
    parts = source.experts.get(name)
    if parts is None:
        key = source.keys.get(name, "")
        is_linear = source.has(key) and key.endswith(".weight")
        return Weight(shape, {key.removesuffix(".weight"): slice(0, shape[1])} if is_linear else {})

    if not all(map(source.has, parts)):
        return Weight(shape, {})
    if len(parts) == 1:
        parts = _as_separate_experts(source.model, name, stored_as=next(iter(parts)))
    modules = {}
    for key, numbers in parts.items():
        start = int(numbers.flatten()[0])
        rows = torch.arange(start, start + len(numbers), dtype=numbers.dtype, device="cpu")
        if not key.endswith(".weight") or not numbers.equal(torch.stack([rows, rows], dim=1)):
            return Weight(shape, {})
        modules[key.removesuffix(".weight")] = slice(start, start + len(numbers))
    return Weight(shape, modules)


def _as_separate_experts(model: nn.Module, name: str, stored_as: str) -> dict[str, Tensor]:
    """The layout of a stack that was stored whole, if transformers can also load it expert by expert."""
    # A model that was loaded knows only the layout that it came in.
    parts = revert_weight_conversion(_empty_twin(model), {name: row_numbers(model.get_parameter(name))})
    prefix = stored_as.rpartition(".")[0]
    return {prefix + key.rpartition(".experts")[2]: numbers for key, numbers in parts.items()}


def _obstacles(model: Any, weights: Mapping[str, Weight]) -> dict[str, str]:
    """The weights that cannot be quantized, each with the reason."""
    shared = {name for group in tied_groups(model) for name in group}
    needed = _needed_for_loading(model, weights)
    obstacles = {}
    for name, weight in weights.items():
        if isinstance(_module_of(model, name), Conv1D):
            obstacles[name] = "transformers loads no quantized Conv1D layers"
        elif not weight.modules:
            obstacles[name] = "transformers loads them in a layout that has no quantized form"
        elif name in needed:
            obstacles[name] = "transformers fails to load this architecture without them"
        elif name in shared:
            obstacles[name] = "several layers share them"
        elif weight.shape[2] % min(_GROUP_SIZES):
            obstacles[name] = f"the length of their rows is no multiple of {min(_GROUP_SIZES)}"
    return obstacles


def _needed_for_loading(model: Any, names: Iterable[str]) -> set[str]:
    """The weights that the architecture's initialization reads. It runs on loading, when they are packed."""
    if model.is_custom_code():  # whose initialization is skipped
        return set()
    twin = _empty_twin(model)
    removed = {}
    for name in names:
        if isinstance(module := _module_of(twin, name), nn.Linear):
            removed[module] = name, module.weight
            del module.weight

    needed = set()
    while True:
        try:
            with torch.device("meta"):
                twin.initialize_weights()  # which goes on from where it has failed
        except AttributeError as error:
            if not isinstance(error.obj, nn.Linear) or error.obj not in removed:
                raise
            name, error.obj.weight = removed.pop(error.obj)
            needed.add(name)
        else:
            return needed


def _empty_twin(model: Any) -> Any:
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def _report_left_out(
    model_name: str, left_out: Mapping[str, list[str]], matrices: Mapping[str, Tensor]
) -> None:
    if not matrices:
        raise ModelError(f"{model_name} has no blocks with linear layers to quantize.\n{_USE_GGUF}")
    sentences = [f"{abridge(names, most=2)}, as {obstacle}" for obstacle, names in left_out.items()]
    count = sum(matrices[name].numel() for names in left_out.values() for name in names)
    if 2 * count > sum(matrix.numel() for matrix in matrices.values()):
        raise ModelError(
            f"Most weights of {model_name} cannot be quantized in a folder: {'; '.join(sentences)}.",
            remedy=_USE_GGUF,
        )
    for sentence in sentences:
        logger.info(f"Not quantized: {sentence}.")
