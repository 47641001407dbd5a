"""Load the model and the calibration data, and get the Fisher information of the weights to be quantized.

The Fisher's *margins* price each type: for each weight matrix, the sums of the Fisher's diagonal along its
rows and along its columns. They are also kept for 16 disjoint groups of examples (*replicates*), which the
bootstrap resamples. The Kronecker factors for error feedback come later, a group of layers at a time.
"""

import copy
import logging
import math
import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric import __version__
from infometric.accumulate.margins import RANK_ONE_NOTE
from infometric.api import fisher
from infometric.core.errors import ModelError
from infometric.core.wording import Option, Phrase
from infometric.data.records import format_count
from infometric.estimators.probe import Probe
from infometric.hf.loading import load_workload
from infometric.hf.options import DataOptions
from infometric.hf.placement import choose_device, place
from infometric.hf.ties import fold_adapter
from infometric.metric.base import Metric, uncertainty_of
from infometric.metric.block_diagonal import load
from infometric.metric.margins import RowsAndColumns, as_stack
from infometric.model.eval_context import unwrap
from infometric.quantization.calibration_data import CalibrationBatches, pool_size
from infometric.quantization.factor_steps import FactorSteps
from infometric.quantization.factors import BUDGET, plan_factors
from infometric.quantization.measurement import Comparison, QuantizedWeights, measure_kl
from infometric.quantization.request import TOKENS_PER_BATCH, QuantizeRequest
from infometric.quantization.resuming import SavedSteps, folder_for_steps
from infometric.quantization.saved_fisher import SavedFisher
from infometric.run.weights.offloading import OffloadedWeights
from infometric.run.weights.on_demand import weights_on_demand

logger = logging.getLogger(__name__)

_REPLICATES = 16
_MIN_GROUPS = 8  # of examples; with fewer, the bootstrap says little
_BOOTSTRAP_SAMPLES = 32
_ROUNDING = torch.finfo(torch.float32).eps ** 2  # of the trace; some kernels leave that of a zero gradient
_FEW_TOKENS = 1024  # held out; fewer may lack any of the rare tokens that have most of the KL


@dataclass(frozen=True)
class Calibration:
    """The Fisher information on the calibration data.

    Attributes:
        info: The Fisher, which is a mean over examples.
        tokens: The number of tokens that were scored for it, that is, whose prediction it covers.
        data_name: The data's path, or a word for data in memory.
        factor_steps: Computes the Kronecker factors for whatever needs them. It is None if there is to be
            no error feedback and no measurement.
        notes: The Fisher's notes, and one on why there is no error feedback.
    """

    info: Metric
    tokens: int
    data_name: str
    factor_steps: FactorSteps | None
    notes: tuple[str, ...]

    @property
    def groups(self) -> int:
        """The number of the Fisher's replicates that have examples."""
        return uncertainty_of(self.info).nonempty_groups

    @property
    def bootstrap_samples(self) -> int:
        """How many bootstrap samples to draw: none if there are too few groups to resample."""
        return _BOOTSTRAP_SAMPLES if self.groups >= _MIN_GROUPS else 0

    def count_unreached(self, sums: Tensor) -> int:
        """How many matrices with these row or column ``sums`` have a Fisher of zero, but for rounding."""
        return int((sums.sum(1) <= _ROUNDING * self._trace).sum())

    @cached_property
    def _trace(self) -> float:
        return float(self.info.trace())

    def margins(self, parameters: Sequence[str], *, bootstrap: bool) -> dict[str, RowsAndColumns]:
        """Each parameter's margins: ``(samples, matrices, rows)`` and ``(samples, matrices, columns)``.

        Sample 0 is the Fisher itself. With ``bootstrap``, the `bootstrap_samples` follow. Each of those draws
        the same groups for every parameter, so memory can be saved by asking for a few parameters at a time.
        ``matrices`` is 1, except for a parameter that stacks the experts of a mixture.
        """
        info = self.info.select(parameters)
        samples = [info.margins()]
        if bootstrap:
            samples += [info.resample(seed).margins() for seed in range(self.bootstrap_samples)]

        def stack(name: str, axis: int) -> Tensor:
            matrices, _, _ = as_stack(name, info.layout.shapes[name])
            sums = [sample[name][axis].view(matrices, -1) for sample in samples]
            return torch.stack(sums).double().clamp_min(0)

        return {name: (stack(name, axis=0), stack(name, axis=1)) for name in parameters}


class Calibrator:
    """Holds the model and the data, for the Fisher and for measuring the KL.

    Attributes:
        model: The model, with any adapter merged in. If it was loaded here, by name, it is on the CPU until
            `calibrate` is called.
        rounded_to: The coarsest dtype that the weights may have passed through on their way into the GGUF
            file. It sets the tolerance for comparing that file with the model.
    """

    def __init__(self, request: QuantizeRequest) -> None:
        self._request = request
        self._device = choose_device(request.model.device)
        self._saved = None if request.fisher is None else SavedFisher(request.fisher)

        data_options = self._data_options()
        workload = load_workload(request.model, data_options, data_options.open())
        workload = replace(workload, model=unwrap(workload.model))
        _check_weights_in_memory(workload.model, request.model.name)
        self.rounded_to = torch.float16
        if hasattr(workload.model, "peft_config"):
            if _has_bfloat16_base(workload.model):  # PEFT merges in the dtype of the base model
                self.rounded_to = torch.bfloat16
            merged = _merge_adapter(workload.model, request.model.name, in_place=not request.model.is_loaded)
            workload = replace(workload, model=merged)
        self._workload = workload
        self.model = workload.model

        token_budget = request.token_budget if self._saved is None else None
        will_measure = self._saved is None and not request.files_only
        self._batches = CalibrationBatches(
            workload.data,
            token_budget,
            min_examples=_REPLICATES,
            batch_size=request.batch_size,
            hold_out=np.random.default_rng(request.seed) if will_measure else None,
        )

    @contextmanager
    def calibrate(self, parameters: Sequence[str]) -> Iterator[Calibration]:
        """Compute the Fisher of these parameters, or check that the saved one has them.

        Do the rest of the work inside the context. If that is killed, the same call will resume it.
        """
        request = self._request
        data_name = str(self._workload.data.records.reader.path)
        if self._saved is not None:
            self._saved.check_covers(self.model, request.model.name, parameters)
            tokens = self._saved.count_tokens(self._batches, data_name)
            yield Calibration(self._saved.info, tokens, data_name, None, self._notes(self._saved.info))
            return

        with ExitStack() as stack:
            folder = stack.enter_context(folder_for_steps(next(iter(request.files.values()))))
            if self._device.type == "cuda" and not request.model.is_loaded:
                stack.enter_context(torch.cuda.device(self._device))
            saved = SavedSteps(folder, self._identity(parameters))
            info = self._compute_fisher(parameters, saved)

            steps = None
            if self._batches.held_out:
                steps = FactorSteps(self.model, self._batches.folds(), saved, request.seed, request.progress)
            yield Calibration(info, self._batches.tokens, data_name, steps, self._notes(info))

    def compare(self, with_feedback: QuantizedWeights, plain: QuantizedWeights) -> Comparison:
        """Measure the KL of the two ways to round, on the held-out examples."""
        logger.info("Measuring the KL on held-out examples ...")
        batches = self._batches
        fitted = list(batches) if batches.held_out_tokens < _FEW_TOKENS else []
        variants = [with_feedback, plain]
        return Comparison(*measure_kl(self.model, batches.held_out, variants, self._request.progress, fitted))

    def weight(self, name: str) -> Tensor:
        """A parameter's values, which are on the CPU if `calibrate` has had to offload them."""
        if not self.model.get_parameter(name).is_meta:
            return self.model.get_parameter(name).detach()
        with weights_on_demand(self.model) as offloaded:
            assert isinstance(offloaded, OffloadedWeights)
            wanted = self.model.get_parameter(name)
            return next(values for placeholder, values in offloaded.stored_weights() if placeholder is wanted)

    def _identity(self, parameters: Sequence[str]) -> list[object]:
        """All that the Fisher depends on."""
        model = self.model
        values = [dict(model.named_parameters()), dict(model.named_buffers()), list(self._batches)]
        settings = [__version__, self._workload.definition, list(parameters), self._request.seed]
        return [*values, *settings]

    def _notes(self, info: Metric) -> tuple[str, ...]:
        notes = tuple(note for note in info.notes if note != RANK_ONE_NOTE)  # which is about using a Metric
        if self._batches.held_out:
            return notes
        if self._request.files_only:
            cause = Phrase("{option} leaves the rounding to llama-quantize", option=Option("files_only"))
        elif self._saved is not None:
            cause = Phrase("With {option} the model is not run on the data", option=Option("fisher"))
        else:
            cause = Phrase(
                "The data has no second example to hold out (give more text; {pack} splits a long one)",
                pack=Option("pack", True),
            )
        note = Phrase(
            "{cause}, so there is no error feedback, which lowers the KL, and no measured KL.", cause=cause
        )
        logger.info(note)
        return (*notes, self._request.vocabulary.spell(note))

    def _data_options(self) -> DataOptions:
        """The user's options, limited to the examples that are needed."""
        request = self._request
        if self._saved is not None:
            return self._saved.data_options(request.data)
        if request.token_budget is None or request.data.max_examples or _has_known_end(request.data.data):
            return request.data
        max_examples = pool_size(request.token_budget)
        logger.info(
            Phrase(
                "The data is a stream, so only its first {count} examples are read; {option} sets how many.",
                count=f"{max_examples:,}",
                option=Option("max_examples"),
            )
        )
        return replace(request.data, max_examples=max_examples)

    def _compute_fisher(self, parameters: Sequence[str], saved: SavedSteps) -> Metric:
        request = self._request
        batches = self._batches
        workload = replace(self._workload, model_options=replace(request.model, params=parameters))
        if not request.model.is_loaded:
            _forget_broken_ties(self.model)
        placement = place(workload, batches, self._device, sum_bytes=self._factor_bytes(parameters))
        if saved.has("Fisher"):
            logger.info(f"Resuming with the Fisher in {saved.folder}.")
            return load(saved.path("Fisher"))

        self._log_sample()
        info = workload.run(
            fisher,
            batches,
            structure="margins",
            estimator=Probe(passes=1),
            error="population",  # the error bars include the noise from having only these examples
            replicates=_REPLICATES,
            seed=request.seed,
            progress=request.progress,
        ).to("cpu")

        notes = batches.counts.notes(workload.data.preprocessing.max_length)
        for note in notes:
            logger.info(note)
        if batches.has_all_examples and batches.counts.truncated:
            pack = Option("pack", True)
            logger.info(Phrase("{pack} would use all of the text, in windows of that length.", pack=pack))

        settings = workload.settings(placement)
        settings["parameters"] = "those that are quantized"
        settings["batch size"] = str(request.batch_size or f"about {TOKENS_PER_BATCH} tokens")
        provenance = info.provenance.noting(*map(request.vocabulary.spell, notes))
        info.provenance = replace(provenance, settings=settings)
        info.save(saved.new_file("Fisher"), overwrite=True)
        return info

    def _factor_bytes(self, parameters: Sequence[str]) -> float:
        """The memory that the Kronecker factors will take at once, for each element of the parameters."""
        if not self._batches.held_out:
            return 0
        plans = plan_factors(self.model, parameters).values()
        elements = sum(math.prod(plan.shape) for plan in plans)
        return min(BUDGET, sum(plan.bytes for plan in plans)) / elements

    def _log_sample(self) -> None:
        batches = self._batches
        examples = format_count(batches.examples, "example")
        line = f"Computing the Fisher on {batches.tokens:,} tokens of {examples}"
        if batches.has_all_examples:
            logger.info(f"{line}.")
        else:
            logger.info(
                Phrase("{line}, evenly spaced; {tokens} sets how many.", line=line, tokens=Option("tokens"))
            )


def _has_known_end(data: Any) -> bool:
    """Whether the data can be read whole. An iterator may be endless, and a data set on the Hub enormous."""
    if isinstance(data, str | os.PathLike):
        return os.path.exists(data)
    return isinstance(data, Sized)


def _check_weights_in_memory(model: nn.Module, model_name: str) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(
                f"{model_name} has no values for {name}: it is offloaded, or on the meta device.\n"
                "Give the model's name or folder in place of the loaded model."
            )


def _forget_broken_ties(model: nn.Module) -> None:
    """Strike the ties that have been undone from those that a model declares. Offloading would redo them."""
    for module in model.modules():
        weights = dict(module.named_parameters(remove_duplicate=False))
        declared = vars(module).get("all_tied_weights_keys") or {}
        for name, original in list(declared.items()):
            if weights.get(name) is not weights.get(original):
                del declared[name]


def _has_bfloat16_base(model: nn.Module) -> bool:
    """Whether all weights beneath a PEFT adapter are exact in bfloat16, and so were probably saved in it."""
    for name, parameter in model.named_parameters():
        if ".base_layer." in name and not parameter.equal(parameter.bfloat16().to(parameter)):
            return False
    return True


def _merge_adapter(model: Any, model_name: str, *, in_place: bool) -> nn.Module:
    """The base of a PEFT model, with the adapter's update added to its weights."""
    if not hasattr(model, "merge_and_unload"):
        raise ModelError(
            f"The adapter of {model_name} cannot be merged into the weights.\n"
            "Give the folder of an adapter such as LoRA, or a peft.PeftModel that has one."
        )
    if not in_place:
        model = copy.deepcopy(model)
    merged: nn.Module = fold_adapter(model)
    return merged.requires_grad_()
