"""What a result records of its origin, through files, pooling and sums."""

import base64
import copy
import itertools
import math
import struct
from dataclasses import replace

import accelerate
import peft
import pytest
import torch
from torch import nn

import infometric as im
from infometric.core.fingerprint import differing_weights, fingerprint_of


def tagger_fisher(model, examples, length, **options):
    return im.fisher(model, torch.randn(examples, length, 3), "categorical", **options)


def test_positions_are_counted_saved_and_pooled(tmp_path):
    model = nn.Linear(3, 4)
    first, second = tagger_fisher(model, 5, 2), tagger_fisher(model, 3, 7, seed=1)
    im.combine([first, second]).save(tmp_path / "info")
    assert im.load(tmp_path / "info").provenance.positions == 5 * 2 + 3 * 7
    assert (2 * first).provenance.positions == 10
    assert (first + second).provenance.positions is None

    second.provenance = replace(second.provenance, positions=None)
    assert im.combine([first, second]).provenance.positions is None


def test_kernels_are_saved_and_pooled(tmp_path):
    model = nn.Linear(3, 4)
    first, second = tagger_fisher(model, 5, 2), tagger_fisher(model, 3, 2, seed=1)
    first.provenance = replace(first.provenance, kernels={"squares": "triton", "probe": "triton"})
    second.provenance = replace(second.provenance, kernels={"squares": "reference"})
    im.combine([first, second]).save(tmp_path / "info")
    assert im.load(tmp_path / "info").provenance.kernels == {"squares": "reference+triton", "probe": "triton"}


def fine_tuned(model, step=1e-4):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += step * torch.randn_like(parameter)
    return model


def network():
    return nn.Sequential(nn.Linear(3, 200), nn.LayerNorm(200), nn.Linear(200, 4))


def test_weighted_examples_have_no_count():
    assert tagger_fisher(nn.Linear(3, 4), 5, 2, weights=lambda batch: 0.5).provenance.positions is None


DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(("saved", "first", "second"), list(itertools.product(DTYPES, repeat=3))[::3])
def test_a_fingerprint_survives_casts_and_tells_a_fine_tune(saved, first, second):
    weight = (0.02 * torch.randn(64, 48, dtype=torch.float64)).to(saved)
    weight[-1, -1] = 1e-7  # which is subnormal in float16
    tuned = (weight + 2e-4 * torch.randn(64, 48)).to(saved)
    recorded = fingerprint_of({"w": weight.to(first)})
    assert not differing_weights(recorded, fingerprint_of({"w": weight.to(second).float()}))
    assert differing_weights(recorded, fingerprint_of({"w": tuned.to(second)})) == ["w"]


@pytest.mark.parametrize("shape", [(), (5,), (33,), (64, 64), (7, 6, 5, 4)])
def test_a_fingerprint_is_what_the_file_format_says_in_any_memory_layout(shape):
    weight = torch.randn(shape)
    size = weight.numel()
    spacing = max(step for step in range(1, max(size // 32, 1) + 1) if math.gcd(step, size) == 1)
    expected = weight.flatten().tolist()[::-spacing][:32][::-1]
    axes = list(reversed(range(len(shape))))
    for tensor in (
        weight,
        weight.permute(axes).contiguous().permute(axes),
        torch.stack([-weight, weight])[1],
    ):
        stored = base64.b64decode(fingerprint_of({"w": tensor})["w"])
        assert list(struct.unpack(f"<{len(expected)}f", stored)) == expected


@pytest.mark.parametrize("structure", ["diagonal", "margins", "kfac", "ekfac", "implicit"])
def test_merge_refuses_the_metric_of_other_weights(structure):
    first = network()
    second = copy.deepcopy(first)
    second[2] = fine_tuned(second[2])  # in a layer that the metrics do not cover
    infos = [tagger_fisher(model, 4, 2, structure=structure, params="0.*") for model in (first, second)]
    states = [first.state_dict(), second.state_dict()]
    with pytest.raises(
        im.ArgumentError, match=r"(?s)Metric 0 .* other weights .* 2\.weight.*check_fingerprints"
    ):
        im.merge(states, infos[::-1], damping=1)
    im.merge(states, infos[::-1], damping=1, check_fingerprints=False)
    im.merge(
        [{name: tensor.bfloat16() for name, tensor in state.items()} for state in states], infos, damping=1
    )


def test_the_fingerprint_is_saved_pooled_and_summed(tmp_path):
    base = network()
    tuned = copy.deepcopy(base)
    tuned[0] = fine_tuned(tuned[0])
    first, second, other = (tagger_fisher(model, 4, 2) for model in (base, base, tuned))
    im.combine([first, second]).select("2.*").save(tmp_path / "info")
    assert im.load(tmp_path / "info").provenance.fingerprint == fingerprint_of(base.state_dict())
    assert list((first + other).provenance.fingerprint) == ["1.weight", "1.bias", "2.weight", "2.bias"]
    with pytest.raises(im.ArgumentError, match="Metric 2 was computed for other weights"):
        im.combine([first, second, other])


def test_offloaded_weights_have_the_same_fingerprint(tmp_path):
    model = network()
    expected = tagger_fisher(model, 4, 2).provenance.fingerprint
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    assert tagger_fisher(model, 4, 2).provenance.fingerprint == expected
    assert len(expected) == 6


@pytest.mark.parametrize("structure", ["diagonal", "dense"])
def test_the_length_of_the_examples_does_not_weight_the_models(structure):
    models = [nn.Linear(3, 4).double() for _ in range(2)]
    tokens = torch.randn(2, 24, 3).double()

    def merged(*lengths, **options):
        infos = [
            im.fisher(
                model, inputs.view(-1, length, 3), "gaussian", structure=structure, estimator=im.Exact()
            )
            for model, inputs, length in zip(models, tokens, lengths, strict=True)
        ]
        return im.merge([model.state_dict() for model in models], infos, **options), infos

    # With positions that do not interact, the same tokens have the same Fisher however they are cut up.
    expected, _ = merged(6, 6, weights=[1, 2], damping=0.5)
    found, infos = merged(12, 3, weights=[1, 2], damping=0.5)
    torch.testing.assert_close(found, expected)

    infos[1].provenance = replace(infos[1].provenance, positions=None, fingerprint={})
    with pytest.warns(UserWarning, match="Metric 1 has no count"):
        im.merge([model.state_dict() for model in models], infos, damping=0.5)


@pytest.mark.parametrize("structure", ["diagonal", "margins", "kfac", "ekfac", "block", "dense"])
def test_a_tensor_without_information_is_named(structure):
    config = peft.LoraConfig(r=2, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(3, 4)), config)
    (note,) = [
        note for note in tagger_fisher(model, 20, 2, structure=structure).notes if "no information" in note
    ]
    assert "0.lora_A.default.weight:" in note
    assert "lora_B" not in note


def test_a_tensor_with_little_information_is_not_named():
    model = nn.Embedding(1000, 4)
    assert not im.fisher(model, torch.tensor([1, 2]), "categorical", estimator=im.Exact()).notes
