"""The report of a quantization, for results that are made up to crowd it."""

import re
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from infometric.core.wording import PYTHON
from infometric.quantization.report import render_report
from infometric.quantization.result import (
    Measurement,
    Prediction,
    PresetPrediction,
    QuantizationResult,
    TensorChoice,
)

PRESETS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "IQ3_XXS")
RESULT = QuantizationResult(
    size=95_000_000,
    bits=5.6,
    predicted_kl=0.02,
    predicted_kl_stderr=0.001,
    measured_kl=0.03,
    measured_kl_stderr=0.002,
    plain=Measurement(kl=0.06, stderr=0.005, tokens=2048),
    error_feedback=True,
    limit=95_000_000,
    preset=PresetPrediction(95_000_000, 5.6, 0.08, 0.004, "Q4_K_M"),
    stability=None,
    examples=16,
    tokens=8192,
    notes=(),
    files={},
    command=None,
    tensors={"blk.0.attn_q.weight": TensorChoice("Q4_K", 4.5, 1000, 0.02, "Q5_0")},
)
CURVE = [Prediction(size * 10**6, 0, 20 * np.exp(-size / 13.75), None) for size in range(80, 150, 3)]


def render(result, curve=(), presets=()):
    request = SimpleNamespace(
        model=SimpleNamespace(name="m"), vocabulary=PYTHON, gguf=None, scheme=None, fisher=None, seed=0
    )
    provenance = SimpleNamespace(settings={}, estimator="Probe")
    calibration = SimpleNamespace(data_name="texts.txt", info=SimpleNamespace(provenance=provenance))
    return render_report(request, calibration, result, curve, presets).decode()


def bars_of(page):
    """Each bar's name, text and source, and its length with the ends of its error bar."""
    row = r'"row">([^<]*)</th><td>([^<]*)</td><td class="soft">(\w+).*?width="(.*?)%.*?x1="(.*?)%" x2="(.*?)%'
    rows = re.findall(row, page, re.DOTALL)
    return [row[:3] for row in rows], np.array([row[3:] for row in rows], float)


def test_each_kl_stands_beside_its_baseline_with_two_standard_errors():
    page = render(RESULT, CURVE, [RESULT.preset])
    assert "5.60 bits a weight, measured KL 0.03 ± 0.002" in page
    texts, lengths = bars_of(page)
    assert texts == [
        ("this model", "0.03 ± 0.002", "measured"),
        ("plain rounding", "0.06 ± 0.005", "measured"),
        ("this model", "0.02 ± 0.001", "predicted"),
        ("Q4_K_M, 95 MB", "0.08 ± 0.004", "predicted"),
    ]
    expected = [[30, 26, 34], [60, 50, 70], [20, 18, 22], [80, 72, 88]]
    assert lengths / lengths[0, 0] * 30 == pytest.approx(np.array(expected), rel=1e-3)


def test_nothing_is_called_measured_that_was_not():
    unmeasured = replace(RESULT, measured_kl=None, measured_kl_stderr=None, plain=None, error_feedback=False)
    page = render(unmeasured, CURVE, [RESULT.preset])
    assert "predicted KL 0.02 ± 0.001" in page
    assert not re.search(r"[>,] ?measured\s*<", page)


def test_a_kl_that_overflowed_fills_its_bar():
    page = render(replace(RESULT, measured_kl=np.inf, measured_kl_stderr=None), CURVE, [RESULT.preset])
    assert re.findall(r'<rect .* width="(.*)%', page) == ["100.00", "66.82", "22.27", "89.09"]


def test_a_folder_has_no_preset_and_its_experts_share_a_cell():
    names = ["self_attn.q_proj", "mlp.experts.0.w1", "mlp.experts.1.w1"]
    choice = TensorChoice("W4A16", 4.125, 1000, 0.005, None)
    tensors = {f"model.layers.{block}.{name}.weight": choice for block in (10, 2) for name in names}
    page = render(replace(RESULT, preset=None, tensors=tensors))
    assert not re.search("preset|None|against size", page)
    assert re.findall(r'"row">(\d+)<', page) == ["2", "10"]
    assert "layers.2.mlp.experts.0.w1.weight and 1 more: 4.12 bits, 2 kB, 50" in page
    assert len(bars_of(page)[0]) == 3


@pytest.mark.parametrize(
    ("size", "kl", "spread"), [(95e6, 0.02, 1e-3), (95e6, 0.05, 0.05), (150e6, 0.99, 1e-3), (70e6, 0, 0.01)]
)
def test_no_label_prints_over_another_or_over_a_point(size, kl, spread):
    factors = 1 + spread * np.random.default_rng(0).standard_normal((len(PRESETS), 2))
    presets = [
        PresetPrediction(int(size * x), 0, kl * y, kl / 10, name)
        for name, (x, y) in zip(PRESETS, factors, strict=True)
    ]
    page = render(RESULT, CURVE, presets)

    labels = re.findall(r'"label" x="(.*?)" y="(.*?)" textLength="(.*?)".*?>(.*?)<', page)
    assert {text for *_, text in labels} == {*PRESETS, "this model, measured", "this model, predicted"}
    boxes = [(x, y - 10, x + width, y + 3) for x, y, width in np.array(labels)[:, :3].astype(float)]
    centres = np.array(re.findall(r'cx="(.*?)" cy="(.*?)"', page), float)

    def overlap(a, b):
        return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]

    assert not any(overlap(a, b) for a, b in combinations(boxes, 2))
    assert not any(overlap(box, (x - 4, y - 4, x + 4, y + 4)) for box in boxes for x, y in centres)
    assert all(left >= 60 and right <= 910 and top >= 10 and low <= 350 for left, top, right, low in boxes)
