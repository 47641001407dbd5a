import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import infometric as im
from tests import oracle
from tests.cases import compute, network
from tests.zoo import ZOO, around


def shuffled(estimator, generator=None):
    model, inputs = network()
    loader = DataLoader(TensorDataset(inputs), 5, shuffle=True, generator=generator)
    return im.fisher(model, loader, "categorical", structure="implicit", estimator=estimator, error=None)


@pytest.mark.parametrize("estimator", [im.Probe(1), im.Score(2)])
def test_a_sampled_operator_is_the_dense_matrix_of_the_same_draws(estimator):
    info, dense = (compute(structure, estimator=estimator, error=None) for structure in ("implicit", "dense"))
    vector = torch.randn(53).double()
    assert oracle.distance(info @ vector, dense @ vector) < 1e-12


def test_it_is_one_matrix_under_a_shuffling_loader_and_leaves_the_random_state_alone():
    info, vector = shuffled(im.Probe(1)), torch.randn(53).double()
    first = info @ vector
    torch.manual_seed(5)
    before = torch.get_rng_state()
    assert torch.equal(info @ vector, first)
    assert torch.equal(torch.get_rng_state(), before)
    assert oracle.distance(info.to_dense() @ vector, first) < 1e-12
    assert oracle.distance(info.to_dense().diagonal(), oracle.flat(info.diagonal())) < 1e-12


def test_a_loader_with_its_own_generator_is_refused_unless_nothing_is_drawn():
    vector = torch.randn(53).double()
    with pytest.raises(im.DataError, match="another order"):
        shuffled(im.Probe(1), torch.Generator()) @ vector
    found = shuffled(im.Exact(), torch.Generator()) @ vector
    assert oracle.distance(found, oracle.fisher(*network()) @ vector) < 1e-12


def test_a_model_or_data_that_has_changed_is_refused():
    model, inputs = network()
    info = im.fisher(model, batches := list(inputs.split(4)), "categorical", structure="implicit")
    model[0].bias.data += 1e-6
    with pytest.raises(im.DataError, match="outputs have changed"):
        info @ torch.ones(53)
    batches.pop()
    with pytest.raises(im.DataError, match="had 12 examples"):
        info @ torch.ones(53)


def test_a_product_has_no_side_effects_and_works_without_grad_mode():
    model, inputs = network()
    model(inputs).sum().backward()
    gradient, weight = model[0].weight.grad, model[0].weight
    info, vector = im.fisher(model, inputs, "categorical", structure="implicit"), torch.randn(53).double()
    with torch.inference_mode():
        found = info @ vector.clone()
    assert oracle.distance(found, oracle.fisher(model, inputs) @ vector) < 1e-12
    assert model.training
    assert model[0].weight is weight
    assert weight.grad is gradient


def test_a_part_under_no_grad_has_no_tangent_either():
    model = around(lambda m, h: h + torch.no_grad()(m.stem)(h)).double()
    inputs, vector = torch.randn(6, 4).double(), torch.randn(35).double()
    info = im.fisher(model, inputs, "categorical", structure="implicit")
    assert oracle.distance(info @ vector, oracle.fisher(model, inputs) @ vector) < 1e-12
    assert "forward-mode" in info.notes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["attention", "conv2d", "lstm"])
def test_usual_models_take_the_quick_way_in_every_type(name, dtype):
    model, inputs = ZOO[name].make()
    info = im.fisher(model.to(dtype), inputs.to(dtype), "categorical", structure="implicit")
    vector = 1e-9 * torch.randn(info.layout.size).double()
    expected = oracle.fisher(model, inputs.to(dtype)) @ vector
    assert oracle.distance(info @ vector, expected) < 30 * torch.finfo(dtype).eps
    assert not info.notes


def test_a_preconditioner_saves_iterations_and_too_few_raise():
    info, vector = compute("implicit"), torch.randn(53).double()
    plain = info.solve_with_report(vector, damping=1e-2, rtol=1e-4)
    helped = info.solve_with_report(vector, damping=1e-2, rtol=1e-4, preconditioner=compute("dense"))
    assert helped.iterations == 1 < plain.iterations
    assert plain.residual == pytest.approx(oracle.distance(info @ plain.value + 1e-2 * plain.value, vector))
    with pytest.raises(im.SolveError, match="after 2 iterations"):
        info.solve(vector, damping=1e-2, max_iterations=2)


def test_lanczos_copes_with_low_rank():
    info = im.fisher(nn.Linear(60, 1).double(), torch.randn(2, 60).double(), "gaussian", structure="implicit")
    torch.testing.assert_close(info.eigh(4)[0], torch.linalg.eigvalsh(info.to_dense()).flip(0)[:4])


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(im.ArgumentError, match="no matrix to save"):
        compute("implicit").save(tmp_path / "info.safetensors")
    with pytest.raises(im.ArgumentError, match="Adaptive"):
        compute("implicit", estimator=im.Adaptive())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lanczos_finds_each_copy_of_a_repeated_eigenvalue(dtype):
    torch.manual_seed(0)
    model, inputs = nn.Linear(30, 12).to(dtype), torch.randn(200, 30, dtype=dtype)
    info = im.fisher(model, [inputs], "gaussian", structure="implicit", estimator=im.Exact())
    (values, vectors), matrix, tolerance = info.eigh(10), info.to_dense(), 500 * torch.finfo(dtype).eps
    assert oracle.distance(values, torch.linalg.eigvalsh(matrix).flip(0)[:10]) < tolerance
    assert oracle.distance(matrix @ vectors, vectors * values) < tolerance
    assert oracle.distance(vectors.T @ vectors, torch.eye(10)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_new_order_is_seen_in_batches_without_tensors(dtype):
    model, inputs = network()
    texts, ones = [str(number) for number in range(12)], torch.ones(53)

    def forward(model, batch):
        return model(inputs[[int(text) for text in batch]].to(dtype))

    def product(generator):
        loader = DataLoader(texts, 5, shuffle=True, generator=generator)
        options = {"structure": "implicit", "estimator": im.Probe(1), "forward": forward}
        return im.fisher(model.to(dtype), loader, "categorical", **options) @ ones

    assert torch.equal(product(None), product(None))
    with pytest.raises(im.DataError, match="another order"):
        product(torch.Generator())


def test_new_parameters_are_seen_where_the_outputs_stay_the_same():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), nn.Linear(3, 2))
    info = im.fisher(model, torch.randn(5, 2), "categorical", structure="implicit")
    model[0].weight.data *= 4
    model[2].weight.data /= 4
    with pytest.raises(im.DataError, match="have changed"):
        info @ torch.ones(14)
