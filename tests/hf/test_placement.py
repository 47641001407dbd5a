from pathlib import Path

import pytest
import torch

import infometric as im
from infometric.metric.margins import MarginsBlock
from tests import oracle
from tests.hf.tiny import EXACT, TEXTS, WORDS, assert_saved, save

IDS = [torch.tensor([[WORDS.index(word) for word in text.split()]], device="cpu") for text in TEXTS]


def predictions(model, ids):
    return model(ids).logits[:, :-1]


@pytest.mark.parametrize(
    ("choice", "free", "expected"),
    [("auto", 10**9, False), ("auto", 10**4, True), ("on", 10**9, True), ("off", 10**4, False)],
)
def test_activations_are_computed_again_when_they_would_not_fit(command, monkeypatch, choice, free, expected):
    model = save("m", "GPT2LMHeadModel")
    seen = []
    monkeypatch.setattr("infometric.hf.placement.free_memory", lambda device: free)

    def recording_fisher(loaded, *arguments, **keywords):
        seen.append(loaded)
        return im.fisher(loaded, *arguments, **keywords)

    monkeypatch.setattr("infometric.hf.job.fisher", recording_fisher)
    said = command(f"fisher m texts.txt {EXACT} --device cpu --checkpointing {choice}").stderr
    assert seen[0].transformer.h[0].gradient_checkpointing == expected
    assert ("checkpointing is on" in said) == (expected and choice == "auto")
    assert_saved(model, IDS, call=predictions)


@pytest.mark.parametrize(
    ("saved", "large", "options", "expected"),
    [
        (torch.bfloat16, 10**9, "", "float32"),
        (torch.bfloat16, 100, "", "bfloat16"),
        (torch.bfloat16, 100, "--dtype float32", "float32"),
        (torch.float64, 100, "", "float32"),
    ],
)
def test_a_large_model_stays_in_half_precision(command, monkeypatch, saved, large, options, expected):
    save("m", "GPT2LMHeadModel").to(saved).save_pretrained("m")
    monkeypatch.setattr("infometric.hf.pretrained.LARGE", large)
    assert command.json(f"fisher m texts.txt {options}")["settings"]["dtype"] == expected


def test_margins_are_saved_and_printed_without_their_diagonal(command, monkeypatch):
    model = save("m", "GPT2LMHeadModel")
    with monkeypatch.context() as patch:
        patch.setattr(MarginsBlock, "eigenvalues", property(lambda block: pytest.fail("written out")))
        patch.setattr(MarginsBlock, "diagonal_stderr", lambda block, errors: pytest.fail("written out"))
        options = "--structure margins --replicates 2 --sums-device cpu --report r.html"
        command(f"fisher m texts.txt {EXACT} {options}")
    info, name = im.load("fisher.safetensors"), "transformer.wte.weight"
    expected = oracle.fisher(model, IDS, call=predictions, names=[name]).diagonal().view(8, 4)
    torch.testing.assert_close(info.margins()[name], (expected.sum(1), expected.sum(0)))
    assert info.resample(0).structure == "margins"


def test_a_model_that_its_function_has_offloaded(command, script):
    offloaded = "import accelerate\nbig = lambda: accelerate.cpu_offload(build(), torch.device('cpu'))"
    Path("net.py").write_text(Path("net.py").read_text() + offloaded)
    command("fisher net.py:big x.npy --family categorical --estimator exact")
    assert_saved(*script, call=lambda model, x: model(x))


def test_a_model_without_the_switch(command, script):
    assert "no switch" in command.error("fisher net.py:build x.npy --family categorical --checkpointing on")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("free", "expected"),
    [
        (10**6, ["cuda"]),
        (14_000, ["cuda:0", "cuda:1"]),
        (6_000, ["cpu", "cuda:0", "cuda:1"]),
        (100, ["cpu"]),
    ],
)
def test_a_model_that_does_not_fit_one_gpu_is_spread(command, monkeypatch, free, expected):
    model = save("m", "GPT2LMHeadModel", n_layer=3)
    monkeypatch.setattr("infometric.hf.placement.free_memory", lambda device: free)
    places = command.json(f"fisher m texts.txt {EXACT}")["settings"]["device"].split(", ")
    assert places == expected
    assert_saved(model, IDS, call=predictions)
