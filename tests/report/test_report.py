import math
import sys
from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import infometric as im
from infometric.metric.margins import MarginsBlock
from infometric.report.histogram import Histogram
from infometric.report.layers import layer_rows
from infometric.report.verdict import judge

MARKUP = "<img src=x>&\"'$^$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text + "\n"


@pytest.fixture
def run():
    model = nn.Sequential(OrderedDict({"first": nn.Linear(4, 8), "act": nn.Tanh(), MARKUP: nn.Linear(8, 6)}))
    inputs = 3 * torch.randn(2000, 4)
    return lambda examples=60, **settings: im.fisher(model, inputs[:examples], "categorical", **settings)


def test_the_page_is_escaped_offline_and_in_order(run, tmp_path):
    info = run()
    info.provenance = replace(
        info.provenance.noting(f"note {MARKUP}"), settings={f"key {MARKUP}": f"value {MARKUP}"}
    )
    im.plot.report(info, tmp_path / "a.html", title=f"title {MARKUP} {{0}} \udcff")
    html = (tmp_path / "a.html").read_text(encoding="utf-8")
    page = Page(html)
    assert not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href"}
    assert "url(" not in html
    parts = [f"title {MARKUP}", judge(info, layer_rows(info)).finding, f"note {MARKUP}", f"\n{MARKUP}\n"]
    parts += ["Distribution of", f"key {MARKUP}", f"value {MARKUP}"]
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    trace = sum(float(part.sum()) for name, part in info.diagonal().items() if name.startswith("first"))
    assert f"\n{trace:.3g}\n" in page.text


def test_a_notebook_gets_an_escaped_table(run):
    page = Page(run()._repr_html_())
    assert "table" in page.tags
    assert "img" not in page.tags
    assert f"{MARKUP}.weight" in page.text


@pytest.mark.parametrize(
    ("settings", "grade", "words"),
    [
        ({"estimator": im.Exact()}, "good", "More passes would change nothing"),
        ({"estimator": im.Probe(1), "examples": 4}, "poor", "More passes or more data would help"),
        ({"estimator": im.Probe(1), "examples": 4}, "poor", "errors are upper bounds"),
        ({"estimator": im.Probe(4), "examples": 2000}, "good", "More passes would gain little"),
        ({"estimator": im.Exact(), "error": "population"}, "fair", "More data would help"),
        ({"error": None}, "unknown", "no error bars"),
    ],
)
def test_the_verdict(run, settings, grade, words):
    info = run(**settings)
    verdict = judge(info, layer_rows(info))
    assert verdict.grade == grade
    assert words in " ".join([verdict.finding, *verdict.advice])


def test_the_verdict_tells_layers_from_entries_and_from_the_norm():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 50))
    info = im.fisher(model, torch.randint(50, (48, 20)), "categorical", params="*weight")
    verdict = judge(info, layer_rows(info))
    layer = sorted(error / trace for trace, error in info.traces().values())[1]
    assert verdict.finding == (
        "This result is good enough for comparing layers, but a rough guide for comparing single weights. "
        f"It differs from the exact result for these 48 examples by about {layer:.1%} for a typical layer's "
        f"total, {info.typical_error:.1%} for a typical weight and {info.relative_error:.1%} overall."
    )
    assert verdict.grade == "fair"


def test_a_file_without_errors_of_traces_gets_no_bars(tmp_path):
    info = im.load(Path(__file__).parents[1] / "fixtures/version1/results/population.safetensors")
    im.plot.report(info, tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "totals are unknown" in html
    assert not any(part in html for part in ('class="bar"', "typical layer", " ± "))
    assert "typical weight" in html
    assert not im.plot.layers(info, Figure().subplots()).collections


def test_a_bar_spans_two_of_the_traces_standard_errors(run):
    info = run(params="*weight")
    bars = im.plot.layers(info, Figure().subplots()).collections[0].get_segments()
    expected = [trace + side * error for trace, error in info.traces().values() for side in (-2, 2)]
    assert [x for bar in bars for x in bar[:, 0]] == pytest.approx(expected)


def test_the_histogram_of_margins_is_that_of_their_diagonal_which_it_never_writes_out(monkeypatch):
    model = nn.ParameterDict(
        {"experts": torch.randn(3, 9, 7), "wide": torch.randn(7, 20), "bias": torch.ones(9)}
    )
    inputs = torch.randn(30, 20) * torch.arange(20) ** 3 / 1e4

    def forward(model, x):
        return (
            torch.einsum("eoi,bi->beo", model["experts"][:2], (x @ model["wide"].T).sin()).prod(1)
            + model["bias"]
        )

    info = im.fisher(model, inputs, "gaussian", forward=forward, structure="margins")
    values = torch.cat([part.flatten() for part in info.diagonal().values()]).double()
    monkeypatch.delattr(MarginsBlock, "eigenvalues")
    monkeypatch.delattr(MarginsBlock, "diagonal")
    found, logs = Histogram.from_metric(info), values[values > 0].log10()
    edges = torch.tensor(found.edges).double()
    assert (found.zeros, found.negatives) == (7 + 63, 0)
    assert found.entries == pytest.approx((logs.histogram(edges).hist / len(values)).tolist())
    assert found.information == pytest.approx(
        (logs.histogram(edges, weight=10**logs).hist / values.sum()).tolist(), rel=1e-4, abs=1e-12
    )


def test_the_histogram_counts_each_entry_once():
    info = im.fisher(nn.Linear(5, 1, bias=False), torch.tensor([[0, 1e-15, 2, 2, 20]]), "gaussian")
    histogram = Histogram.from_metric(info)
    bins = zip(histogram.edges, histogram.entries, histogram.information, strict=False)
    found = [number for edge, count, total in bins if count for number in (edge, count, total)]
    assert found == pytest.approx([-13, 0.2, 0, 0.5, 0.4, 8 / 408, 2.5, 0.2, 400 / 408])
    assert (histogram.zeros, histogram.negatives) == (1, 0)


@pytest.mark.parametrize(("value", "finding"), [(0.0, "No information"), (1e-18, "Exact"), (1e18, "Exact")])
def test_extreme_results_still_get_a_page(tmp_path, value, finding):
    info = im.fisher(nn.Linear(1, 1, bias=False), torch.tensor([[value]]), "gaussian")
    im.plot.report(info, tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert finding in html
    assert "nan" not in html


def test_the_plots_draw_the_results_numbers(run):
    info, figure = run(), Figure()
    rows, axes = layer_rows(info), figure.subplots(3)
    assert list(im.plot.layers(info, axes[0]).lines[0].get_xdata()) == [row.trace for row in rows]
    widths = [bar.get_width() for bar in im.plot.errors(info, axes[1]).patches]
    assert widths == pytest.approx([100 * row.relative_error for row in rows])
    for steps in im.plot.entries(info, axes[2]).patches:
        assert math.isclose(steps.get_data().values.sum(), 100)
    figure.draw_without_rendering()  # a layer's name is not read as a formula
    with pytest.raises(im.ArgumentError, match="no error bars"):
        im.plot.errors(run(error=None))


def test_a_missing_extra_names_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(
        im.InfometricError, match=r'needs the package matplotlib(.|\n)*pip install "\.\[plot\]"'
    ):
        im.plot.layers(run())
