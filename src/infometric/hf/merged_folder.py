"""Write a merged model as a folder that has everything which the first model's has."""

import filecmp
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from infometric.applications.merging import plain_average
from infometric.core.layout import abridge
from infometric.hf.pretrained import Pretrained, quiet_transformers
from infometric.hf.saved_model import SavedModel, metadata_of, open_weights, save_weights
from infometric.hf.ties import has_broken_ties
from infometric.metric.lazy_tensors import LazyTensors

logger = logging.getLogger(__name__)

_PICKLES = (".bin", ".pt", ".pth")


class MergedFolder:
    """Merges what the models' folders hold besides the loaded tensors. Make it before those are changed.

    Args:
        undo: Closes the files.
        sources: The models' names.
        models: The loaded models, with any adapters folded in. The first is to become the merged one.
        weights: Each model's weight; None for equal weights.
    """

    def __init__(
        self,
        undo: ExitStack,
        sources: Sequence[Pretrained],
        models: Sequence[Any],
        weights: Sequence[float] | None,
    ) -> None:
        self._undo = undo
        self._source = sources[0]
        self._model = models[0]
        self._weights = weights
        self._saved = [SavedModel(undo, source) for source in sources]
        self._unloaded = [saved.unloaded(model) for saved, model in zip(self._saved, models, strict=True)]
        self._unmerged: list[str] = []
        for saved, model in zip(self._saved, models, strict=True):
            saved.restore_precision(model)

    def write(self, folder: Path) -> None:
        """Write the first model as it is now, and all else."""
        first = self._saved[0]
        loaded = first.stored_layout(self._model)
        is_untied = has_broken_ties(self._model)
        if not is_untied:  # so a tied weight needs only the names that it was stored under
            stored = {id(tensor) for key, tensor in loaded.items() if key in first}
            loaded = {
                key: tensor for key, tensor in loaded.items() if key in first or id(tensor) not in stored
            }

        unloaded = self._unloaded_tensors(loaded)
        tensors = LazyTensors(
            dict.fromkeys([*loaded, *unloaded]),
            lambda key: loaded[key] if key in loaded else self._average(key, unloaded[key]),
        )
        first.write_weights(folder, tensors)
        for name, path in first.side_files.items():
            self._write_side_file(name, path, folder / name)
        if is_untied or self._source.adapter:
            self._write_config(folder, is_untied)

        if is_untied:
            logger.info("The head is saved apart from the embedding, as they differ in one of the models.")
        if unloaded:
            logger.info(f"Not loaded by transformers, and so without a Fisher: {abridge(list(unloaded))}.")
        if self._unmerged:
            logger.info(
                f"From one model alone, as the others lack them or differ: {abridge(self._unmerged)}."
            )
        if copies := [name for name in first.other_copies if not name.startswith("adapter_")]:
            logger.info(f"Left out, as they belong to the weights before the merge: {abridge(copies)}.")

    def _unloaded_tensors(self, loaded: Mapping[str, Tensor]) -> dict[str, list[Tensor | None]]:
        """Each tensor that some model's files have and ``loaded`` lacks, in each model."""
        prefix = f"{self._model.base_model_prefix}."  # which some files have, and others not
        taken = {key.removeprefix(prefix) for key in loaded}
        keys: dict[str, str] = {}
        found: dict[str, list[Tensor | None]] = {}
        for index, unloaded in enumerate(self._unloaded):
            for key, shard in unloaded.items():
                if index == 0:
                    keys[key.removeprefix(prefix)] = key
                elif key.removeprefix(prefix) in taken:
                    continue
                name = key if key in found else keys.setdefault(key.removeprefix(prefix), key)
                found.setdefault(name, [None] * len(self._saved))[index] = shard[key]
        return found

    def _average(self, name: str, tensors: Sequence[Tensor | None]) -> Tensor:
        """The plain average of a tensor, or else its value in the first model that has it."""
        present = [tensor for tensor in tensors if tensor is not None]
        first = present[0]
        if len(present) < len(tensors) or any(tensor.shape != first.shape for tensor in present):
            self._unmerged.append(name)
            return first
        return plain_average(present, self._weights) if first.is_floating_point() else first

    def _write_side_file(self, name: str, path: Path, target: Path) -> None:
        """Average a file of further weights, such as a projection's, and copy any other file."""
        others = [saved.side_files.get(name) for saved in self._saved[1:]]
        metadata = metadata_of(path) if path.suffix == ".safetensors" else None
        if metadata is not None:
            files = [open_weights(self._undo, file) if file else {} for file in (path, *others)]
            merged = {key: self._average(key, [file.get(key) for file in files]) for key in files[0]}
            save_weights(merged, target, metadata or None)
            return

        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
        may_hold_weights = path.suffix in _PICKLES and name != "training_args.bin"
        if may_hold_weights and not all(
            other and filecmp.cmp(path, other, shallow=False) for other in others
        ):
            self._unmerged.append(name)

    def _write_config(self, folder: Path, is_untied: bool) -> None:
        """Write the config with what has changed: an adapter's head or vocabulary, or the ties."""
        with quiet_transformers() as transformers:
            stored = transformers.AutoConfig.from_pretrained(
                self._saved[0].folder, trust_remote_code=self._source.trust_remote_code
            )
            config = self._model.config
            if (
                type(config) is not type(stored) and self._model.can_generate()
            ):  # only its text part was loaded
                stored.get_text_config().vocab_size = config.vocab_size
                config = stored
            else:
                config.architectures = [type(self._model).__name__]

            # T5 reads this option as another one, and keeps stored weights apart without it.
            can_untie = not type(config)(tie_word_embeddings=False).to_dict().get("tie_word_embeddings")
            if is_untied and can_untie:
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            config.save_pretrained(folder)
