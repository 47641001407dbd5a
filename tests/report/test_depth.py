"""Repeated blocks: how they are found, and how the tables and the heat map show them."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.core.depth import locate_parameters
from infometric.report.heatmap import Heatmap
from tests.report.test_report import MARKUP, Page

# Each model's names, with the pattern and the depth of each.
MODELS = {
    "a plain list of layers": {
        "0.weight": None,
        "2.weight": None,
        "mlp.0.weight": None,
        "mlp.3.weight": None,
    },
    "unlike parts": {"0.attention.weight": None, "1.head.weight": None},
    "parameters of the block itself": {
        "0.weight": None,
        "1.gamma": ("*.gamma", "1"),
        "1.fc.weight": ("*.fc.weight", "1"),
        "2.fc.weight": ("*.fc.weight", "2"),
    },
    "stages": {
        "layer1.0.conv1.weight": ("layer*.*.conv1.weight", "1.0"),
        "layer1.1.conv2.weight": ("layer*.*.conv2.weight", "1.1"),
        "layer2.0.conv1.weight": ("layer*.*.conv1.weight", "2.0"),
        "layer2.0.downsample.1.weight": ("layer*.*.downsample.1.weight", "2.0"),
    },
    "numbered roles": {
        "block.0.layer.0.q.weight": ("block.*.layer.0.q.weight", "0"),
        "block.0.layer.1.wi.weight": ("block.*.layer.1.wi.weight", "0"),
        "block.1.layer.0.q.weight": ("block.*.layer.0.q.weight", "1"),
        "block.1.layer.1.wi.weight": ("block.*.layer.1.wi.weight", "1"),
    },
    "experts": {
        f"h.{block}.experts.{expert}.w1.weight": ("h.*.experts.*.w1.weight", block)
        for block in "01"
        for expert in "01"
    },
    "adapters": {
        f"h.{block}.fc{n}.lora_A.weight": (f"h.*.fc{n}.lora_A.weight", block) for block in "01" for n in "12"
    },
}


@pytest.mark.parametrize("expected", MODELS.values(), ids=MODELS)
def test_blocks_are_found_by_their_names(expected):
    found = {
        name: (place.pattern, ".".join(place.depth)) for name, place in locate_parameters(expected).items()
    }
    assert found == {name: place or (name, "") for name, place in expected.items()}


class Block(nn.ModuleDict):
    def __init__(self):
        super().__init__({"up": nn.Linear(4, 6), MARKUP: nn.Linear(6, 4)})

    def forward(self, x):
        return x + self[MARKUP](self["up"](x).tanh())


@pytest.fixture
def info():
    model = nn.Sequential()
    for name, count in (("encoder", 3), ("decoder", 2)):
        model.add_module(name, nn.Sequential(*(Block() for _ in range(count))))
    model.add_module("head", nn.Linear(4, 5))
    return im.fisher(model, torch.randn(40, 4), "categorical", error="population")


def test_the_table_sums_each_role_unless_all_rows_are_asked_for(info):
    lines = {line.split("  ")[0]: line for line in str(info).splitlines()}
    trace, error = map(sum, zip(*info.select("encoder.*.up.weight").traces().values(), strict=True))
    expected = f"3 of 6 x 4 {trace:.4g} {error / trace:.1%} {trace / info.trace():.1%}"
    assert " ".join(lines["encoder.*.up.weight"].split()[1:9]) == expected
    assert [name for name in info.layout.shapes if name in lines] == ["head.weight", "head.bias"]
    assert "all 22 rows" in str(info)
    assert all(f"\n{name} " in info.table(all_rows=True) for name in info.layout.shapes)
    assert "*" not in info.table(all_rows=True) + str(info.select("encoder.*"))
    assert f"decoder.*.{MARKUP}.bias" in Page(info._repr_html_()).text


def test_the_heatmap_has_each_layer_at_its_depth_and_role(info):
    heatmap = Heatmap.from_metric(info)
    assert [(grid.name, grid.depths, list(grid.roles)) for grid in heatmap.grids] == [
        ("encoder.*", ["0", "1", "2"], ["up", MARKUP]),
        ("decoder.*", ["0", "1"], ["up", MARKUP]),
    ]
    assert heatmap.grids[1].roles["up"]["1"].trace == pytest.approx(info.select("decoder.1.up.*").trace())
    assert [heatmap.shade(10.0**power) for power in (heatmap.low, heatmap.high)] == [0, 1]
    assert Heatmap.from_metric(info.select("head.*")) is None


def test_the_page_of_a_deep_model_keeps_names_as_text(info, tmp_path):
    im.plot.report(info, tmp_path / "a.html")
    page = Page(html := (tmp_path / "a.html").read_text(encoding="utf-8"))
    assert "img" not in page.tags
    assert "src" not in page.attributes
    assert html.count('<td class="shaded"') == 10
    for name in (MARKUP, f"encoder.*.{MARKUP}", f"encoder.2.{MARKUP}"):
        assert f"\n{name}\n" in page.text
