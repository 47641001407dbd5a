"""Merge saved Hugging Face models by their saved Fisher information, into a new folder.

This is the work of ``infometric merge``. The arithmetic is that of `infometric.merge`, but the result is
written into the first model in place, and diagonal Fishers are read from their files a tensor at a time.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from infometric.applications.merging import ENTRYWISE, merged_entries
from infometric.applications.pairing import length_remarks, require_own_weights
from infometric.applications.states import AlignedStateDicts
from infometric.core.errors import ArgumentError, ErrorLocation, ShapeError
from infometric.core.fingerprint import fingerprint_of
from infometric.core.layout import Layout, abridge, matching_names
from infometric.core.provenance import Provenance
from infometric.core.tensor_files import TensorFile, open_tensors
from infometric.core.wording import Phrase
from infometric.hf.merged_folder import MergedFolder
from infometric.hf.pretrained import Pretrained
from infometric.hf.ties import fold_adapter, slot_of, untie_unless_all_tie
from infometric.hf.vocabularies import conflicts
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import load
from infometric.metric.file_format import MetricFile
from infometric.metric.lazy_tensors import LazyTensors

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
    """A model without adapters, and the file of its Fisher information.

    Attributes:
        stored_names: The file's name for each weight that it covers, by the weight's module and attribute.
            Each use of a tied weight has the Fisher of the whole, also if it is untied for the merge.
        unknown: The names in the file that the model lacks.
    """

    model: Any
    file: _FisherFile
    stored_names: Mapping[tuple[nn.Module, str], str]
    unknown: Sequence[str]

    def select(
        self, params: Sequence[str], all_diagonal: bool
    ) -> tuple[Layout, Metric | Mapping[str, Tensor]]:
        """The part of the Fisher that ``params`` names, under the model's present names."""
        slots = {name: slot_of(self.model, name) for name, _ in self.model.named_parameters()}
        stored = {name: self.stored_names[slot] for name, slot in slots.items() if slot in self.stored_names}
        if not all_diagonal:  # whose blocks cannot be renamed
            stored = {name: name for name in stored.values()}
        stored |= {name: name for name in self.unknown}

        selected = {name for pattern in params or ["*"] for name in matching_names(pattern, stored)}
        stored = {name: key for name, key in stored.items() if name in selected}
        header = self.file.header
        layout = replace(
            header.layout, shapes={name: header.layout.shapes[key] for name, key in stored.items()}
        )

        if not all_diagonal:
            return layout, load(self.file.path).select(list(stored))
        diagonal = self.file.tensors if header.structure == "diagonal" else load(self.file.path).diagonal()
        return layout, LazyTensors(stored, lambda name: diagonal[stored[name]])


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
    check_fingerprints: bool = True,
) -> None:
    """Merge the models, and save the result with all else that the first one's folder has.

    Args:
        folder: An empty folder to write into.
        model_names: Names or folders of models, or of PEFT adapters.
        fisher_paths: For each model, the file of its Fisher information.
        weights: Each model's weight; None for equal weights.
        damping: Added to the information, which pulls towards the plain average.
        head: The models' task, one of `options.HEADS`. By default it comes from each config.
        trust_remote_code: Whether to run the Python code that comes with a model.
        params: Glob patterns of the parameters whose Fisher is used. By default, all that the files cover.
        check_fingerprints: Whether to refuse a file that was computed for other weights.
    """
    with ExitStack() as open_files:
        files = []
        for path in fisher_paths:
            tensors = open_files.enter_context(open_tensors(path))
            files.append(_FisherFile(path, tensors, MetricFile.read_header(path, tensors)))
        all_diagonal = all(file.header.structure in ENTRYWISE for file in files)
        if check_fingerprints:
            _check_names_of_old_files(model_names, files)

        sources = [Pretrained(name, trust_remote_code) for name in model_names]
        inputs = [
            _load_input(source, head, file, all_diagonal, check_fingerprints)
            for source, file in zip(sources, files, strict=True)
        ]
        models = [entry.model for entry in inputs]
        output = MergedFolder(open_files, sources, models, weights)
        untie_unless_all_tie(models)

        selections = [entry.select(params, all_diagonal) for entry in inputs]
        states = _match_states(models, [layout for layout, _ in selections], model_names)
        _set_aside_conflicts(states, sources, models)
        records = [file.header.provenance for file in files]
        _merge_into_first(states, [fisher for _, fisher in selections], records, weights, damping)
        _log_remarks(models[0], states, records)
        output.write(folder)


def _check_names_of_old_files(model_names: Sequence[str], files: Sequence[_FisherFile]) -> None:
    """Refuse a file without a fingerprint that names one of the other models."""
    paths = {Path(name).resolve() for name in model_names}
    for name, file in zip(model_names, files, strict=True):
        record = file.header.provenance
        computed_for = record.settings.get("model", name)
        if not record.fingerprint and Path(computed_for).resolve() in paths - {Path(name).resolve()}:
            raise ArgumentError(
                f"{file.path} was computed for {computed_for}, not {name}.\n"
                "Put each file after its own model."
            )


def _load_input(
    source: Pretrained, head: str | None, file: _FisherFile, all_diagonal: bool, check_fingerprint: bool
) -> _MergeInput:
    """Load a model, check that the Fisher is its own, and fold its adapter in, if it has one.

    Where an adapter adds to a weight, the sum has the same gradient as that weight, and so the same Fisher.
    """
    model, _ = source.model(head, dtype="auto")
    _refuse_unmergeable(model, source)

    def fold() -> Any:
        logger.info(f"The adapter {source.name} is merged as a change of its base model's weights.")
        return fold_adapter(model)

    # An adapter's file may also be for a copy of the model that had it folded in already.
    is_of_adapter = bool(source.adapter and file.header.layout.shapes.keys() & dict(model.named_parameters()))
    if is_of_adapter:
        _check_covers_changed_weights(model, source.name, file, all_diagonal)
    elif source.adapter:
        model = fold()

    parameters = dict(model.named_parameters(remove_duplicate=False))
    if check_fingerprint:
        require_own_weights(file.header.provenance, fingerprint_of(parameters), file.path, source.name)

    in_file = {id(parameters[name]): name for name in file.header.layout.shapes if name in parameters}
    stored_names = {
        slot_of(model, name): in_file[id(weight)]
        for name, weight in parameters.items()
        if id(weight) in in_file
    }
    unknown = [name for name in file.header.layout.shapes if name not in parameters]
    return _MergeInput(fold() if is_of_adapter else model, file, stored_names, unknown)


def _refuse_unmergeable(model: Any, source: Pretrained) -> None:
    if getattr(model.config, "quantization_config", None):
        raise ArgumentError(
            f"{source.name} is quantized, and its codes cannot be averaged.\n"
            "Merge the models as they were before, and quantize the result."
        )
    if source.adapter and source.adapter.config.is_prompt_learning:
        raise ArgumentError(
            f"{source.name} learns a prompt, which is no change of weights.\nMerge other models."
        )
    if not source.adapter and hasattr(model, "peft_config"):
        raise ArgumentError(
            f"{source.name} has both a whole model and an adapter.\nMove the adapter to a folder of its own."
        )


def _check_covers_changed_weights(model: Any, model_name: str, file: _FisherFile, all_diagonal: bool) -> None:
    """Refuse a PEFT model's Fisher that is not also the Fisher of the folded weights."""
    config = model.active_peft_config
    additive = config.peft_type in _ADDITIVE_ADAPTERS and not getattr(config, "use_dora", False)
    if not (additive and all_diagonal):
        raise ArgumentError(
            f"{file.path} does not give the Fisher of the weights that {model_name} changes.\n"
            "Fold that adapter in with PEFT's merge_and_unload(), save the model, and give it to the "
            "commands fisher and merge."
        )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    covered = {id(weight) for name, weight in parameters.items() if name in file.header.layout.shapes}
    if not any(".base_layer." in name and id(weight) in covered for name, weight in parameters.items()):
        raise ArgumentError(
            f"{file.path} covers the factors of the adapter {model_name}, and averaging those can erase it.\n"
            f"Compute the Fisher of the weights that it changes: infometric fisher {model_name} DATA "
            "--params '*'."
        )


def _match_states(
    models: Sequence[Any], layouts: Sequence[Layout], names: Sequence[str]
) -> AlignedStateDicts:
    try:
        return AlignedStateDicts([model.state_dict() for model in models], layouts)
    except ShapeError as error:  # whose message calls the models by their indices
        numbered = ", ".join(f"{name} ({index})" for index, name in enumerate(names))
        error.add_note(ErrorLocation(numbered))
        raise


def _set_aside_conflicts(
    states: AlignedStateDicts, sources: Sequence[Pretrained], models: Sequence[Any]
) -> None:
    """Keep the first model's weights where a row means different things; refuse if they are to be merged."""
    for cause, remedy, names in conflicts(sources, models):
        if covered := [name for name in names if name in states.covered]:
            raise ArgumentError(
                f"{cause} So the rows of {abridge(covered)} cannot be merged.",
                remedy=Phrase(
                    "{remedy} Or keep the first model's, by leaving them out with {select}.", remedy=remedy
                ),
            )
        states.mismatched |= dict.fromkeys(names)


def _merge_into_first(
    states: AlignedStateDicts,
    fishers: Sequence[Metric | Mapping[str, Tensor]],
    records: Sequence[Provenance],
    weights: Sequence[float] | None,
    damping: float,
) -> None:
    first_state = states.state_dicts[0]
    with torch.no_grad():
        for name, merged in merged_entries(states, fishers, records, weights, damping):
            if isinstance(merged, Tensor):
                first_state[name].copy_(merged)
            del merged  # before the next one is computed


def _log_remarks(model: Any, states: AlignedStateDicts, records: Sequence[Provenance]) -> None:
    """Log what the user may not expect of the merged model."""
    for remark in [*states.remarks(), *length_remarks(records)]:
        logger.info(remark)
    if not any(record.positions for record in records):
        logger.info("No file has a count of its tokens, so a model whose examples were longer has more say.")

    accounted_for = states.covered.keys() | states.mismatched.keys()
    averaged = [name for name, _ in model.named_parameters() if name not in accounted_for]
    if averaged:
        logger.info(
            f"{len(averaged)} parameters, such as {averaged[0]}, have no Fisher and get the plain average."
        )
