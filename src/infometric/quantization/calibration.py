"""MODEL and DATA for ``infometric quantize``: where the file's tensors come from, and their Fisher."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import infometric as im
from infometric.cli.messages import say
from infometric.cli.scripts import names_script
from infometric.cli.workload import Workload, choose_device
from infometric.data.records import Record, counted
from infometric.hf.collators import TRUNCATED
from infometric.hf.placing import place
from infometric.model.roles import IGNORED
from infometric.quantization.matching import Finder, Match
from infometric.quantization.menu import Menu
from infometric.quantization.request import Request
from infometric.run.progress import progress_bar

_REPLICATES = 16
_BATCH = 512  # tokens
_READ = 4096  # examples at least, of which the sample is taken
_SCORED, _EXAMPLES = "scored tokens", "examples"


@dataclass(frozen=True)
class Calibration:
    """The Fisher, the tokens that were scored for it, and where each tensor is in it."""

    info: im.Metric
    tokens: int
    matches: dict[str, Match]


def calibrate(request: Request, menu: Menu) -> Calibration:
    """Compute the Fisher or read it. The model is freed on return."""
    if names_script(request.model):
        raise im.ArgumentError(f"{request.model} is a script.\nGive a Hugging Face model's name or folder.")
    device = choose_device(request.device)
    info = _saved(request.fisher) if request.fisher else None
    if info:
        request = _as_recorded(request, info)
    elif request.tokens and not request.max_examples:
        request = replace(request, max_examples=max(_READ, request.tokens // 8))
    sample = Sample(request)
    matches = _match(sample, request, menu)
    needed = list(dict.fromkeys(name for match in matches.values() for name in match.parameters))
    if info:
        _check_coverage(info, sample.subject.model, needed, request)
        return Calibration(info, _tokens_of(info, sample, request), matches)
    info = sample.fisher(needed, device)
    if request.save_fisher:
        info.save(request.save_fisher)
    return Calibration(info, sample.tokens, matches)


class Sample(Workload):
    """An even sample of DATA, and the model as its GGUF has it, on the CPU until `fisher` is called.

    The examples are sorted by length. That leaves little padding, and deals as many tokens to each replicate.

    Attributes:
        tokens: How many are scored.
        saved: The type that the weights may have been rounded to before they were converted.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._batches = request, list[list[Record]]()
        super().__init__(replace(request, checkpointing="off"), request.read_data(), torch.device("cpu"))
        model: Any = self.subject.model
        self.saved = torch.float16
        if hasattr(model, "peft_config"):
            bases = (own for name, own in model.named_parameters() if ".base_layer." in name)
            if all(own.equal(own.bfloat16().to(own)) for own in bases):  # PEFT merges in the base's type
                self.saved = torch.bfloat16
            self.subject = replace(self.subject, model=model.merge_and_unload().requires_grad_())
        examples = [(*_counted(self.subject.collate([own], Counter())), own) for own in self.data]
        share = (request.tokens or math.inf) / sum(length for length, _, _ in examples)
        self.count = min(len(examples), max(_REPLICATES, math.ceil(min(share, 1) * len(examples))))
        self._whole = self.count == len(examples)
        picked = [examples[n] for n in np.linspace(0, len(examples), self.count, endpoint=False, dtype=int)]
        self.tokens = sum(scored for _, scored, _ in picked)
        if not self.tokens:
            raise im.DataError(f"{request.data} has no token to predict.\nGive longer texts.")
        room = 0
        for length, _, record in sorted(picked, key=lambda own: -own[0]):
            if not room:
                self._batches.append([])
                room = request.batch_size if request.sized_batches else max(1, _BATCH // max(length, 1))
            self._batches[-1].append(record)
            room -= 1

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self.counts.clear()
        return (self.subject.collate(records, self.counts) for records in self._batches)

    def fisher(self, names: list[str], device: torch.device) -> im.Metric:
        """The margins of some parameters."""
        self._inputs = replace(self._request, params=tuple(names))
        self.settings |= {
            "device": place(self.subject, self._inputs, device, 1, self),
            _SCORED: str(self.tokens),
            _EXAMPLES: str(self.count),
        }
        self.settings["parameters"] = "those that are quantized"
        if not self._request.sized_batches:
            self.settings["batch size"] = f"about {_BATCH} tokens"
        how = "" if self._whole else ", evenly spaced; --tokens sets how many"
        say(f"Computing the Fisher on {self.tokens:,} tokens of {counted(self.count, 'example')}{how}.")
        options = {"estimator": im.Probe(1), "error": "population", "seed": self._request.seed}
        info = self.run(im.fisher, structure="margins", replicates=_REPLICATES, **options).to("cpu")
        for note in self.notes():
            say(note)
        if self._whole and self.counts[TRUNCATED]:
            say("--pack would use all of the text, in windows of that length.")
        info.provenance = replace(info.provenance.noting(*self.notes()), settings=self.settings)
        return info


def _counted(batch: Mapping[str, Tensor]) -> tuple[int, int]:
    """A batch's tokens, and those of them that are scored."""
    attended = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    scored = batch["labels"] != IGNORED if "labels" in batch else attended
    return int(attended.sum()), int(scored[:, 1:].sum())


def _match(sample: Sample, request: Request, menu: Menu) -> dict[str, Match]:
    """Refuse a file that holds other weights. Only a tensor whose type is fixed need not be found."""
    model: Any = sample.subject.model
    weights, head = menu.weights, model.get_output_embeddings()
    if "output.weight" in weights.tensors and head and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())  # the file's two copies are rounded apart
    say(f"Comparing {weights.path} with the model ...")
    finder, found = Finder(model.named_parameters(), sample.saved), {}
    with progress_bar(len(menu.sizes), None, "tensors") as advance:
        for name in menu.sizes:
            found[name] = finder.find(weights.tensors[name])
            advance()
    matches = {name: match for name, match in found.items() if match and match.parameters}
    strange = [name for name, match in found.items() if match is None]
    other = f"{weights.path} is not a conversion of {request.model}:"
    remedy = "Convert this very model, or give the one that the file was made of."
    if free := [name for name in strange if name not in menu.pinned or not matches]:
        if 2 * len(strange) < len(found):
            remedy += " If the converter has changed these tensors, fix their type with --tensor-type."
        cause = f"{len(strange)} of its {len(found)} tensors, such as {free[0]}, hold other values."
        raise im.ModelError(f"{other} {cause}\n{remedy}")
    if weights.blocks < (layers := getattr(model.config.get_text_config(), "num_hidden_layers", 0)):
        raise im.ModelError(f"{other} it has {counted(weights.blocks, 'layer')}, not {layers}.\n{remedy}")
    if strange:
        say(f"The predictions leave out {counted(len(strange), 'tensor')} that the model lacks.")
    return matches


def _saved(path: Path) -> im.Metric:
    info = im.load(path)
    record = info.provenance
    if record.kind != "Fisher" or record.estimator.startswith("Empirical"):
        what = "an energetic metric" if record.kind != "Fisher" else "the empirical Fisher"
        raise im.ArgumentError(f"{path} holds {what}, which does not predict a KL.\nLeave out --fisher.")
    if record.family != (family := repr(im.families.Categorical())):
        raise im.ArgumentError(f"{path} is the Fisher of {record.family}, not {family}.\nLeave out --fisher.")
    return info if record.scale == 1 else info / record.scale


def _as_recorded(request: Request, info: im.Metric) -> Request:
    """Read DATA as the file's command did, to count the same tokens."""
    settings = info.provenance.settings
    request = replace(request, tokens=None, max_examples=1 if _recorded_tokens(info) else info.examples)
    if "max length" not in settings:
        return request
    pack, all_tokens = "packed" in settings, settings.get("scored") == "all tokens"
    return replace(request, max_length=int(settings["max length"]), pack=pack, all_tokens=all_tokens)


def _check_coverage(info: im.Metric, model: nn.Module, needed: list[str], request: Request) -> None:
    for name in needed:
        if info.layout.shapes.get(name) != model.get_parameter(name).shape:
            raise im.ArgumentError(
                f"{request.fisher} has no Fisher for {name}: it is another model's, or covers only some "
                "parameters, or treats as tied a head that the GGUF stores apart.\n"
                "Leave out --fisher; --save-fisher writes a file that fits."
            )
    recorded = info.provenance.settings.get("model", request.model)
    if Path(recorded).resolve() != Path(request.model).resolve():
        say(f"Warning: {request.fisher} was computed for {recorded}. Is that {request.model}?")


def _recorded_tokens(info: im.Metric) -> int:
    """Zero if they are unknown. A pooled result keeps the settings of its first part alone."""
    settings = info.provenance.settings
    return (
        int(settings.get(_SCORED, 0)) if int(settings.get(_EXAMPLES, info.examples)) == info.examples else 0
    )


def _tokens_of(info: im.Metric, sample: Sample, request: Request) -> int:
    if recorded := _recorded_tokens(info):
        return recorded
    if sample.count != info.examples:
        raise im.DataError(
            f"{request.fisher} is a mean over {counted(info.examples, 'example')}, and {request.data} has "
            f"{sample.count:,}.\nGive the data that it was computed on, whose tokens are to be counted."
        )
    if Path(data := info.provenance.settings.get("data", request.data)).resolve() != request.data.resolve():
        say(f"Warning: {request.fisher} was computed on {data}. If {request.data} differs, the KL is wrong.")
    say(f"{request.fisher} is taken to be over the {sample.tokens:,} scored tokens of these examples.")
    return sample.tokens
