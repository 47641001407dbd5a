"""The work behind ``infometric demo``: train a small CNN, and hold each estimator against the truth."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import as_file, files
from pathlib import Path
from statistics import fmean

import click
import numpy as np
import torch
from rich.table import Column
from torch import Tensor, nn

import infometric as im
from infometric.metric.summary import Row, by_layer, format_percent, plain_table, summarise, total
from infometric.report.page import report

_CREDIT = "UCI handwritten digits, by E. Alpaydin and C. Kaynak (1998), doi 10.24432/C50P49, CC BY 4.0"
_TRAINING = 1000  # digits; the other 797 are held out
_EPOCHS = 12
_DRAWS = 10
_PASSES = 2
_LEGEND = f"""\
Errors are distances from the exact diagonal, relative to its size: root mean squares over {_DRAWS} seeds.
  Probe      the default. It claims its error from its own {_PASSES} backward passes; Exact takes 9.
  Score      the usual estimate, from labels drawn from the model, with as many passes.
  Empirical  squared gradients at the true labels. It is biased: more data does not cure it."""


def demonstrate(page: Path, seed: int) -> None:
    """Print the comparison, and write the default estimator's report to ``page``."""
    torch.manual_seed(seed)
    images, labels = load_digits()
    order = torch.randperm(len(images))
    seen, unseen = order[:_TRAINING], order[_TRAINING:]
    click.echo(f"Data: {_CREDIT}.\nTraining a CNN on {_TRAINING:,} digits of 8 x 8 pixels ...")
    model = _train(images[seen], labels[seen])
    accuracy = (model(images[unseen]).argmax(1) == labels[unseen]).float().mean()
    click.echo(
        f"It gets {accuracy:.1%} of {len(unseen)} held-out digits right. Its diagonal Fisher on them:\n"
    )

    data = [(images[part], labels[part]) for part in unseen.split(128)]
    exact, empirical = (
        im.fisher(model, data, "categorical", estimator=e) for e in (im.Exact(), im.Empirical())
    )
    with warnings.catch_warnings(action="ignore", category=im.ErrorBarWarning):
        probes, scores = (
            [im.fisher(model, data, "categorical", estimator=e, seed=draw) for draw in range(_DRAWS)]
            for e in (im.Probe(_PASSES), im.Score(_PASSES))
        )
    click.echo(f"{_compare(exact, probes, scores, empirical)}\n\n{_LEGEND}")
    settings = {"model": "two convolutions and two linear layers", "data": _CREDIT}
    probes[0].provenance = replace(probes[0].provenance, settings=settings)
    report(probes[0], page, title="A small CNN on handwritten digits")
    click.echo(f"\nReport: {click.format_filename(page)}")


def load_digits() -> tuple[Tensor, Tensor]:
    """The digits that ship with the package: images ``(1797, 1, 8, 8)`` from 0 to 1, and their labels."""
    with as_file(files("infometric") / "cli/digits/digits.csv.gz") as path:
        table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.float32))
    return table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].long()


def _train(images: Tensor, labels: Tensor) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 16, 3),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(256, 48),
        relu3=nn.ReLU(),
        fc2=nn.Linear(48, 10),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


def _compare(exact: im.Metric, probes: list[im.Metric], scores: list[im.Metric], empirical: im.Metric) -> str:
    truth = _rows(exact.diagonal())
    claims = [_rows(info.diagonal(), info.stderr()) for info in probes]
    errors = [_rms([[row.relative_error or 0 for row in rows] for rows in claims])]
    for results in (probes, scores, [empirical]):
        misses = [_rows({k: v - exact.diagonal()[k] for k, v in info.diagonal().items()}) for info in results]
        errors.append(_rms([[m.size / t.size for m, t in zip(rows, truth, strict=True)] for rows in misses]))
    titles = ["entries", "exact\ntrace", "Probe\ntrace", "Probe\nclaimed error", "Probe\nreal error"]
    titles += ["Score\nreal error", "Empirical\nreal error"]
    cells = [
        (
            true.name,
            f"{true.shape[0]:,}",
            f"{true.trace:#.4g}",
            f"{found.trace:#.4g}",
            *map(format_percent, rest),
        )
        for true, found, rest in zip(truth, claims[0], zip(*errors, strict=True), strict=True)
    ]
    return plain_table([Column("layer"), *(Column(title, justify="right") for title in titles)], cells)


def _rows(diagonal: Mapping[str, Tensor], stderr: Mapping[str, Tensor] | None = None) -> list[Row]:
    layers = by_layer(summarise(diagonal, stderr))
    return [*layers, total(layers)]


def _rms(draws: Sequence[Sequence[float]]) -> list[float]:
    return [math.sqrt(fmean(value**2 for value in values)) for values in zip(*draws, strict=True)]
