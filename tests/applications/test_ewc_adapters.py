"""The EWC penalty of a model with adapters, against that of the model into which PEFT has merged them."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import infometric as im
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.arange(24).view(6, 4) * 5 % 7


class Net(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.conv = nn.Embedding(7, 4), nn.Conv1d(4, 6, 3, padding=1)
        self.up, self.down = Conv1D(8, 6), nn.Linear(8, 4)
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 7, bias=False)
        nn.init.normal_(self.up.weight)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).mT).mT.contiguous()
        return self.head(self.norm(self.down(self.up(hidden).tanh())))


def fisher(model, **options):
    return im.fisher(model, TOKENS, "categorical", **options)


@pytest.fixture(scope="module")
def base():
    return Net().double()


@pytest.fixture(scope="module")
def info(base):
    return fisher(base, structure="dense")


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def adapt(base, config):
    return train(peft.get_peft_model(copy.deepcopy(base), config))


def lora(*targets, **options):
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options)


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


def expected_penalty(model, anchor, info):
    now, before = model.state_dict(), anchor.state_dict()
    change = oracle.flat({name: now[name] - before[name] for name in info.layout.shapes})
    return float(change @ info.to_dense().double() @ change / 2)


def assert_priced(model, anchor, info):
    """The value is that of the merged model, and so is the slope along a random direction."""
    penalty = im.ewc_penalty(model, anchor, info)
    assert penalty.item() == pytest.approx(expected_penalty(merged(model), anchor, info), rel=1e-6)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(penalty, trained)
    assert all(gradient.any() for gradient in gradients)
    steps = [1e-6 * torch.randn_like(parameter) for parameter in trained]
    for parameter, step in zip(trained, steps, strict=True):
        parameter.data += step
    rise = expected_penalty(merged(model), anchor, info) - penalty.item()
    assert rise == pytest.approx(
        sum((g * step).sum() for g, step in zip(gradients, steps, strict=True)).item(), rel=1e-2
    )


CONFIGS = {
    "lora": lora("embed", "conv", "up", "down"),
    "rslora": lora("down", "up", use_rslora=True, lora_dropout=0.5),
    "dora": lora("embed", "conv", "up", "down", use_dora=True),
    "biases": lora("down", lora_bias=True, bias="all"),
    "saved": lora("down", modules_to_save=["head", "norm"]),
    "tokens": lora("down", trainable_token_indices={"embed": [1, 5]}),
    "parameter": lora(target_parameters=["down.weight"]),
    "loha": peft.LoHaConfig(r=2, target_modules=["down", "conv"]),
    "lokr": peft.LoKrConfig(r=2, target_modules=["down"]),
    "vera": peft.VeraConfig(r=2, target_modules=["down"]),
    "adalora": peft.AdaLoraConfig(init_r=2, total_step=9, target_modules=["down"]),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_is_priced_as_its_merged_weights(base, info, kind):
    assert_priced(adapt(base, copy.deepcopy(CONFIGS[kind])), base, info)


@pytest.mark.parametrize("structure", ["diagonal", "margins", "kfac", "implicit"])
def test_any_structure_prices_an_adapter(base, structure):
    assert_priced(adapt(base, lora("up", "down")), base, fisher(base, structure=structure))


def test_only_the_active_adapters_count(base, info):
    model = adapt(base, lora("up", "down"))
    for name, config in (("second", lora("down", "conv", use_dora=True)), ("idle", lora("head", "down"))):
        model.add_adapter(name, config)
    train(model.requires_grad_())
    model.base_model.set_adapter(["default", "second"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name and "idle" not in name)
    assert_priced(model, base, info)

    model = adapt(base, lora("down", modules_to_save=["head"]))
    penalty = im.ewc_penalty(model, base, info).item()
    with model.disable_adapter():
        assert im.ewc_penalty(model, base, info) == 0
    model.merge_adapter()
    assert im.ewc_penalty(model, base, info).item() == pytest.approx(penalty)


def test_an_adapter_that_is_injected_in_place_with_an_anchor_that_is_no_copy(base, info):
    model = copy.deepcopy(base)
    anchor = model.state_dict()
    wrapped = train(peft.get_peft_model(model, lora("down")))
    expected = expected_penalty(merged(wrapped), base, info)
    assert im.ewc_penalty(model, anchor, info).item() == pytest.approx(expected)
    for follower in (model, wrapped.state_dict()):
        with pytest.raises(im.ArgumentError, match="before it gets an adapter"):
            im.ewc_penalty(wrapped, follower, info)


@pytest.mark.parametrize("params", ["*", "*base_layer*", None])
def test_the_anchor_may_have_a_trained_adapter(base, params):
    """With None the metric is the merged model's, and otherwise the adapted model's."""
    anchor = adapt(base, lora("up", "down"))
    model = train(copy.deepcopy(anchor))
    plain = fisher(merged(anchor), params="*", estimator=im.Exact())
    info = fisher(anchor, params=params, estimator=im.Exact()) if params else plain
    expected = expected_penalty(merged(model), merged(anchor), plain)
    for given in (anchor, anchor.state_dict(), merged(anchor)):
        assert im.ewc_penalty(model, given, info).item() == pytest.approx(expected)

    model.add_adapter("later", lora("down"))
    model.set_adapter("later")
    with pytest.raises(im.ArgumentError, match="other adapters"):
        im.ewc_penalty(model, anchor.state_dict(), plain)


def test_a_metric_of_the_factors_prices_the_factors(base):
    anchor = adapt(base, lora("down", use_dora=True))
    model, info = train(copy.deepcopy(anchor)), fisher(anchor)
    assert im.ewc_penalty(model, anchor, info).item() == pytest.approx(expected_penalty(model, anchor, info))
    with pytest.raises(im.ModelError, match="more than add"):
        im.ewc_penalty(model, anchor, fisher(anchor, params="*base_layer*"))


def test_a_tied_weight_is_priced_whichever_use_is_adapted():
    base = Net(tied=True).double()
    info = fisher(base)
    for target in ("head", "embed"):
        assert_priced(adapt(base, lora(target)), base, info)

    model = adapt(base, lora("head", "embed"))
    with pytest.raises(im.ModelError, match="untied"):
        im.ewc_penalty(model, base, info)
    untied = Net().double()
    untied.load_state_dict(base.state_dict())
    twin = adapt(untied, lora("head", "embed"))
    twin.load_state_dict(model.state_dict())
    info = fisher(untied)
    assert im.ewc_penalty(model, base, info).item() == pytest.approx(
        expected_penalty(merged(twin), untied, info)
    )


def test_half_precision_does_not_round_a_small_update_away():
    base = Net().bfloat16()
    info = fisher(copy.deepcopy(base).float())
    model = adapt(base, lora("down"))
    model.down.lora_B["default"].weight.data *= 1e-3
    expected = expected_penalty(merged(copy.deepcopy(model).float()), copy.deepcopy(base).float(), info)
    with torch.autocast("cpu"):
        assert im.ewc_penalty(model, base, info).item() == pytest.approx(expected, rel=1e-3)


def test_no_folded_weight_is_kept_for_the_backward_pass(base):
    model, info, saved = adapt(base, lora("down", use_dora=True)), fisher(base, params="down.*"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        im.ewc_penalty(model, base, info)
    assert all(tensor.shape != base.down.weight.shape for tensor in saved)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["down"], feedforward_modules=[]),
        peft.OFTConfig(r=2, oft_block_size=0, target_modules=["down"]),
        peft.LNTuningConfig(target_modules=["norm"]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_are_refused_where_the_metric_covers_them(base, info, config):
    model = adapt(base, config)
    with pytest.raises(im.ModelError, match="cannot be priced"):
        im.ewc_penalty(model, base, info)
    assert im.ewc_penalty(model, base, info.select("up.*")) == 0


def test_an_adapter_of_another_library_is_refused(base, info):
    model = copy.deepcopy(base).requires_grad_(False)
    model.down.lora_A, model.down.lora_B = nn.Parameter(torch.ones(2, 8)), nn.Parameter(torch.ones(4, 2))
    with pytest.raises(im.ModelError, match=r"down\.weight, which an adapter changes"):
        im.ewc_penalty(model, base, info)
