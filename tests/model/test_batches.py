"""Forms of data, and models whose batches cannot simply be cut along axis 0."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import infometric as im
from infometric.engine import engine, gradients
from infometric.run import pullback
from tests import oracle
from tests.zoo import ZOO, Net, Power, around, lin


def assert_exact(info, truth):
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-10


FORMS = {
    "tensor": lambda x, y: x,
    "array": lambda x, y: x.numpy(),
    "split": lambda x, y: x.split(4),
    "arrays": lambda x, y: [x[:4].numpy(), x[4:].numpy()],
    "halves": lambda x, y: x.split(3),
    "generator": lambda x, y: (batch for batch in x.split(4)),
    "pairs": lambda x, y: [(x, y)],
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 4, shuffle=True),
    "mapping": lambda x, y: {"x": x, "labels": y},
    "with_an_empty_batch": lambda x, y: [x[:0], x],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form):
    model, inputs = around(lambda m, h: h).double(), torch.randn(6, 4, dtype=torch.float64)
    info = im.fisher(model, FORMS[form](inputs, torch.zeros(6, dtype=torch.long)), "categorical")
    assert info.examples == 6
    assert_exact(info, oracle.fisher(model, inputs))


@pytest.mark.parametrize("examples", [2, 3, 4])
def test_sequence_first_input(examples):
    model = Net(lambda m, x: m.head(m.act(m.rnn(x)[0][-1])), rnn=nn.RNN(4, 4), act=Power(), head=lin(4, 3))
    inputs = torch.randn(examples, examples, 4, dtype=torch.float64)
    assert_exact(im.fisher(model.double(), [inputs], "categorical"), oracle.fisher(model, inputs.split(1, 1)))


class Opaque:
    def __init__(self, inputs):
        self.inputs = inputs


@dataclass
class Record:
    inputs: torch.Tensor


@pytest.mark.parametrize("wrap", [Opaque, Record])
@pytest.mark.parametrize("size", [2, 5])
def test_batches_of_a_users_own_class(wrap, size):
    model, inputs = ZOO["experts"].make()
    batches = [wrap(part) for part in inputs.split(size)]
    info = im.fisher(model, batches, "categorical", estimator=im.Exact(), forward=lambda m, b: m(b.inputs))
    assert bool(info.notes) == (wrap is Opaque)
    assert_exact(info, oracle.fisher(model, inputs))


def test_graphs_of_different_sizes_in_one_batch():
    def pool(model, batch):
        nodes, graph = batch
        hidden = model.stem(nodes).tanh()
        return model.head(hidden.new_zeros(int(graph.max()) + 1, 4).index_add(0, graph, hidden))

    model, nodes = around(None).double(), torch.randn(6, 4, dtype=torch.float64)
    # Regular at first, so that nothing learnt from the first batch may be trusted on the second.
    graphs = [torch.tensor([0, 0, 1, 1, 2, 2]), torch.tensor([0, 0, 0, 1, 2, 2])]
    info = im.fisher(model, [(nodes, graph) for graph in graphs], "categorical", forward=pool)
    alone = [(nodes[graph == n], graph[graph == n] * 0) for graph in graphs for n in range(3)]
    assert_exact(info, oracle.fisher(model, alone, call=pool))
    assert info.paths["stem.weight"] == "linear"


def test_two_graphs_are_not_cut_along_their_edge_list():
    def call(model, batch):
        nodes, (source, target), graph = batch
        hidden = model.stem(nodes)
        hidden = hidden.index_add(0, target, hidden[source]).tanh()
        return model.head(hidden.new_zeros(int(graph.max()) + 1, 4).index_add(0, graph, hidden))

    model, nodes = around(None).double(), torch.randn(6, 4, dtype=torch.float64)
    edges, graph = torch.tensor([[0, 1, 0], [1, 2, 2]]), torch.arange(6) // 3
    info = im.fisher(model, [(nodes, torch.cat([edges, edges + 3], 1), graph)], "categorical", forward=call)
    assert_exact(info, oracle.fisher(model, [(part, edges, graph[:3]) for part in nodes.split(3)], call=call))


def test_more_examples_than_there_are_tags():
    model = around(lambda m, h: h.flip(0).roll(1, 1).flip(0)[:, [1, 0, 3, 2]]).double()
    inputs = torch.randn(40, 4, dtype=torch.float64)
    assert_exact(im.fisher(model, [inputs], "categorical"), oracle.fisher(model, inputs))


@pytest.mark.parametrize("name", ["tied", "conv_grouped", "class_token", "experts", "weight_norm", "mlp"])
@pytest.mark.parametrize("error", ["dataset", "population"])
def test_tiling_and_grouping_change_nothing(name, error, monkeypatch):
    model, inputs = ZOO[name].make()
    options = {"family": "categorical", "error": error, "estimator": im.Probe(3)}
    whole = im.fisher(model, inputs, **options)
    monkeypatch.setattr(gradients.base, "tile_size", lambda device: 8)
    monkeypatch.setattr(pullback, "tile_size", lambda device: 0)
    monkeypatch.setattr(pullback, "_MAX_ELEMENTS_IN_ONE_CHUNK", 0)
    monkeypatch.setattr(engine, "_MAX_MATERIALISED", 50)
    pieces = im.fisher(model, inputs, **options)
    torch.testing.assert_close(pieces.diagonal(), whole.diagonal(), rtol=1e-9, atol=1e-20)
    torch.testing.assert_close(pieces.stderr(), whole.stderr(), rtol=1e-6, atol=1e-12)


def test_params_and_paths():
    model, inputs = ZOO["tied"].make()
    model.spare = lin()
    model.mix.bias.requires_grad_(False)
    info = im.fisher(
        model, inputs, "categorical", estimator=im.Exact(), params=["spare.b*", "mix.bias", "head.weight"]
    )
    assert info.paths == {"embed.weight": "embedding+linear", "mix.bias": "linear", "spare.bias": "unused"}
    assert_exact(info, oracle.fisher(model, inputs, names=list(info.paths)))


def test_a_mask_hides_even_nan():
    model, inputs = ZOO["sequences"].make()
    mask = torch.tensor([True, False, True, False]).expand(len(inputs), 4)

    def forward(model, batch):
        return model(batch[0]).masked_fill(~batch[1][..., None], torch.nan), batch[1]

    info = im.fisher(model, [(inputs, mask)], "categorical", estimator=im.Exact(), forward=forward)
    assert_exact(info, oracle.fisher(model, inputs[:, ::2]))


def test_classes_on_another_axis():
    model, inputs = nn.Conv2d(2, 3, 2).double(), torch.randn(3, 2, 3, 3, dtype=torch.float64)
    info = im.fisher(model, inputs, im.families.Categorical(dim=1), estimator=im.Exact())
    assert_exact(info, oracle.fisher(model, inputs, call=lambda m, x: m(x).movedim(1, -1)))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("forward", [None, lambda model, batch: model(batch)])
def test_squeeze_may_take_the_axis_of_a_last_example(outputs, forward):
    model, inputs = (
        Net(lambda m, x: m.fc(x).squeeze(), fc=lin(4, outputs)).double(),
        torch.randn(7, 4).double(),
    )
    info = im.fisher(model, inputs.split(3), "gaussian", estimator=im.Exact(), forward=forward)
    assert info.examples == 7
    assert_exact(info, oracle.fisher(model, inputs, oracle.gaussian))


EMPTY = {
    "tensors": lambda x: x,
    "arrays": lambda x: x.numpy(),
    "pairs": lambda x: [x, torch.zeros(len(x), dtype=torch.long)],
    "mappings": lambda x: {"x": x, "labels": [0] * len(x)},
    "bare_lists": lambda x: x if len(x) else [],
    "bare_mappings": lambda x: {"x": x} if len(x) else {},
}


def flattening():
    return Net(lambda m, x: m.fc(x.view(len(x), -1)), fc=lin(4, 3)).double()


@pytest.mark.parametrize("sizes", [[0, 3, 3], [3, 0, 0, 3], [3, 3, 0]])
@pytest.mark.parametrize("form", EMPTY)
def test_empty_batches_are_passed_over(form, sizes):
    model, inputs = flattening(), torch.randn(6, 2, 2, dtype=torch.float64)
    info = im.fisher(model, map(EMPTY[form], inputs.split(sizes)), "categorical", estimator=im.Exact())
    assert info.examples == 6
    assert_exact(info, oracle.fisher(model, inputs))


@pytest.mark.parametrize(
    "options",
    [
        *({"structure": name, "estimator": im.Exact()} for name in ("dense", "kfac", "ekfac", "implicit")),
        {"estimator": im.Adaptive(1e-6), "forward": lambda model, batch: model(batch)},
    ],
)
@pytest.mark.parametrize("family", ["categorical", "bernoulli"])
def test_empty_batches_in_every_structure(family, options):
    model, inputs = flattening(), torch.randn(6, 2, 2, dtype=torch.float64)
    found, expected = (
        im.fisher(model, inputs.split(sizes), family, **options).to_dense() for sizes in ([0, 3, 0, 3, 0], 3)
    )
    torch.testing.assert_close(found, expected)


def test_nothing_but_empty_batches():
    with pytest.raises(im.DataError, match="no examples"):
        im.fisher(flattening(), [torch.zeros(0, 2, 2)] * 2, "categorical")
