"""The examples of the jobs, at a fraction of their size."""

import importlib
import sys

import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")

SMALL = {
    "continual": {"TASKS": 2, "STRENGTHS": {"no penalty": [0], "uniform": [0.01], "kfac": [10]}},
    "merging": {"DAMPINGS": [10]},
    "pruning": {"SPARSITIES": [50, 90]},
    "laplace": {"NOISES": [0, 0.4]},
}


@pytest.mark.parametrize("name", SMALL)
def test_it_prints_a_table_and_draws_a_figure(name, tmp_path, monkeypatch, capsys):
    example = importlib.import_module(f"examples.{name}")
    for key, value in (SMALL[name] | {"SEEDS": [0, 1], "STEPS": 10}).items():
        monkeypatch.setattr(example, key, value)
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    example.main()
    pyplot.close("all")
    rows = [line for line in capsys.readouterr().out.splitlines() if "±" in line]
    assert len(rows) >= 3
    assert not [row for row in rows if "nan" in row]
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
