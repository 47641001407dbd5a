"""Pooled batches, seen through Adaptive: at a tolerance that leaves no room for noise, it must be exact."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import infometric as im
from tests import oracle
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
STRICT = im.Adaptive(1e-9)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def batches(*shapes):
    return [torch.randn(*shape, 3, dtype=torch.float64) for shape in shapes]


def assert_exact(model, data, given=None, **options):
    exact = im.fisher(model, data, "categorical", estimator=im.Exact(), **options)
    found = im.fisher(model, given or data, "categorical", estimator=STRICT, **options)
    assert found.examples == exact.examples
    assert oracle.distance(oracle.flat(found.diagonal()), oracle.flat(exact.diagonal())) < 1e-9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name, device):
    model, inputs = ZOO[name].make()
    assert_exact(model.to(device), [inputs[:2], inputs[2:], inputs[1:2], inputs])


def test_batches_of_changing_form(model):
    assert_exact(model, batches((4,), (3,), (0,), (4, 2), (1, 2), (4, 5), (4,), (1,)))


def test_masks_in_some_batches(model):
    def forward(model, batch):
        return model(batch) if len(batch) == 3 else (model(batch), batch[..., 0] > 0)

    assert_exact(model, batches((4, 2), (3, 2), (5, 2)), forward=forward)


def test_inputs_with_the_examples_on_axis_one(model):
    data = batches((2, 4), (2, 4), (4, 4), (4, 4))
    assert_exact(model, data, forward=lambda model, batch: model(batch).transpose(0, 1))


def test_outputs_whose_length_depends_on_the_data(model):
    data = [
        {"x": x, "lengths": torch.full((4,), n)}
        for x, n in zip(batches(*[(4, 3)] * 3), (2, 2, 3), strict=True)
    ]
    assert_exact(model, data, forward=lambda model, batch: model(batch["x"][:, : batch["lengths"].max()]))


def test_a_model_that_changes_with_the_batch_size(model):
    def forward(model, batch):
        return model(batch) * (2 if len(batch) == 5 else 1)

    assert_exact(model, batches((4,), (5,), (3,), (5,)), forward=forward)


def test_a_stream_that_fills_one_tensor_again_and_again(model):
    data = batches(*[(4,)] * 5)
    buffer = torch.empty_like(data[0])
    assert_exact(model, data, given=(buffer.copy_(batch) for batch in data))


@pytest.mark.parametrize(("width", "held"), [(3, 32), (2**19, 4)], ids=["by batches", "by numbers"])
def test_no_run_is_larger_than_a_batch_and_the_pool_is_bounded(model, width, held):
    sizes, calls = [], []
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    batch = torch.randn(8, 1).expand(8, width).half()

    def stream():
        for _ in range(2 * held + 1):
            calls.append(sizes.count(8))  # without the engine's checks
            yield batch

    im.fisher(model, stream(), "categorical", estimator=STRICT, forward=lambda m, x: m(x[:, :3].double()))
    assert max(sizes) == 8
    reruns = torch.tensor(calls).diff()[1:] > 1
    assert (reruns.nonzero()[:, 0] + 2).tolist() == [held, 2 * held]


@pytest.mark.parametrize("layer", [1, 2], ids=["activations", "the tensor that the output is cut from"])
def test_a_pool_keeps_nothing_else_alive(model, layer):
    storages, alive = [], []

    def watch(module, inputs, output):
        if len(output) > 2:  # not the engine's checks
            alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(output.untyped_storage()))

    model[layer].register_forward_hook(watch)
    data = batches(*[(8, 5)] * 40)
    im.fisher(model, data, "categorical", estimator=STRICT, forward=lambda model, batch: model(batch)[:, -1])
    assert len(alive) >= 80
    assert max(alive) == 0


def test_examples_without_information_get_next_to_no_passes_after_the_pilot():
    model = nn.Linear(3, 8).double()
    model.weight.data[:, 0] = 3 * torch.arange(8)
    inputs = torch.randn(2000, 3, dtype=torch.float64)
    inputs[:, 0] = 3 * (torch.arange(2000) % 10 > 0)

    def passes(data):
        info = im.fisher(model, data, "categorical", estimator=im.Adaptive(0.1))
        assert info.converged
        return info.provenance.passes - 1  # less the look

    apart = [batch if number % 2 else (batch,) for number, batch in enumerate(inputs.split(100))]
    assert passes(inputs.split(100)) < 0.8 * passes(apart)


def test_weights_and_distances_stay_with_their_examples(model):
    data = [(x, torch.rand(len(x)).mul(3).floor(), torch.rand(len(x), 4)) for x in batches((5,), (4,), (5,))]
    assert_exact(model, data, weights=lambda batch: batch[1])
    distance = im.distances.Ordinal(lambda batch: batch[2])
    found, exact = (
        oracle.flat(
            im.energetic(model, data, "categorical", distance=distance, estimator=estimator).diagonal()
        )
        for estimator in (STRICT, im.Exact())
    )
    assert oracle.distance(found, exact) < 1e-9
