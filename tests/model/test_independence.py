"""Rounding is told from mixing and from randomness, in half precision too, and at little memory."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import infometric as im
from tests import oracle
from tests.zoo import Net, lin


def network(middle, offset=0, dtype=torch.bfloat16):
    return Net(lambda m, x: m.b(middle(m.a(x).relu())) + offset, a=lin(8, 64), b=lin(64, 5)).to(dtype)


def run(model, examples=8, family="categorical"):
    return im.fisher(model, 3 * torch.randn(examples, 8).to(model.a.weight.dtype), family)


OWN = np.random.default_rng(0)
NOISES = {
    "dropout": lambda h: F.dropout(h, 0.5),
    "light_dropout": lambda h: F.dropout(h, 0.02),
    "own_generator": lambda h: h * torch.from_numpy(OWN.random(h.shape) > 0.3),
}


@pytest.mark.parametrize("examples", [1, 8])
@pytest.mark.parametrize("family", ["categorical", "gaussian"])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, -60), (torch.float16, 900), (torch.float32, 1e3)]
)
@pytest.mark.parametrize("noise", NOISES)
def test_an_offset_hides_no_randomness(noise, dtype, offset, family, examples):
    with pytest.raises(im.ModelError, match="different outputs"):
        run(network(NOISES[noise], offset, dtype), examples, family)


@pytest.mark.parametrize("offset", [0, 1e5])
def test_randomness_that_shows_only_in_the_gradients(offset):
    model = network(NOISES["dropout"], offset)
    if not offset:
        nn.init.zeros_(model.b.weight)
    with pytest.raises(im.ModelError, match="different outputs or gradients"):
        run(model)


def test_a_draw_that_is_not_used_is_no_randomness():
    assert not run(network(lambda h: h + 0 * torch.rand(()), -60)).notes


@pytest.mark.parametrize("offset", [0, -20])
@pytest.mark.parametrize("mix", [lambda h: h - h.mean(0), lambda h: h + 0.5 * h.flip(0).detach()])
def test_mixing_in_bfloat16_is_refused(mix, offset):
    with pytest.raises(im.MixingError):
        run(network(mix, offset))


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize("lengths", [[3, 6, 9, 12], [12, 5, 12, 12], [12, 7]])
def test_kernels_that_round_by_shape_and_mask(lengths, offset):
    config = hf.LlamaConfig(
        vocab_size=600,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    model = hf.LlamaForCausalLM(config).bfloat16()
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()

    def forward(model, batch):
        logits, mask = model(**batch).logits, batch["attention_mask"]
        kernel = torch.Generator().manual_seed(2 * len(mask) + int(mask.all()))
        errors = 0.04 * logits.detach().std() * torch.randn(logits.shape[1:], generator=kernel)
        return logits + errors.bfloat16() + offset

    batch = {"input_ids": torch.randint(600, mask.shape), "attention_mask": mask}
    assert not im.fisher(model, [batch], "categorical", forward=forward).notes


@pytest.mark.parametrize(("examples", "graphs"), [(1, [1]), (2, [2, 1]), (6, [6, 2])])
def test_reruns_build_a_graph_only_for_a_small_part(examples, graphs):
    def watch(h):
        sizes.extend([len(h)] * h.requires_grad)
        return h * (1 + 0.01 * (len(h) == examples))  # as rounding might

    sizes = []
    run(network(watch), examples)
    assert sizes == graphs


@pytest.mark.parametrize("examples", [1, 2, 4])
def test_a_model_that_differentiates_itself(examples):
    def force(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model.fc(x).tanh().sum(), x, create_graph=True)[0]

    model, inputs = Net(force, fc=lin()).double(), torch.randn(examples, 4, dtype=torch.float64)
    info = im.fisher(model, inputs, "gaussian", estimator=im.Exact())
    truth = oracle.fisher(model, inputs, oracle.gaussian)
    assert not info.notes
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-12
