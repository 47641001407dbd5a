"""Maps that read the same tensor multiply it once, and each still gets its own factor."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.accumulate import grams
from infometric.accumulate.shared_inputs import assign_sums
from infometric.engine import rotation
from infometric.run import pullback
from tests import oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
HEADS = ("a", "b", "c", "d")


class Heads(nn.ModuleDict):
    """Four maps of one input, the last with a bias. Each is used at the positions that its gate is open."""

    def __init__(self):
        super().__init__({name: nn.Linear(3, 2, bias=name == "d") for name in HEADS})

    def forward(self, inputs, gates):
        return torch.cat(
            [self[name](inputs) * gates[..., n, None] for n, name in enumerate(HEADS)], 1
        ).flatten(1)


def batch(*closed, dtype=torch.float64):
    """Two examples of four positions. ``closed`` has pairs of a head and the positions that it skips."""
    gates = torch.ones(2, 4, len(HEADS), dtype=dtype)
    for name, positions in closed:
        gates[:, positions, HEADS.index(name)] = 0
    return {"inputs": torch.randn(2, 4, 3).to(dtype), "gates": gates}


def varied(dtype=torch.float64):
    closed = [
        [],
        [("a", [1])],
        [("b", [2]), ("c", [2])],
        [("a", [0, 1, 2, 3])],
        [(n, [3]) for n in HEADS],
        [],
    ]
    return [batch(*pairs, dtype=dtype) for pairs in closed]


def compute(model, batches, structure="kfac", **options):
    options |= {"forward": lambda model, batch: model(**batch), "estimator": im.Exact()}
    return im.fisher(model, batches, "gaussian", structure=structure, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
@pytest.mark.parametrize("order", [1, -1])
def test_each_map_counts_its_own_positions(device, structure, order):
    """The outputs of different heads and positions are independent, so KFAC is the exact Fisher."""
    model, batches = Heads().double(), varied()[1:][::order]
    examples = [{key: value[n, None] for key, value in each.items()} for each in batches for n in range(2)]
    expected = oracle.fisher(model, examples, oracle.gaussian, call=lambda model, batch: model(**batch))
    assert oracle.distance(compute(model.to(device), batches, structure).to_dense().cpu(), expected) < 1e-12


def test_directions_in_several_chunks_change_nothing(monkeypatch):
    model, batches = Heads().double(), varied()[:2]
    expected = compute(model, batches).to_dense()
    monkeypatch.setattr(pullback, "tile_size", lambda device: 8)
    assert oracle.distance(compute(model, batches).to_dense(), expected) < 1e-12


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda)],
)
def test_an_input_is_multiplied_once(device, dtype, monkeypatch):
    """The map with a bias has a larger factor, and so a product of its own."""
    added, rotated = [], []
    add, rotate = grams.GramSum.add, rotation._rotate_factor
    monkeypatch.setattr(grams.GramSum, "add", lambda total, x: added.append(x.shape[-1]) or add(total, x))
    monkeypatch.setattr(
        rotation, "_rotate_factor", lambda x, *rest: rotated.append(x.shape[-1]) or rotate(x, *rest)
    )
    short = {key: value[:, :2] for key, value in batch(dtype=dtype).items()}
    compute(Heads().to(device, dtype), [short], "ekfac")
    assert sorted(added) == [2, 2, 2, 2, 3, 3]
    assert sorted(rotated) == [2, 2, 2, 2, 3, 4]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda)],
)
def test_a_resumed_run_has_the_same_bits(device, dtype, tmp_path):
    model = Heads().to(device, dtype)
    batches = [{key: value[:1] for key, value in each.items()} for each in varied(dtype)]  # whose rows wait

    def interrupted():
        yield from batches[:3]
        raise InterruptedError

    with pytest.raises(InterruptedError):
        compute(model, interrupted(), checkpoint=im.Checkpoint(tmp_path, every=0))
    assert any(tmp_path.iterdir())
    resumed = compute(model, iter(batches), checkpoint=tmp_path)
    assert torch.equal(resumed.to_dense(), compute(model, batches).to_dense())


def test_merged_sums_give_the_whole_and_do_not_multiply(monkeypatch):
    """The optimizer merges each step's sums into its average, in whatever groups that step found."""
    accumulators = []
    monkeypatch.setattr(
        "infometric.accumulate.kfac.KfacAccumulator.conclude",
        lambda self, provenance, replay: accumulators.append(self) or self.finalize(provenance),
    )
    model, batches = Heads().double(), varied()
    whole = compute(model, batches)
    for each in batches:
        compute(model, [each])
    unbroken, merged, *others = accumulators
    for other in others:
        merged.merge(other)
    assert merged.sums.keys() == unbroken.sums.keys()
    assert oracle.distance(merged.finalize(whole.provenance).to_dense(), whole.to_dense()) < 1e-12


@pytest.mark.parametrize(
    ("readers", "existing", "expected"),
    [
        ("qkv", [], ["qkv"]),
        ("qkv", ["q", "k", "v"], ["qkv"]),
        ("qkv", ["kv"], ["kv", "q"]),
        ("kv", ["qkv"], ["k", "v"]),
        ("qkv", ["qk", "kv"], ["qk", "v"]),  # as two ranks may have found
    ],
)
def test_each_reader_is_in_one_sum(readers, existing, expected):
    assert assign_sums(readers, map(tuple, existing)) == list(map(tuple, expected))
