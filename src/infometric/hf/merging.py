"""Merge saved Hugging Face models by their saved Fisher information, into a new folder.

This is the work of ``infometric merge``. The arithmetic is that of `infometric.merge`, but the result is
written into the first model in place, and diagonal Fishers are read from their files a tensor at a time.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infometric.applications.merging import ENTRYWISE, merged_entries
from infometric.applications.states import AlignedStateDicts
from infometric.core.errors import ArgumentError, ErrorLocation, ModelError, ShapeError
from infometric.core.files import atomic_write, lock_output
from infometric.core.layout import Layout, matching_names
from infometric.core.provenance import Provenance
from infometric.core.tensor_files import TensorFile, open_tensors
from infometric.core.wording import Phrase
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import load
from infometric.metric.file_format import MetricFile

logger = logging.getLogger(__name__)

_ADDITIVE_ADAPTERS = ("LORA", "ADALORA", "LOHA", "LOKR", "VERA")  # which add their update to a weight


@dataclass(frozen=True)
class _FisherFile:
    """An open file of Fisher information.

    ``header`` has its structure (which part of the matrix is kept, such as the diagonal), its layout (the
    parameters' names and shapes) and its provenance (how it was computed).
    """

    path: str
    tensors: TensorFile
    header: MetricFile


@dataclass(frozen=True)
class _MergeInput:
    """A model without adapters, and its Fisher information under that model's parameter names."""

    model: Any
    layout: Layout
    fisher: Metric | Mapping[str, Tensor]
    provenance: Provenance


@dataclass(frozen=True)
class _RenamedTensors(Mapping[str, Tensor]):
    """A lazy view of some tensors under other names. ``stored_names`` maps each new name to the old one."""

    tensors: Mapping[str, Tensor]
    stored_names: Mapping[str, str]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.stored_names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_names)

    def __len__(self) -> int:
        return len(self.stored_names)


def merge_into(
    folder: Path,
    model_names: Sequence[str],
    fisher_paths: Sequence[str],
    weights: Sequence[float] | None,
    *,
    damping: float,
    head: str | None,
    trust_remote_code: bool,
    params: Sequence[str] = (),
) -> None:
    """Merge the models, and save the result with the first one's config and tokenizer.

    Args:
        folder: Where to save. It appears complete or not at all.
        model_names: Names or folders of models, or of PEFT adapters.
        fisher_paths: For each model, the file of its Fisher information.
        weights: Each model's weight; None for equal weights.
        damping: Added to the information, which pulls towards the plain average.
        head: The models' task, one of `options.HEADS`. By default it comes from each config.
        trust_remote_code: Whether to run the Python code that comes with a model.
        params: Glob patterns of the parameters whose Fisher is used. By default, all that the files cover.
    """
    with lock_output(folder), ExitStack() as open_files:
        fisher_files = []
        for path in fisher_paths:
            tensors = open_files.enter_context(open_tensors(path))
            fisher_files.append(_FisherFile(path, tensors, MetricFile.read_header(path, tensors)))
        _check_pairing(model_names, fisher_files)
        all_diagonal = all(file.header.structure in ENTRYWISE for file in fisher_files)

        sources = [Pretrained(name, trust_remote_code) for name in model_names]
        models, heads = zip(*(source.model(head, dtype="auto") for source in sources), strict=True)
        inputs = [
            _prepare_input(model, name, file, params, all_diagonal)
            for model, name, file in zip(models, model_names, fisher_files, strict=True)
        ]

        states = _match_states(inputs, model_names)
        _merge_into_first(states, inputs, weights, damping)
        _log_remarks([entry.model for entry in inputs], model_names[0], states)
        _save(folder, inputs[0].model, sources[0], heads[0])


def _check_pairing(model_names: Sequence[str], fisher_files: Sequence[_FisherFile]) -> None:
    """Refuse a file that was computed for one of the other models."""
    model_paths = {Path(name).resolve() for name in model_names}
    for name, file in zip(model_names, fisher_files, strict=True):
        computed_for = file.header.provenance.settings.get("model", name)
        other_models = model_paths - {Path(name).resolve()}
        if Path(computed_for).resolve() in other_models:
            raise ArgumentError(
                f"{file.path} was computed for {computed_for}, not {name}.\n"
                "Put each file after its own model."
            )


def _prepare_input(
    model: Any, model_name: str, file: _FisherFile, params: Sequence[str], all_diagonal: bool
) -> _MergeInput:
    """Fold a model's adapter into its weights, and select the part of its Fisher that ``params`` names."""
    stored_shapes = file.header.layout.shapes
    stored_names = {name: name for name in stored_shapes}  # by the model's name for each parameter
    if hasattr(model, "merge_and_unload"):
        model, stored_names = _fold_adapter(model, model_name, file, all_diagonal)

    selected: set[str] = set()
    for pattern in params or ["*"]:
        selected.update(matching_names(pattern, stored_names))
    stored_names = {name: stored for name, stored in stored_names.items() if name in selected}
    shapes = {name: stored_shapes[stored] for name, stored in stored_names.items()}
    layout = replace(file.header.layout, shapes=shapes)

    if not all_diagonal:
        return _MergeInput(model, layout, load(file.path).select(list(stored_names)), file.header.provenance)
    diagonal = file.tensors if file.header.structure == "diagonal" else load(file.path).diagonal()
    return _MergeInput(model, layout, _RenamedTensors(diagonal, stored_names), file.header.provenance)


def _fold_adapter(
    model: Any, model_name: str, file: _FisherFile, all_diagonal: bool
) -> tuple[Any, dict[str, str]]:
    """Merge a PEFT model's adapter into its weights.

    Where an adapter adds to a weight, the sum has the same gradient as that weight, and so the same Fisher.

    Returns:
        The plain model, and a map from the names of its parameters to their names in the file.
    """
    stored_names = list(file.header.layout.shapes)
    parameters_before = dict(model.named_parameters())
    config = model.active_peft_config
    if config.is_prompt_learning:
        raise ArgumentError(
            f"{model_name} learns a prompt, which is no change of weights.\nMerge other models."
        )

    # The file may also be for a copy of the model that had its adapter folded in already.
    has_peft_names = any(name in parameters_before for name in stored_names)
    if has_peft_names:
        _check_covers_changed_weights(config, model_name, file, all_diagonal)

    folded = model.merge_and_unload()
    logger.info(f"The adapter {model_name} is merged as a change of its base model's weights.")
    if not has_peft_names:
        return folded, {name: name for name in stored_names}

    names_after = {id(parameter): name for name, parameter in folded.named_parameters()}
    renamed = {}
    for stored in stored_names:
        if stored not in parameters_before:
            renamed[stored] = stored
        elif name := names_after.get(id(parameters_before[stored])):  # the adapter's own weights are gone
            renamed[name] = stored
    return folded, renamed


def _check_covers_changed_weights(
    config: Any, model_name: str, file: _FisherFile, all_diagonal: bool
) -> None:
    """Refuse a PEFT model's Fisher that is not also the Fisher of the folded weights."""
    additive = config.peft_type in _ADDITIVE_ADAPTERS and not getattr(config, "use_dora", False)
    if not (additive and all_diagonal):
        raise ArgumentError(
            f"{file.path} does not give the Fisher of the weights that {model_name} changes.\n"
            "Fold that adapter in with PEFT's merge_and_unload(), save the model, and give it to the "
            "commands fisher and merge."
        )
    if not any(".base_layer." in name for name in file.header.layout.shapes):
        raise ArgumentError(
            f"{file.path} covers the factors of the adapter {model_name}, and averaging those can erase it.\n"
            f"Compute the Fisher of the weights that it changes: infometric fisher {model_name} DATA "
            "--params '*'."
        )


def _match_states(inputs: Sequence[_MergeInput], model_names: Sequence[str]) -> AlignedStateDicts:
    try:
        return AlignedStateDicts(
            [entry.model.state_dict() for entry in inputs], [entry.layout for entry in inputs]
        )
    except ShapeError as error:  # whose message calls the models by their indices
        numbered = ", ".join(f"{name} ({index})" for index, name in enumerate(model_names))
        error.add_note(ErrorLocation(numbered))
        raise


def _merge_into_first(
    states: AlignedStateDicts, inputs: Sequence[_MergeInput], weights: Sequence[float] | None, damping: float
) -> None:
    first_state = states.state_dicts[0]
    fishers = [entry.fisher for entry in inputs]
    records = [entry.provenance for entry in inputs]
    with torch.no_grad():
        for name, merged in merged_entries(states, fishers, records, weights, damping):
            if isinstance(merged, Tensor):
                first_state[name].copy_(merged)
            del merged  # before the next one is computed


def _log_remarks(models: Sequence[Any], first_name: str, states: AlignedStateDicts) -> None:
    """Log what the user may not expect of the merged model."""
    for remark in states.remarks():
        logger.info(remark)
    if any(model.config.id2label != models[0].config.id2label for model in models):
        logger.info(f"The models name their classes differently. The names of {first_name} are kept.")

    accounted_for = states.covered.keys() | states.mismatched.keys()
    averaged = [name for name, _ in models[0].named_parameters() if name not in accounted_for]
    if averaged:
        logger.info(
            f"{len(averaged)} parameters, such as {averaged[0]}, have no Fisher and get the plain average."
        )


def _save(folder: Path, model: Any, source: Pretrained, head: str) -> None:
    with atomic_write(folder, folder=True) as staging:
        with quiet_transformers():
            model.save_pretrained(staging)
        try:
            processor = source.image_processor() if head == "image-classification" else source.tokenizer()
            processor.save_pretrained(staging)
        except ModelError as error:
            logger.info(Phrase("The folder gets the model alone. {error}", error=error.phrase))
