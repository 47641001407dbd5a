"""What each type would cost each tensor, from the quantizer's own rounding of a sample of its rows.

A change ``D`` of a matrix whose Fisher has margins ``r`` and ``c`` costs a KL of ``r^T D^2 c / (2 sum r)``
(Thomas et al., appendix A, for rounding errors that are uncorrelated). Rows are rounded independently, so a
sample that favours the costly ones gives that sum for a small part of the work and of the disk.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import infometric as im
from infometric.metric.margins import Pair, as_stack
from infometric.quantization.calibration import Calibration
from infometric.quantization.files import Stored, bits_of, decode, rows_of, write_imatrix, write_sample
from infometric.quantization.matching import Match
from infometric.quantization.menu import Menu
from infometric.quantization.tool import Quantizer
from infometric.run.progress import progress_bar

Costs = NDArray[np.float64]  # the KL per token: as measured, and then under each resampling of the data

RESAMPLES = 32

_SHARE = 32  # one row in so many is tried
_WEIGHTS = 2**18  # of a tensor, at least
_ROWS = 8  # of a matrix, at least
_FLOOR = 0.01  # of the median importance, so that no column is given up for want of data


@dataclass(frozen=True)
class Trial:
    """A tensor in a type, rounded with or without the importance matrix."""

    name: str
    kind: str
    weighted: bool = True


def in_preset(menu: Menu, preset: str) -> Iterator[Trial]:
    """How a preset rounds. llama-imatrix covers the blocks, but not the embedding or the head."""
    for name, kind in menu.presets[preset].items():
        yield Trial(name, kind, name.startswith("blk.") or name in menu.pinned)


def scratch_size(menu: Menu, presets: list[str]) -> int:
    """The most bytes on the disk during the trials."""
    size, samples = 0.0, defaultdict[str, float](float)
    for trial in _wanted(menu, presets):
        tensor = menu.weights.tensors[trial.name]
        count = tensor.shape[0] * _sample_size(tensor) * tensor.shape[2]
        size += count * bits_of(trial.kind) / 8
        samples[trial.kind] += count * bits_of(tensor.kind) / 8
    columns = sum(own.shape[0] * own.shape[2] for own in menu.weights.tensors.values())
    return math.ceil(size + max(samples.values(), default=0) + 8 * columns)


class Trials:
    """The importance matrix, and the rows that stand for each tensor.

    Attributes:
        importance: Each column's margin over the mean of them, ``(matrices, columns)`` for each tensor.
        unreached: How many matrices, such as experts, have no information at all.
    """

    def __init__(self, menu: Menu, calibration: Calibration, seed: int) -> None:
        self._menu, self._calibration = menu, calibration
        self._samples: dict[str, tuple[NDArray[np.intp], Tensor]] = {}
        self.importance: dict[str, Tensor] = {}
        self.unreached = 0
        random = np.random.default_rng(seed)
        for name in menu.sizes:
            tensor = menu.weights.tensors[name]
            if (match := calibration.matches.get(name)) is None:
                self.importance[name] = torch.ones(tensor.shape[::2])
                continue
            rows, columns = (side[0] for side in self._margins(match, resamples=0))
            self.importance[name] = _importance(columns)
            self.unreached += int((rows.sum(1) == 0).sum())
            self._samples[name] = _sample(rows * match.norms.square(), _sample_size(tensor), random)

    def run(self, quantizer: Quantizer, presets: list[str], resamples: int) -> dict[Trial, Costs]:
        """The costs of the menu's options, and of the presets'. Any that is missing is zero."""
        by_kind, by_name = defaultdict[str, dict[str, Trial]](dict), defaultdict[str, list[Trial]](list)
        wanted = [trial for trial in _wanted(self._menu, presets) if trial.name in self._samples]
        for number, trial in enumerate(wanted):
            by_kind[trial.kind][f"{number}.weight"] = trial
            by_name[trial.name].append(trial)
        rounded: dict[Trial, NDArray[np.uint8]] = {}
        with progress_bar(len(wanted), True, "trials") as advance:
            for kind, trials in by_kind.items():
                path, options = self._prepare(quantizer.folder, trials), ("--tensor-type", f".={kind}")
                result = quantizer.folder / f"{kind}.gguf"
                quantizer.write(path, result, "--imatrix", "columns.gguf", *options, advance=advance)
                rounded |= {
                    trials[own.name]: own.data.view(np.uint8) for own in gguf.GGUFReader(result).tensors
                }
        costs: dict[Trial, Costs] = {}
        with progress_bar(len(by_name), None, "tensors") as advance:
            for name, own in by_name.items():
                costs |= self._costs(name, {trial: rounded.pop(trial) for trial in own}, resamples)
                advance()
        return costs

    def _prepare(self, folder: Path, trials: Mapping[str, Trial]) -> Path:
        tensors, path = self._menu.weights.tensors, folder / "sample.gguf"
        write_sample(path, {key: (tensors[t.name], self._samples[t.name][0]) for key, t in trials.items()})
        columns = {key: self.importance[trial.name] for key, trial in trials.items() if trial.weighted}
        write_imatrix(folder / "columns.gguf", columns or {"none": torch.ones(1, 1)})
        return path

    def _costs(
        self, name: str, rounded: Mapping[Trial, NDArray[np.uint8]], resamples: int
    ) -> dict[Trial, Costs]:
        tensor, (picks, multiples) = self._menu.weights.tensors[name], self._samples[name]
        rows, columns = self._margins(self._calibration.matches[name], resamples)
        shares = (columns / columns.sum(2, keepdim=True)).nan_to_num_(0).float()
        rows = rows[:, torch.arange(len(picks))[:, None], picks] * multiples
        scale = self._calibration.info.examples / self._calibration.tokens / 2
        exact, costs = decode(rows_of(tensor, picks), tensor.kind), {}
        for trial, raw in rounded.items():
            squares = decode(raw, trial.kind).view(exact.shape).sub_(exact).square_()
            costs[trial] = (scale * rows * torch.einsum("mrc,dmc->dmr", squares, shares)).sum((1, 2)).numpy()
        return costs

    def _margins(self, match: Match, resamples: int) -> Pair:
        """A seed resamples every parameter alike, so one tensor's can be made at a time."""
        info: im.Metric = self._calibration.info.select(match.parameters)
        draws = [info.margins(), *(info.resample(seed).margins() for seed in range(resamples))]

        def stacked(name: str, axis: int) -> Tensor:
            matrices = as_stack(name, info.layout.shapes[name])[0]
            return torch.stack([own[name][axis].view(matrices, -1) for own in draws]).double().clamp_min(0)

        return match.arrange({name: (stacked(name, 0), stacked(name, 1)) for name in match.parameters})


def _wanted(menu: Menu, presets: list[str]) -> list[Trial]:
    trials = [Trial(name, kind) for name, kinds in menu.sizes.items() for kind in kinds]
    trials += [trial for preset in presets for trial in in_preset(menu, preset)]
    return [trial for trial in dict.fromkeys(trials) if trial.kind != menu.weights.tensors[trial.name].kind]


def _importance(columns: Tensor) -> Tensor:
    typical = columns.where(columns > 0, math.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    floored = columns.maximum(_FLOOR * typical)
    return (floored / floored.mean(1, keepdim=True)).float()


def _sample_size(tensor: Stored) -> int:
    matrices, rows, columns = tensor.shape
    return min(rows, max(_ROWS, rows // _SHARE, _WEIGHTS // (matrices * columns)))


def _sample(sizes: Tensor, count: int, random: np.random.Generator) -> tuple[NDArray[np.intp], Tensor]:
    """Rows of each matrix, with chances in proportion to their ``sizes``, and how many rows each stands for.

    This is priority sampling (Duffield, Lund and Thorup, 2007). The largest are certain and stand for
    themselves, and the others are scaled to make up the total that is left.
    """
    priorities = sizes / torch.from_numpy(1 - random.random(tuple(sizes.shape)))
    ranked, order = torch.nn.functional.pad(priorities, (0, 1)).sort(dim=1, descending=True, stable=True)
    picks = order[:, :count].sort(1).values
    own = sizes.gather(1, picks)
    drawn = (own > 0) & (own < ranked[:, count, None])
    rest = (sizes.sum(1) - own.where(~drawn, 0).sum(1)) / drawn.sum(1)
    return picks.numpy(), torch.where(drawn, rest[:, None] / own, 1)
