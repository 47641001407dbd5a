"""Models that write to their own weights, and what a run may copy of a large one."""

import copy

import accelerate
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import infometric as im
from tests import oracle
from tests.zoo import Net, lin


def assign(weight):
    weight.data = weight.data / 2


def halve_by_numpy(weight):
    weight.detach().numpy()[...] /= 2


def halve_by_index(weight):
    weight.data[:] = weight / 2


HALVINGS = {
    "in_place": lambda weight: weight.div_(2),
    "data": lambda weight: weight.data.mul_(0.5),
    "view": lambda weight: [row.mul_(0.5) for row in weight.detach()],
    "out": lambda weight: torch.mul(weight, 0.5, out=weight.data),
    "foreach": lambda weight: torch._foreach_mul_([weight.data], 0.5),
    "aten": lambda weight: torch.ops.aten.mul_.Scalar(weight.data, 0.5),
    "index": halve_by_index,
    "assigned": assign,
    "numpy": halve_by_numpy,
}


class Rescaling(nn.Linear):
    def __init__(self, change, once=True):
        super().__init__(4, 3, dtype=torch.float64)
        self.change, self.once, self.done = change, once, False

    def forward(self, x):
        if not self.done:
            with torch.no_grad():
                self.change(self.weight)
            self.done = self.once
        return super().forward(x)


@pytest.mark.parametrize("name", HALVINGS)
def test_a_change_of_weights_is_refused_and_undone(name):
    model, inputs = Rescaling(HALVINGS[name]), torch.randn(6, 4, dtype=torch.float64)
    twin, weight = copy.deepcopy(model), model.weight.clone()
    with pytest.raises(im.ModelError, match="changed its own weights: weight"):
        im.fisher(model, inputs, "categorical")
    assert torch.equal(model.weight, weight)
    assert not model.done
    twin(inputs)
    info = im.fisher(twin, inputs, "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(twin, inputs).diagonal()) < 1e-12


def test_weights_that_keep_changing_are_refused_and_put_back():
    model = Rescaling(HALVINGS["data"], once=False)
    weight = model.weight.clone()
    with pytest.raises(im.ModelError, match="its own weights"):
        im.fisher(model, torch.randn(6, 4, dtype=torch.float64), "categorical")
    assert torch.equal(model.weight, weight)


def test_a_change_at_a_later_batch():
    def late(model, x):
        model.fc.weight.data.mul_(2 if len(x) == 3 else 1)
        return model.fc(x)

    model = Net(late, fc=lin())
    weight = model.fc.weight.clone()
    with pytest.raises(im.ModelError, match="changed its own weights"):
        im.fisher(model, torch.randn(11, 4), "categorical", batch_size=4)
    assert torch.equal(model.fc.weight, weight)


@pytest.mark.parametrize(
    ("change", "params"),
    [(lambda weight: weight.clamp_(-9, 9), None), (HALVINGS["in_place"], "bias")],
)
def test_writes_that_leave_the_selected_weights_alone_get_no_note(change, params):
    model = Rescaling(change)
    weight = model.weight.clone()
    assert not im.fisher(model, torch.randn(6, 4).double(), "categorical", params=params).notes
    assert torch.equal(model.weight, weight)


def test_a_table_with_a_largest_norm_gets_no_note():
    model = Net(lambda m, ids: F.embedding(ids, m.fc.weight, max_norm=0.01), fc=nn.Embedding(4, 4))
    weight = model.fc.weight.clone()
    assert not im.fisher(model, torch.arange(4).view(4, 1), "categorical", batch_size=2).notes
    assert torch.equal(model.fc.weight, weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_write_that_cannot_be_seen_coming_is_refused():
    script = torch.jit.CompilationUnit("def halve(weight: Tensor):\n    weight.div_(2)\n")
    with pytest.raises(im.ModelError, match="could not be undone"):
        im.fisher(Rescaling(script.halve), torch.randn(6, 4).double(), "categorical")


def test_rwkv_is_measured_at_its_stored_weights():
    config = hf.RwkvConfig(vocab_size=5, hidden_size=4, num_hidden_layers=3, rescale_every=1, use_cache=False)
    model, ids = hf.RwkvForCausalLM(config).eval(), torch.randint(5, (2, 3))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    twin, stored = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    info = im.fisher(model, [{"input_ids": ids}], "categorical", estimator=im.Exact())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(ids).logits, twin(ids).logits)

    unscaled = hf.RwkvForCausalLM(hf.RwkvConfig.from_dict(config.to_dict() | {"rescale_every": 0}))
    unscaled.load_state_dict(stored)
    truth = oracle.fisher(unscaled.double(), ids, call=lambda m, ids: m(ids).logits[:, :-1])
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-4


def test_no_large_weight_or_buffer_is_copied():
    class Overriding(nn.Linear):
        def train(self, mode=True):
            return super().train(mode)

    class Clones(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.clone, torch.Tensor.clone):
                sizes.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    model, sizes = Overriding(400, 400), []
    model.register_buffer("packed", torch.zeros(400, 400, dtype=torch.int32))
    model.register_buffer("count", torch.zeros(7))
    with Clones():
        im.fisher(model, torch.randn(2, 400), "categorical", params="bias")
    assert 7 in sizes
    assert max(sizes) < 400**2


def test_a_large_buffer_that_is_written_to_is_put_back():
    model = Net(lambda m, x: m.fc(x + 0 * m.queue.add_(1)[0]), fc=lin())
    model.register_buffer("queue", torch.zeros(2**17))
    im.fisher(model, torch.randn(3, 4), "categorical")
    assert not model.queue.any()


def test_frozen_layers_may_be_offloaded():
    model, inputs = nn.Sequential(lin(), nn.Tanh(), lin(4, 3)).double(), torch.randn(6, 4).double()
    truth = oracle.fisher(model, inputs, names=["2.weight", "2.bias"])
    accelerate.cpu_offload(model[0], torch.device("cpu"))
    info = im.fisher(model, inputs, "categorical", estimator=im.Exact(), params="2.*")
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-12
    assert model[0].weight.is_meta


def test_an_error_shows_a_names_escape_sequence_as_text():
    model = nn.Sequential()
    model.add_module(
        "a\x1b[2J", Net(lambda m, x: F.linear(x, m.fc.weight.data.clamp_(0)) + m.fc(x), fc=lin())
    )
    with pytest.raises(im.ModelError, match=r"a\\x1b\[2J\.fc\.weight"):
        im.fisher(model, torch.randn(3, 4), "categorical")
