"""A run that is interrupted goes on where it was, and its folder of steps harms no other file."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import infometric as im
from infometric.core.files import FileError
from infometric.quantization import calibration
from infometric.quantization.resuming import SavedSteps, folder_for_steps
from tests.quantization.models import build, save

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")

QUICK = {"gguf": "f16.gguf", "like": "Q5_0", "types": ["Q4_0", "Q8_0"], "max_examples": 8}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Interrupter:
    """Counts how often each step's result is written, and presses Ctrl-C before a given number of them."""

    def __init__(self, monkeypatch):
        self.written = Counter()
        self.limit = None
        new_file = SavedSteps.new_file

        def counting(saved, step):
            if len(self.written) == self.limit:
                raise KeyboardInterrupt
            self.written[saved.path(step).name] += 1
            return new_file(saved, step)

        monkeypatch.setattr(SavedSteps, "new_file", counting)


def interrupt(*_):
    raise KeyboardInterrupt


def contents(path):
    files = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]
    return [file.read_bytes() for file in files]


@pytest.mark.parametrize(
    ("output", "options"),
    [pytest.param("out.gguf", QUICK, marks=needs_llama_cpp), ("out", {"scheme": "W4A16", "max_examples": 8})],
)
def test_a_run_that_is_interrupted_at_each_stage_repeats_no_step(monkeypatch, output, options):
    save(build("qwen", num_hidden_layers=1))
    steps = Interrupter(monkeypatch)
    expected = im.quantize("model", "texts.txt", output, **options)
    os.rename(output, "expected")
    total = len(steps.written)
    steps.written.clear()

    for steps.limit in (3, total - 2):  # among the factors, and in the rounding
        with pytest.raises(KeyboardInterrupt):
            im.quantize("model", "texts.txt", output, **options)
    steps.limit = None
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(calibration, "measure_kl", interrupt)
        im.quantize("model", "texts.txt", output, **options)
    assert not os.path.exists(output)
    assert list(steps.written.values()) == [1] * total

    damaged = Path(f"{output}.checkpoint", list(steps.written)[-1])
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert im.quantize("model", "texts.txt", output, **options) == expected
    assert contents(output) == contents("expected")
    assert list(steps.written.values()) == [1] * (total - 1) + [2]
    assert sorted(os.listdir()) == ["expected", "f16.gguf", "model", output, "texts.txt"]


def test_the_steps_of_other_weights_data_or_seeds_are_not_taken(monkeypatch):
    save(model := build("qwen", num_hidden_layers=1))
    options = {"scheme": "W4A16", "max_examples": 3}
    steps = Interrupter(monkeypatch)

    def computes_the_fisher(**changes):
        """Whether the first step that a run writes is a new Fisher."""
        steps.limit = len(steps.written) + 1
        with pytest.raises(KeyboardInterrupt):
            im.quantize("model", "texts.txt", "out", **options | changes)
        return os.path.getsize(Path("out.checkpoint", list(steps.written)[-1])) > 10_000

    assert computes_the_fisher()
    assert not computes_the_fisher(scheme="W8A16")
    assert computes_the_fisher(seed=1)
    assert computes_the_fisher(max_length=9)
    model.model.norm.weight.data[5] += 0.001
    model.save_pretrained("model")
    assert computes_the_fisher()


def run(output, error=None):
    with folder_for_steps(Path(output)) as folder:
        SavedSteps(folder).save("step", {"value": torch.ones(1)})
        if error:
            raise error("It stops here.")


def test_only_success_removes_what_another_run_could_use():
    with pytest.raises(im.DataError):
        run("out", im.DataError)
    assert not os.listdir()

    for error in (FileError, im.TooLargeError):  # a full disk, and then a refusal of the next run
        with pytest.raises(error):
            run("out", error)
        assert SavedSteps(Path("out.checkpoint").resolve()).has("step")
    run("out")
    assert not os.listdir()


def test_other_files_are_kept():
    Path("out.checkpoint").write_text("mine")
    with pytest.raises(FileError, match="Move it away"):
        run("out")
    assert Path("out.checkpoint").read_text() == "mine"

    os.mkdir("next.checkpoint")
    names = ["notes.txt", "step-1000.safetensors"]
    for name in names:
        Path("next.checkpoint", name).write_text("mine")
    run("next")
    assert sorted(os.listdir("next.checkpoint")) == names


def test_an_output_may_have_the_longest_name():
    run("a" + "é" * 127)
    assert not os.listdir()
