"""Margins reach the right rows and columns of a GGUF's tensors, whatever the converter has done."""

import numpy as np
import pytest
import torch

import infometric as im
from infometric.quantization.formats.gguf.matching import TensorMatcher
from infometric.quantization.formats.gguf.reading import GGUFModel
from infometric.quantization.row_sampling import sample_rows
from tests.quantization.conversion import convert, laid_out
from tests.quantization.models import FAMILIES, build, tokenizer


def match_all(model, path, source=None, **conversion):
    convert(source or model, tokenizer(), path / "f16.gguf", **conversion)
    matcher = TensorMatcher(model.named_parameters())
    tensors = GGUFModel.read(path / "f16.gguf").tensors
    return {name: matcher.match(tensor) for name, tensor in tensors.items() if tensor.rows > 1}


def assert_arranged(model, path, change=lambda tensors: tensors, **conversion):
    """The oracle converts a diagonal as it does the weights, and then sums it."""
    matrices = {name: weight.shape for name, weight in model.named_parameters() if weight.ndim > 1}
    diagonal = {name: torch.rand(*s[:-1], 1) * torch.rand(*s[:-2], 1, s[-1]) for name, s in matrices.items()}
    stacks = {name: values.view(1, -1, *values.shape[-2:]).double() for name, values in diagonal.items()}
    margins = {name: (stack.sum(3), stack.sum(2)) for name, stack in stacks.items()}
    expected = change(laid_out(model.config, diagonal))
    matches = match_all(model, path, change=change, **conversion)
    assert matches.keys() == expected.keys()
    for name, match in matches.items():
        rows, columns = match.rearrange_margins(margins)
        assert torch.allclose(rows.flatten().float(), expected[name].sum(-1).flatten(), rtol=1e-4), name
        assert torch.allclose(columns.flatten().float(), expected[name].sum(-2).flatten(), rtol=1e-4), name


@pytest.mark.parametrize("kind", ["F16", "BF16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_transposed_permuted_and_split_tensors_are_found(family, kind, tmp_path):
    assert_arranged(build(family), tmp_path, kind=kind)


def test_so_are_padded_fused_and_shuffled_ones(tmp_path):
    def change(tensors):
        tensors["token_embd.weight"] = torch.nn.functional.pad(tensors["token_embd.weight"], (0, 0, 0, 30))
        tensors["output.weight"] = tensors["output.weight"][:250]
        tensors["blk.0.attn_qkv.weight"] = torch.cat([tensors.pop(f"blk.0.attn_{x}.weight") for x in "qkv"])
        tensors["blk.1.ffn_down.weight"] = tensors["blk.1.ffn_down.weight"].roll(7, 1)
        return {name: tensor + 1 if "norm" in name else tensor for name, tensor in tensors.items()}

    assert_arranged(build("llama"), tmp_path, change)


def test_repeated_layers_experts_and_rows_keep_their_own_margins(tmp_path):
    model = build("experts").requires_grad_(False)
    first, second = model.model.layers
    first.mlp.experts.down_proj[1] = first.mlp.experts.down_proj[0]
    second.load_state_dict(first.state_dict())
    model.model.embed_tokens.weight[200:] = model.model.embed_tokens.weight[5] * 3
    model.model.embed_tokens.weight[7:9] = 0
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    assert_arranged(model, tmp_path)


def scaled_by(factors, power=1):
    return lambda tensors: tensors | {name: tensors[name] * f**power for name, f in factors.items()}


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_folded_multipliers_are_found_and_divide_the_margins(kind, tmp_path):
    signs = torch.randint(2, (64, 1)) * 2 - 1
    factors = {
        "token_embd.weight": torch.tensor(5.66),
        "output.weight": torch.tensor(0.002),  # of which many are subnormal in F16
        "blk.0.attn_q.weight": signs * (0.1 + 3 * torch.rand(64, 1)),  # whose rows are permuted too
        "blk.0.ffn_up.weight": torch.tensor([0.35, 1, 0.95, 2]).repeat_interleave(64)[:, None],
        "blk.1.ffn_down.weight": 2 + torch.rand(1, 256),
        "blk.1.attn_v.weight": torch.tensor(1.01),
    }
    model = build("llama")
    matches = match_all(model, tmp_path, kind=kind, change=scaled_by(factors))
    assert {name for name, match in matches.items() if match.is_scaled} == factors.keys()

    diagonal = {name: torch.rand(len(w), 1) * torch.rand(w.shape[-1]) for name, w in model.named_parameters()}
    margins = {
        name: (d.sum(1)[None, None].double(), d.sum(0)[None, None].double()) for name, d in diagonal.items()
    }
    expected = scaled_by(factors, power=-2)(laid_out(model.config, diagonal))
    weights = scaled_by(factors)(laid_out(model.config, dict(model.named_parameters())))
    for name in factors:
        rows, columns = matches[name].rearrange_margins(margins)
        assert torch.allclose(rows.flatten().float(), expected[name].sum(1), rtol=3e-3), name
        assert torch.allclose(columns.flatten().float(), expected[name].sum(0), rtol=3e-3), name

        (matrix,) = matches[name].matrices
        (mapping,) = matrix.mappings
        source = model.get_parameter(mapping.parameter).movedim(mapping.axis, 0)[mapping.model_lines]
        lines = weights[name].movedim(matrix.axis, 0)[mapping.file_lines]
        assert lines.numel() == weights[name].numel()
        assert torch.allclose(torch.from_numpy(mapping.scales)[:, None] * source, lines, rtol=2e-3), name


def test_trained_scales_and_multiples_of_other_weights_are_not_found(tmp_path):
    factors = {
        "blk.0.attn_v.weight": 1 + 0.1 * torch.randn(32, 1),  # as by IA3
        "blk.0.ffn_up.weight": 0.5 + 0.002 * torch.randn(256, 64),
        "blk.0.ffn_down.weight": 1 + 0.1 * torch.randn(1, 256),
    }
    model = build("llama")
    model.gate = torch.nn.Linear(4096, 2)  # of whose short columns, one is parallel to any other
    other = {"blk.1.gate.weight": torch.randn(2, 32)}
    convert(build("llama"), tokenizer(), tmp_path / "other.gguf", change=lambda _: other)
    short = GGUFModel.read(tmp_path / "other.gguf").tensors["blk.1.gate.weight"]
    assert TensorMatcher(model.named_parameters()).match(short) is None

    del model.gate
    matches = match_all(model, tmp_path, change=scaled_by(factors))
    assert {name for name, match in matches.items() if match is None} == factors.keys()


def test_a_model_in_bfloat16_is_found_in_the_file_of_its_float32_weights(tmp_path):
    source, model = build("gpt2"), build("gpt2")
    model.load_state_dict(source.state_dict())
    assert all(match_all(model.bfloat16(), tmp_path, source).values())


def test_a_slight_fine_tuning_or_one_other_row_is_not_found(tmp_path):
    def change(tensors):
        tensors["blk.0.ffn_up.weight"] = tensors["blk.0.ffn_up.weight"] * (1 + 0.003 * torch.randn(256, 64))
        tensors["output.weight"] = tensors["output.weight"].index_fill(0, torch.tensor(3), 0.01)
        return tensors

    matches = match_all(build("llama"), tmp_path, change=change)
    assert [name for name, match in matches.items() if match is None] == [
        "blk.0.ffn_up.weight",
        "output.weight",
    ]


def test_weights_that_overflowed_are_refused(tmp_path):
    with pytest.raises(im.NonFiniteError, match=r"token_embd\.weight holds NaN or infinity"):
        match_all(
            build("qwen"),
            tmp_path,
            change=lambda tensors: tensors | {"token_embd.weight": torch.full((9, 64), np.inf)},
        )


def test_a_sample_of_rows_gives_the_sum_over_all():
    sizes = torch.randn(2, 2000, dtype=torch.float64).mul(2).exp() * (torch.rand(2, 2000) > 0.2)
    costs = sizes * torch.rand(2, 2000)
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(200):
        indices, weights = sample_rows(sizes, 128, rng)
        estimates.append((costs.gather(1, torch.from_numpy(indices)) * weights).sum(1) / costs.sum(1))
    spread, mean = torch.std_mean(torch.stack(estimates), 0)
    assert (spread < 0.04).all()
    assert ((mean - 1).abs() < 4 * spread / 200**0.5).all()
