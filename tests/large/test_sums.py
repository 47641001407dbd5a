"""A diagonal's sums stay small and accurate, and go where they are told."""

import copy

import pytest
import torch
from torch import nn

import infometric as im
from infometric.accumulate.base import Accumulator
from infometric.core import memory, sums
from tests import oracle
from tests.cases import STRUCTURES, network
from tests.large.models import assert_same, fisher, llama, texts


@pytest.mark.parametrize(("error", "size"), [("dataset", 8), ("population", 8), (None, 4)])
def test_the_bytes_of_a_parameter_do_not_grow_and_become_the_result(monkeypatch, error, size):
    close_batch, held = Accumulator.close_batch, {}

    def watching(self, examples):
        close_batch(self, examples)
        held.update(
            {part.data_ptr(): part.nbytes for part in self.state_dict().values() if part.numel() > 99}
        )

    monkeypatch.setattr(Accumulator, "close_batch", watching)
    model, batches = nn.Linear(50, 40, bias=False), torch.randn(140, 2, 50).unbind()
    info = im.fisher(model, batches, "categorical", error=error)
    assert sum(held.values()) == size * 2000
    assert {
        tensors["weight"].data_ptr() for tensors in (info.diagonal(), info.stderr()) if tensors
    } == held.keys()


def test_very_many_equal_terms_keep_four_digits():
    term, count = torch.logspace(-3, 0, 512), 100_000
    plain, dithered = torch.zeros(512), sums.FlatSum([512], torch.float32, term.device)
    for _ in range(count):
        plain += term
        dithered.add(term)
    assert (plain / term / count - 1).abs().max() > 5e-4
    assert (dithered.buffer / term / count - 1).abs().max() < 5e-5


def test_dithering_leaves_every_kind_of_gradient_right(monkeypatch):
    model, inputs = llama(tied=False, dtype=torch.float32), torch.randn(9, 4)
    head = nn.Linear(4, 3)
    expected = fisher(model, texts()), im.fisher(head, inputs.split(2), "categorical")
    monkeypatch.setattr(sums, "_UNDITHERED_TERMS", 2)
    monkeypatch.setattr(sums, "tile_size", lambda device: 8)
    assert_same(fisher(model, texts()), expected[0], rtol=1e-5)
    assert_same(im.fisher(head, inputs.split(2), "categorical"), expected[1], rtol=1e-5)


def test_what_will_not_fit_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 2**26)
    model = nn.Linear(4096, 4096)
    with pytest.raises(
        im.TooLargeError, match=r'(?s)8 bytes each.*128 MiB; 64 MiB are free.*structure="margins"'
    ):
        im.fisher(model, map(pytest.fail, ["read"]), "categorical")
    assert im.fisher(model, torch.randn(2, 4096), "categorical", structure="margins").trace() > 0


@pytest.mark.cuda
@pytest.mark.parametrize("structure", [*STRUCTURES, "margins"])
@pytest.mark.parametrize(("device", "home"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_sums_may_live_elsewhere(structure, device, home):
    (model, inputs), options = (
        network(),
        {"structure": structure, "estimator": im.Exact(), "error": "population"},
    )
    expected = im.fisher(model, inputs, "categorical", **options)
    model = copy.deepcopy(model).to(device)
    found = im.fisher(model, inputs.split(5), "categorical", sums_device=home, **options)
    assert found.layout.device.type == home
    assert oracle.distance(found.to_dense().cpu(), expected.to_dense()) < 1e-9


@pytest.mark.cuda
@pytest.mark.parametrize("structure", ["diagonal", "margins"])
def test_a_model_over_two_devices(structure):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    accelerate, options = pytest.importorskip("accelerate"), {"structure": structure, "estimator": im.Exact()}
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm"], 1)
    model = accelerate.dispatch_model(llama(), places)
    model.activation_checkpointing_enable()
    found = fisher(model, texts(length=2), error="population", **options)
    assert_same(found, fisher(llama(), texts(length=2), error="population", **options))


@pytest.mark.cuda
@pytest.mark.parametrize("structure", ["diagonal", "margins"])
def test_the_host_seldom_waits(simulation, structure):
    model, counts = llama(layers=12, dtype=torch.bfloat16).cuda(), []
    model.activation_checkpointing_enable()
    for batches in (1, 3):
        with simulation.host_waits() as waits:
            fisher(model, texts()[:1] * batches, structure=structure, estimator=im.Probe(2))
        counts.append(waits)
    assert (counts[1] - counts[0]).total() <= 2 * 20, counts[1] - counts[0]
