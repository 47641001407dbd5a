import pytest
import torch
from torch import nn

import infometric as im
from infometric.metric.block_diagonal import approximate_weighted_sum
from tests import oracle
from tests.cases import STRUCTURES, compute, network
from tests.zoo import ZOO


@pytest.mark.parametrize("structure", STRUCTURES)
def test_it_minimises_the_weighted_quadratics(structure):
    infos, states = (
        [compute(structure, seed) for seed in (0, 1)],
        [network(s)[0].state_dict() for s in (0, 1)],
    )
    first, second = (
        w * (info.to_dense() + 0.5 * torch.eye(53)) for w, info in zip((1, 3), infos, strict=True)
    )
    expected = torch.linalg.solve(
        first + second, first @ oracle.flat(states[0]) + second @ oracle.flat(states[1])
    )
    assert oracle.distance(oracle.flat(im.merge(states, infos, weights=[1, 3], damping=0.5)), expected) < 1e-8


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_the_preconditioner_is_exact_for_one_kronecker_product(structure):
    model, inputs = nn.Linear(4, 3).double(), torch.randn(9, 4).double()
    info = im.fisher(model, inputs, "gaussian", structure=structure, estimator=im.Exact())
    assert (
        oracle.distance(
            approximate_weighted_sum([info, 3 * info], [0.5, 0.5]).to_dense(), 2 * info.to_dense()
        )
        < 1e-12
    )


def test_structures_can_be_mixed():
    infos, states = [compute("kfac"), compute("implicit", 1)], [network(s)[0].state_dict() for s in (0, 1)]
    merged = oracle.flat(im.merge(states, infos, damping=1))
    changes = [merged - oracle.flat(state) for state in states]
    assert sum(info @ change + change for info, change in zip(infos, changes, strict=True)).norm() < 1e-8


def test_where_no_weight_speaks_it_is_the_plain_average():
    models = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2)]
    for model in models:
        model(torch.randn(4, 2))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    models[1](torch.randn(4, 2))
    inputs = [torch.tensor([[1.0, 0.0]]), torch.zeros(1, 2)]
    infos = [im.fisher(m, x, "gaussian", params="0.weight") for m, x in zip(models, inputs, strict=True)]
    first, second = (model.state_dict() for model in models)
    merged = im.merge([first, second], infos)
    torch.testing.assert_close(merged["0.weight"][:, 0], first["0.weight"][:, 0])
    torch.testing.assert_close(merged["0.weight"][:, 1], (first["0.weight"] + second["0.weight"])[:, 1] / 2)
    for name in ("0.bias", "1.running_mean", "mask"):
        torch.testing.assert_close(merged[name], (first[name] + second[name]) / 2)
    assert merged["1.num_batches_tracked"] == 1
    models[0].load_state_dict(merged)


def test_tied_weights_stay_tied():
    (first, inputs), (second, _) = ZOO["tied"].make(), ZOO["tied"].make()
    second.embed.weight.data += 1
    infos = [im.fisher(model, inputs, "categorical") for model in (first, second)]
    merged = im.merge([{k: v.clone() for k, v in m.state_dict().items()} for m in (first, second)], infos)
    assert torch.equal(merged["head.weight"], merged["embed.weight"])
    assert not torch.allclose(merged["head.weight"], first.embed.weight + 0.5)


def test_a_tie_that_another_model_lacks_is_pointed_out():
    (tied, inputs), (untied, _) = ZOO["tied"].make(), ZOO["tied"].make()
    untied.head.weight = nn.Parameter(untied.embed.weight + 1)
    infos = [im.fisher(model, inputs, "categorical", params="embed.*") for model in (tied, untied)]
    with pytest.warns(UserWarning, match=r"untie it .*: head\.weight"):
        im.merge([tied.state_dict(), untied.state_dict()], infos)


def test_buffers_are_not_compared_with_every_parameter(monkeypatch):
    layers = [layer for _ in range(20) for layer in (nn.Linear(2, 2), nn.BatchNorm1d(2))]
    model, compared, equal = nn.Sequential(*layers), [], torch.equal
    info = im.fisher(model, torch.randn(4, 2), "categorical")
    monkeypatch.setattr(torch, "equal", lambda *tensors: compared.append(1) or equal(*tensors))
    im.merge([model.state_dict()] * 2, [info, info])
    assert len(compared) <= len(layers)


def test_bad_arguments_are_named():
    info, state = compute("diagonal"), network()[0].state_dict()
    for states, infos, options, message in [
        ([state], [info, info], {}, "not as many"),
        ([state, state | {"5.bias": torch.ones(2)}], [info, info], {}, "'5.bias'"),
        ([{"w": torch.ones(1)}], [info], {}, "lacks '0.weight'"),
        ([state, state], [info, info], {"weights": [0, 0]}, "not all zero"),
        ([state, state], [info, info], {"weights": 3}, "Give 2 numbers"),
        ([state, state], [info, compute("kfac")], {}, "needs damping"),
        ([state | {"5.bias": torch.ones(3) / 0}, state], [info, info], {}, "merged 5.bias"),
    ]:
        with pytest.raises(im.InfometricError, match=message):
            im.merge(states, infos, **options)


def test_a_buffer_is_not_tied_to_a_parameter_that_starts_from_the_same_constant():
    models = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)).double() for _ in range(2)]
    infos = [im.fisher(m, torch.randn(20, 3).double(), "categorical", structure="dense") for m in models]
    merged = im.merge([model.state_dict() for model in models], infos, damping=1e-3)
    assert (merged["1.weight"] != 1).any()
    assert (merged["1.running_var"] == 1).all()
    assert not merged["1.running_mean"].any()


def test_the_states_of_wrapped_models_keep_their_names():
    models, infos = [network(seed)[0] for seed in (0, 1)], [compute("diagonal", seed) for seed in (0, 1)]
    expected = im.merge([model.state_dict() for model in models], infos)
    merged = im.merge([models[0].state_dict(prefix="module._orig_mod."), models[1].state_dict()], infos)
    torch.testing.assert_close(merged, {f"module._orig_mod.{name}": part for name, part in expected.items()})


@pytest.mark.parametrize(("weights", "expected"), [([1, 1], -torch.inf), ([0, 1], 0)])
def test_an_infinite_buffer_gives_no_nan(weights, expected):
    masks = torch.tensor([-torch.inf, -torch.inf]), torch.tensor([-torch.inf, 0])
    states = [network()[0].state_dict() | {"mask": mask} for mask in masks]
    merged = im.merge(states, [compute("diagonal")] * 2, weights=weights)
    assert merged["mask"].tolist() == [-torch.inf, expected]


def test_a_tensor_that_takes_several_pieces_is_merged_as_one():
    models = [nn.Linear(700, 500, bias=False) for _ in range(2)]
    infos = [im.fisher(model, torch.randn(3, 700), "gaussian", estimator=im.Probe(1)) for model in models]
    first, second = (info.diagonal()["weight"].double() for info in infos)
    expected = (first * models[0].weight + second * models[1].weight) / (first + second)
    torch.testing.assert_close(im.merge([m.state_dict() for m in models], infos)["weight"], expected.float())


@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_heads_that_differ_come_from_the_first_model(structure):
    models = [nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, classes)) for classes in (2, 3)]
    infos = [im.fisher(model, torch.randn(9, 3), "categorical", structure=structure) for model in models]
    states = [models[0].state_dict(), models[1].state_dict() | {"pooler": torch.ones(2)}]
    with pytest.raises(im.ShapeError, match=r"(?s)'2.weight'.*info.select"):
        im.merge(states, infos, damping=1)
    bodies = [info.select("0.*") for info in infos]
    with pytest.warns(UserWarning, match="first model") as caught:
        merged = im.merge(states, bodies, damping=1)
    assert [str(warning.message).split(": ")[1] for warning in caught] == ["2.weight, 2.bias.", "pooler."]
    expected = im.merge([model[:1].state_dict() for model in models], bodies, damping=1)
    torch.testing.assert_close(merged, states[0] | expected)
    with pytest.raises(im.ShapeError, match=r"Metric 1 lacks '0\.bias'"):
        im.merge(states, [bodies[0], bodies[1].select("0.weight")], damping=1)


class Adapted(nn.Linear):
    def __init__(self, rank):
        super().__init__(3, 4)
        self.lora_A, self.lora_B = nn.Linear(3, rank, bias=False), nn.Linear(rank, 4, bias=False)

    def forward(self, inputs):
        return super().forward(inputs) + self.lora_B(self.lora_A(inputs))


@pytest.mark.parametrize("params", ["lora*", "weight"])
@pytest.mark.parametrize("rank", [2, 3])
def test_adapters_are_never_averaged_factor_by_factor(params, rank):
    models = [Adapted(2), Adapted(rank)]
    infos = [im.fisher(model, torch.randn(9, 3), "categorical", params=params) for model in models]
    with pytest.raises(im.ArgumentError, match="merge_and_unload"):
        im.merge([model.state_dict() for model in models], infos)


def test_adapters_that_share_a_factor_merge_as_their_changes_do():
    first, second = Adapted(2), Adapted(2)
    second.lora_A = first.lora_A
    info = im.fisher(first, torch.randn(9, 3), "categorical", params="lora*")
    merged = im.merge([first.state_dict(), second.state_dict()], [info, info])
    expected = sum(model.lora_B.weight @ model.lora_A.weight for model in (first, second)) / 2
    torch.testing.assert_close(merged["lora_B.weight"] @ merged["lora_A.weight"], expected)


def test_margins_merge_entry_by_entry_with_no_damping():
    infos, states = [compute("margins"), compute("diagonal", 1)], [network(s)[0].state_dict() for s in (0, 1)]
    first, second = (oracle.flat(info.diagonal()) for info in infos)
    expected = (first * oracle.flat(states[0]) + second * oracle.flat(states[1])) / (first + second)
    assert oracle.distance(oracle.flat(im.merge(states, infos)), expected) < 1e-12
