"""A kernel runs only after it has agreed with its reference, and a bad one leaves no trace in the sums."""

from unittest.mock import Mock

import pytest
import torch

from infometric.core.dispatch import Dispatcher, dispatcher_for

CPU = torch.device("cpu")
TERM = torch.linspace(1, 2, 1000)


def adding(term, returned=1.0):
    def add(total):
        total += term
        return torch.tensor([returned])

    return Mock(side_effect=add)


def run(dispatcher, kernel, reference, total, variant="float32"):
    return dispatcher.run("powers", variant, CPU, kernel, reference, tolerance=1e-3, sums=[total])


def test_each_variant_is_compared_once_and_even_its_first_result_is_the_kernels():
    dispatcher, total = Dispatcher(), torch.zeros(1000)
    kernel, reference = adding(1.0005 * TERM), adding(TERM)
    for variant in ("float32", "float32", "float16", "float16"):
        run(dispatcher, kernel, reference, total, variant)
    torch.testing.assert_close(total, 4.002 * TERM, rtol=1e-6, atol=0)
    assert (reference.call_count, dispatcher.ran, dispatcher.notes) == (2, {"powers": "triton"}, [])


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (adding(1.01 * TERM), "differed from its reference by 1.0e-02"),
        (adding(TERM.index_fill(0, torch.tensor(3), 1.2)), "differed"),
        (adding(TERM.index_fill(0, torch.tensor(3), torch.nan)), "differed from its reference by nan"),
        (adding(TERM, returned=2.0), "differed"),
        (Mock(side_effect=RuntimeError("no C compiler")), "failed with RuntimeError."),
        (Mock(side_effect=ImportError("libcuda")), "failed with ImportError."),
    ],
)
def test_a_bad_kernel_gives_way_with_one_note(kernel, cause):
    dispatcher, total = Dispatcher(), torch.zeros(1000)
    results = [run(dispatcher, kernel, adding(TERM), total).item() for _ in range(2)]
    assert torch.equal(total, 2 * TERM)
    assert (results, kernel.call_count, dispatcher.ran) == ([1, 1], 1, {"powers": "reference"})
    (note,) = dispatcher.notes
    assert "powers (float32) on cpu" in note
    assert cause in note

    run(dispatcher, adding(TERM), adding(TERM), total, "float16")
    assert dispatcher.ran == {"powers": "reference+triton"}


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_results_that_cannot_tell_postpone_the_comparison(value):
    dispatcher, kernel = Dispatcher(), adding(0 * TERM, returned=0.0)
    run(dispatcher, kernel, adding(value * TERM, returned=0.0), torch.zeros(1000))
    assert not dispatcher.notes
    run(dispatcher, kernel, adding(TERM), torch.zeros(1000))
    assert len(dispatcher.notes) == 1


def test_a_compilers_message_is_logged_and_not_saved(caplog):
    dispatcher = Dispatcher()
    with caplog.at_level("INFO", logger="infometric"):
        run(dispatcher, Mock(side_effect=OSError("/home/ada/gcc")), adding(TERM), torch.zeros(1000))
    assert "/home/ada/gcc" in caplog.text
    assert "ada" not in dispatcher.notes[0]


def test_a_lack_of_memory_is_not_the_kernels_fault():
    with pytest.raises(torch.OutOfMemoryError):
        run(Dispatcher(), Mock(side_effect=torch.OutOfMemoryError()), adding(TERM), torch.zeros(1000))


def test_kernels_run_only_within_a_run_and_can_be_turned_off(triton_device, monkeypatch):
    dispatcher = Dispatcher()
    with dispatcher.active():
        assert dispatcher_for(triton_device) is dispatcher
    assert dispatcher_for(triton_device) is None

    monkeypatch.setenv("INFOMETRIC_TRITON", "0")
    with dispatcher.active():
        assert dispatcher_for(triton_device) is None


def test_no_kernel_runs_on_the_cpu_without_the_interpreter():
    with Dispatcher().active():
        assert dispatcher_for(CPU) is None


@pytest.mark.cuda
def test_no_kernel_runs_on_the_simulated_cuda(simulation):
    with Dispatcher().active():
        assert dispatcher_for(torch.device("cuda", 0)) is None
