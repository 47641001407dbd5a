import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import infometric as im
from tests import oracle

FISHER = "fisher net.py:build x.npy --family categorical"


def saved(name="fisher.safetensors"):
    return oracle.flat(im.load(name).diagonal())


def test_from_a_script_and_an_array_to_a_file_a_report_and_json(command, script):
    result = command(f"{FISHER} --estimator exact --report r.html")
    expected = oracle.fisher(*script).diagonal()
    assert oracle.distance(saved(), expected) < 1e-12
    assert "Exact for these 83 examples" in result.stdout
    assert "batches: 11/11" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == [
        "fisher.safetensors",
        "net.py",
        "r.html",
        "x.npy",
    ]
    summary = command.json("report fisher.safetensors")
    assert (summary["examples"], summary["relative_error"]) == (83, 0)
    assert summary["trace"] == pytest.approx(float(expected.sum()))
    assert Path("fisher.html").read_bytes() == Path("r.html").read_bytes()


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        (
            "--seed 3 --passes 1 --error population",
            {"seed": 3, "estimator": im.Probe(1), "error": "population"},
        ),
        ("--estimator score --passes 9 --error none", {"estimator": im.Score(9), "error": None}),
        ("--rtol 0.02", {"estimator": im.Adaptive(0.02)}),
        ("--rtol 0.2 --per parameter", {"estimator": im.Adaptive(0.2, per="parameter")}),
        ("--params 0.bias --params 2.*", {"params": ["0.bias", "2.*"]}),
        ("--batch-size 50", {"batch_size": 50}),
        *((f"--structure {name}", {"structure": name}) for name in ("dense", "block", "kfac", "ekfac")),
    ],
)
def test_options_mean_what_the_librarys_arguments_do(command, script, options, settings):
    summary = command.json(f"{FISHER} {options} --report r.html")
    expected = im.fisher(*script, "categorical", **{"batch_size": 8} | settings)
    assert torch.equal(im.load("fisher.safetensors").to_dense(), expected.to_dense())
    assert (summary["relative_error"], summary["converged"]) == (expected.relative_error, expected.converged)


def test_estimators_with_second_derivatives_or_labels(command, script):
    model, inputs = script
    np.savez("xy.npz", x=inputs.numpy(), y=(labels := torch.arange(83) % 5).numpy().astype("u1"))
    data = list(zip(inputs.split(8), labels.split(8), strict=True))
    estimators = {
        "empirical": im.Empirical(),
        "negative-hessian": im.NegativeHessian(),
        "mixed --alpha 0.3": im.Mixed(0.3),
    }
    for option, estimator in estimators.items():
        command(f"fisher net.py:build xy.npz --family categorical --estimator {option} --report r.html")
        assert torch.equal(
            saved(), oracle.flat(im.fisher(model, data, "categorical", estimator=estimator).diagonal())
        )


def test_a_limit_on_examples_and_another_type(command, script):
    model, inputs = script
    summary = command.json(f"{FISHER} --estimator exact --max-examples 10 --dtype float32")
    assert (summary["examples"], summary["settings"]["dtype"]) == (10, "float32")
    assert 1e-12 < oracle.distance(saved(), oracle.fisher(model, inputs[:10]).diagonal()) < 1e-5


def test_a_script_with_texts_and_with_images(command, script):
    Path("t.txt").write_text("abba\ndad\n")
    command("fisher net.py:with_tokenizer t.txt --family categorical --estimator exact")
    counts = torch.tensor([[2.0, 2, 0, 0], [1, 0, 0, 2]])
    assert oracle.distance(saved(), oracle.fisher(script[0], counts).diagonal()) < 1e-12
    assert "texts need a tokenizer" in command.error("fisher net.py:build t.txt --family categorical")
    Path("images").mkdir()
    Image.new("RGB", (2, 2), (255, 0, 51)).save("images/a.png")
    command("fisher net.py:for_images images --family gaussian --params 1.weight")
    assert saved().tolist() == pytest.approx(([1] * 4 + [0] * 4 + [0.04] * 4) * 2)


def test_advise(command, script):
    expected = im.advise(*script, "categorical", rtol=0.1)
    summary = command.json("advise net.py:build x.npy --family categorical --rtol 0.1")
    assert summary["recommendation"] == expected.recommendation
    assert [option["error"] for option in summary["options"]] == pytest.approx(
        [o.error for o in expected.options]
    )


@pytest.mark.parametrize("rtol", [0.01, 0.1, 0.5])
def test_the_recommendation_can_be_pasted(command, script, rtol):
    advice = command(f"advise net.py:build x.npy --family categorical --rtol {rtol}").stdout
    options = advice.partition("Recommended: ")[2].splitlines()[0]
    expected = im.advise(*script, "categorical", rtol=rtol).recommendation
    assert f"by {expected}" in command(f"{FISHER} {options}").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fisher net.py:build x.npy", "needs --family"),
        ("fisher net.py x.npy --family gaussian", "names no function"),
        ("fisher net.py:make x.npy --family gaussian", "has no function make"),
        ("fisher other.py:build x.npy --family gaussian", "There is no file other.py"),
        (f"{FISHER} --params head.*", "matches no parameter"),
        (f"{FISHER} --device gpu", "There is no device 'gpu'"),
        (f"{FISHER} --rtol 0.1 --passes 2", "--passes does not apply to the estimator adaptive"),
        (f"{FISHER} --rtol nan", "--rtol"),
        (f"{FISHER} --estimator exact --max-passes 2", "Use --estimator probe"),
        ("advise net.py:build x.npy --family categorical --max-passes 2", "the limit with --max-passes."),
        (
            f"{FISHER} --structure kfac --rtol 0.1",
            "--structure diagonal, block or dense with --error dataset or",
        ),
        (f"{FISHER} --estimator empirical", "Save them as y in a .npz file"),
        ("fisher net.py:with_hidden_state x.npy --family gaussian", "with a module that wraps the model"),
        (f"{FISHER} --seed {2**64}", "--seed"),
        (f"{FISHER} --max-length 9", "--max-length applies only"),
        (f"{FISHER} --encoding klingon", "not a text encoding"),
        (
            "fisher net.py:for_images x.npy --family gaussian",
            "Error: x.npy, rows 1 to 8: RuntimeError: mat1 and mat2",
        ),
        ("report x.npy", "not a safetensors file"),
        ("merge a b c -o out", "two models or more"),
    ],
)
def test_mistakes_take_one_line_and_leave_nothing(command, script, line, message):
    assert message in command.error(line)
    assert sorted(path.name for path in Path().iterdir()) == ["net.py", "x.npy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("x.npy -o missing/f.safetensors", "There is no folder missing"),
        ("x.npy --report missing/r.html", "There is no folder missing"),
        ("x.npy -o .", "is a folder"),
        ("x.npy -o x.npy", "would be overwritten"),
        ("x.npy -o net.py", "would be overwritten"),
        ("x.npy -o same --report ./same", "would be overwritten"),
        ("missing.txt", "missing.txt: there is no such file"),
        ("bad.jsonl", "bad.jsonl, row 1001: not valid JSON"),
    ],
)
def test_outputs_and_data_are_checked_before_the_model_loads(command, script, options, message):
    Path("net.py").write_text("raise RuntimeError('loaded')")
    Path("bad.jsonl").write_text('"text"\n' * 1000 + "{")
    assert message in command.error(f"fisher net.py:build {options} --family gaussian")


def test_a_failed_write_leaves_the_old_output_and_loses_no_work(command, script, monkeypatch):
    def disk_full(self, path):
        raise im.FileError("No space left on device")

    Path("fisher.safetensors").write_text("old")
    line = f"{FISHER} --overwrite"
    with monkeypatch.context() as patch:
        patch.setattr("infometric.metric.block_diagonal.BlockDiagonal.save", disk_full)
        assert "No space" in command.error(line)
    assert Path("fisher.safetensors").read_text() == "old"
    assert "--resume" in command.error(line)
    assert "Resuming" in command(f"{line} --resume").stderr
    assert im.load("fisher.safetensors").examples == 83


def test_a_missing_extra_names_its_install_command(command, script, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert command.error("fisher some/model x.npy").endswith('run: pip install ".[hf]"')


@pytest.mark.parametrize("options", ["", "--rtol 0.1"])
def test_a_non_finite_output_is_blamed_on_rows_that_hold_it(command, script, options):
    inputs = np.zeros((300, 4))
    inputs[10] = -99
    np.save("bad.npy", inputs)
    assert "bad.npy, rows 9 to 16:" in command.error(
        f"fisher net.py:with_a_root bad.npy --family categorical {options}"
    )


@pytest.mark.parametrize("name", ["max_passes.csv", "im.Probe().txt", "{probe}.txt"])
def test_a_message_keeps_the_name_of_a_file(command, name):
    assert command.error(f"fisher model {name}") == f"Error: {name}: there is no such file or folder."


def test_a_remedy_and_a_note_name_options(command, script):
    assert command.error(f"{FISHER} --estimator exact --max-passes 1").endswith(
        "Use --estimator probe, which takes 2 and reports its error, or lift the limit with --max-passes."
    )
    assert "Raise --max-passes." in " ".join(command(f"{FISHER} --rtol 0.001 --max-passes 1").stdout.split())
