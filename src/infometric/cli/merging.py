"""The work behind ``infometric merge``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import infometric as im
from infometric.applications.merging import ENTRYWISE, merged_entries
from infometric.applications.states import States
from infometric.cli.messages import Place, say
from infometric.core.files import claimed, replacing
from infometric.core.layout import Layout, matches
from infometric.core.tensor_files import TensorFile, open_tensors
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.metric.file_format import Contents

_ADDITIVE = ("LORA", "ADALORA", "LOHA", "LOKR", "VERA")  # PEFT's kinds that add their change to the weight


def merge_into(
    folder: Path,
    names: Sequence[str],
    files: Sequence[str],
    weights: Sequence[float] | None,
    *,
    damping: float,
    head: str | None,
    trust_remote_code: bool,
    params: Sequence[str] = (),
) -> None:
    """Merge the models into the first, a tensor at a time, and make ``folder`` appear whole or not at all."""
    with claimed(folder), ExitStack() as stack:
        opened = [stack.enter_context(open_tensors(file)) for file in files]
        outlines = [Contents.outline(file, own) for file, own in zip(files, opened, strict=True)]
        _check_order(names, files, outlines)
        sources = [Pretrained(name, trust_remote_code) for name in names]
        entrywise = all(outline.structure in ENTRYWISE for outline in outlines)
        models, heads = zip(*(source.model(head, "auto") for source in sources), strict=True)
        parts = [
            _part(*own, params, entrywise) for own in zip(models, names, files, opened, outlines, strict=True)
        ]
        try:
            states = States([own.model.state_dict() for own in parts], [own.layout for own in parts])
        except im.ShapeError as error:  # it calls the models by their numbers
            error.add_note(Place(", ".join(f"{name} ({number})" for number, name in enumerate(names))))
            raise
        with torch.no_grad():
            for name, value in merged_entries(states, [own.info for own in parts], weights, damping):
                if isinstance(value, Tensor):
                    states.each[0][name].copy_(value)
                del value
        _remark([own.model for own in parts], names[0], states)
        _save(folder, parts[0].model, sources[0], images=heads[0] == "image-classification")


class _Part(NamedTuple):
    """A model without adapters, and its information under its own names."""

    model: Any
    layout: Layout
    info: im.Metric | Mapping[str, Tensor]


@dataclass(frozen=True)
class _Renamed(Mapping[str, Tensor]):
    """Some of the tensors, which are still made one at a time, under other names."""

    tensors: Mapping[str, Tensor]
    old_names: Mapping[str, str]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.old_names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.old_names)

    def __len__(self) -> int:
        return len(self.old_names)


def _part(
    model: Any,
    name: str,
    path: str,
    file: TensorFile,
    outline: Contents,
    params: Sequence[str],
    entrywise: bool,
) -> _Part:
    shapes = outline.layout.shapes
    keys = {key: key for key in shapes}
    if hasattr(model, "merge_and_unload"):
        model, keys = _folded(model, name, path, list(shapes), entrywise)
    chosen = {own for pattern in params or ["*"] for own in matches(pattern, keys)}
    keys = {own: key for own, key in keys.items() if own in chosen}
    layout = replace(outline.layout, shapes={own: shapes[key] for own, key in keys.items()})
    if not entrywise:
        return _Part(model, layout, im.load(path).select(list(keys)))
    diagonal = file if outline.structure == "diagonal" else im.load(path).diagonal()
    return _Part(model, layout, _Renamed(diagonal, keys))


def _folded(model: Any, name: str, path: str, keys: list[str], entrywise: bool) -> tuple[Any, dict[str, str]]:
    """A PEFT model with its adapter in its weights, and the Fisher's name for each parameter that it covers.

    Where an adapter adds to a weight, the sum has the same gradient as that weight, and so the same Fisher.
    """
    before, config = dict(model.named_parameters()), model.active_peft_config
    adapted = any(key in before for key in keys)  # or else the file is that of the folded model
    additive = config.peft_type in _ADDITIVE and not getattr(config, "use_dora", False)
    if config.is_prompt_learning:
        raise im.ArgumentError(f"{name} learns a prompt, which is no change of weights.\nMerge other models.")
    if adapted and not (additive and entrywise):
        raise im.ArgumentError(
            f"{path} does not give the Fisher of the weights that {name} changes.\nFold that adapter in with "
            "PEFT's merge_and_unload(), save the model, and give it to the commands fisher and merge."
        )
    if adapted and not any(".base_layer." in key for key in keys):
        raise im.ArgumentError(
            f"{path} covers the factors of the adapter {name}, and averaging those can erase it.\nCompute "
            f"the Fisher of the weights that it changes: infometric fisher {name} DATA --params '*'."
        )
    folded = model.merge_and_unload()
    say(f"The adapter {name} is merged as a change of its base model's weights.")
    if not adapted:
        return folded, {key: key for key in keys}
    after = {id(parameter): own for own, parameter in folded.named_parameters()}
    names = {key: after.get(id(before[key])) if key in before else key for key in keys}
    return folded, {own: key for key, own in names.items() if own}


def _remark(models: Sequence[Any], first: str, states: States) -> None:
    for remark in states.remarks():
        say(remark)
    if any(own.config.id2label != models[0].config.id2label for own in models):
        say(f"The models name their classes differently. The names of {first} are kept.")
    known = states.covered.keys() | states.unlike.keys()
    if plain := [name for name, _ in models[0].named_parameters() if name not in known]:
        say(f"{len(plain)} parameters, such as {plain[0]}, have no Fisher and get the plain average.")


def _save(folder: Path, model: Any, source: Pretrained, images: bool) -> None:
    with replacing(folder, folder=True) as staged:
        with quiet_transformers():
            model.save_pretrained(staged)
        try:
            (source.image_processor() if images else source.tokenizer()).save_pretrained(staged)
        except im.ModelError as error:
            say(f"The folder gets the model alone. {error}")


def _check_order(names: Sequence[str], files: Sequence[str], outlines: Sequence[Contents]) -> None:
    paths = [Path(name).resolve() for name in names]
    for name, path, file, outline in zip(names, paths, files, outlines, strict=True):
        own = outline.provenance.settings.get("model", name)
        if Path(own).resolve() in set(paths) - {path}:
            raise im.ArgumentError(
                f"{file} was computed for {own}, not {name}.\nPut each file after its own model."
            )
