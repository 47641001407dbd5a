"""The Kronecker factors against sums from plain autograd, and the steps that use them a group at a time."""

import gc
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn

from infometric.estimators.empirical import Empirical
from infometric.quantization import factor_steps, factors
from infometric.quantization.damping import Damping
from infometric.quantization.factor_steps import FactorSteps, Step
from infometric.quantization.factors import Folds, compute_factors, plan_factors
from infometric.quantization.resuming import SavedSteps
from tests.quantization.models import build

SMALL = {"hidden_size": 16, "head_dim": 8, "intermediate_size": 24}
EXPERTS = SMALL | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LENGTHS = [6, 3, 5, 4]


def folds():
    ids = torch.randint(256, (4, 6), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
    whole = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return Folds(
        *([{key: values[rows] for key, values in whole.items()}] for rows in (slice(2), slice(2, 4)))
    )


def matrices_of(model):
    return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]


class Uses(torch.overrides.TorchFunctionMode):
    """Records each use of a matrix: its name, its index in a stack, and its input and output."""

    def __init__(self, model):
        super().__init__()
        self.places = {}
        for name in matrices_of(model):
            stack = model.get_parameter(name).detach()
            for index, matrix in enumerate(stack.view(-1, *stack.shape[-2:])):
                self.places[matrix.data_ptr()] = name, index
        self.uses = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if func in (nn.functional.linear, nn.functional.embedding, torch.addmm):
            inputs, weight = args[1:] if func is torch.addmm else args[:2]
            self.uses.append((self.places[weight.data_ptr()], func, inputs, len(weight), output))
        return output


def token_gradients(model):
    """For each matrix, the vectors over its rows and its columns whose product is a token's gradient."""
    pairs = defaultdict(list)
    rows = torch.cat([fold[0]["input_ids"] for fold in folds()])
    for ids, length in zip(rows, LENGTHS, strict=True):
        with Uses(model) as recorded:
            logits = model(ids[None, :length]).logits[0]
        loss = nn.functional.cross_entropy(logits[:-1], ids[1:length], reduction="sum")
        gradients = torch.autograd.grad(loss, [use[-1] for use in recorded.uses])
        for (place, func, inputs, height, _), gradient in zip(recorded.uses, gradients, strict=True):
            if func is nn.functional.embedding:
                inputs = nn.functional.one_hot(inputs, height)
            sides = (gradient, inputs) if func is nn.functional.linear else (inputs, gradient)
            pairs[place] += zip(*(side.detach().double().flatten(0, -2) for side in sides), strict=True)
    return pairs


def expected_factor(pairs, axis, size):
    total = torch.zeros(size, size, dtype=torch.float64)
    for pair in pairs:
        vector = pair[axis] * pair[1 - axis].norm()
        if vector.any():
            total += vector.outer(vector) / vector.norm()
    return total


@pytest.fixture
def undamped(monkeypatch):
    """Give every side its factor, without damping."""
    monkeypatch.setattr(factors, "choose_damping", lambda *_, **__: Damping(0, 0.5))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gpt2", {"n_embd": 16, "n_inner": 24}), ("llama", SMALL), ("experts", EXPERTS)],
    ids=["tied and transposed", "untied", "routed"],
)
def test_the_factors_are_sums_over_the_tokens_of_both_folds(undamped, monkeypatch, family, sizes):
    monkeypatch.setattr(factors, "Probe", lambda passes: Empirical())  # whose direction the oracle knows
    model = build(family, **sizes)
    computed = compute_factors(model, folds(), plan_factors(model, matrices_of(model)), 0, False)
    if family == "experts":
        model.set_experts_implementation("eager")
    pairs = token_gradients(model)

    tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    without_tokens = 0
    for name, pair in computed.items():
        is_table = any(model.get_parameter(name) is table for table in tables)
        assert [side is None for side in pair.sides] == [is_table, False]
        is_looked_up = is_table or "wpe" in name  # so there is nothing between its rows
        for axis in [1] if is_looked_up else [0, 1]:
            for index, factor in enumerate(pair.sides[axis]):
                without_tokens += not pairs[name, index]
                expected = expected_factor(pairs[name, index], axis, len(factor)).float()
                torch.testing.assert_close(factor, expected, rtol=0, atol=1e-4 * float(expected.max()))
    assert bool(without_tokens) == (family == "experts")


def test_a_side_that_exceeds_the_budget_gets_no_factor(monkeypatch):
    model = build("llama")
    name = "model.layers.0.mlp.up_proj.weight"
    assert set(plan_factors(model, [name])[name].axes) == {0, 1}
    monkeypatch.setattr(factors, "BUDGET", 4 * 255**2)
    assert plan_factors(model, [name])[name].axes == (1,)


def keep_factors(found, device):
    sides = (side for pair in found.values() for side in pair.sides if side is not None)
    return {str(index): side for index, side in enumerate(sides)}


def factors_in_groups(model, folder):
    steps = [Step([name], keep_factors, name) for name in matrices_of(model)]
    runner = FactorSteps(model, folds(), SavedSteps(folder), seed=0, progress=False)
    runner.run(steps, "Testing")
    return [runner.result(step) for step in steps]


@pytest.mark.parametrize(("family", "sizes"), [("qwen", SMALL), ("experts", EXPERTS)])
def test_groups_keep_to_the_budget_and_do_not_change_a_bit(undamped, monkeypatch, tmp_path, family, sizes):
    model = build(family, **sizes)
    whole = factors_in_groups(model, tmp_path / "whole")
    budget = max(3 * 4 * 24**2, *(plan.bytes for plan in plan_factors(model, matrices_of(model)).values()))
    earlier = []

    def recording(*arguments):
        gc.collect()
        assert all(side() is None for group in earlier for side in group)
        found = compute_factors(*arguments)
        sides = keep_factors(found, None).values()
        assert sum(side.nbytes for side in sides) <= budget
        earlier.append(list(map(weakref.ref, sides)))
        return found

    monkeypatch.setattr(factors, "BUDGET", budget)
    monkeypatch.setattr(factor_steps, "compute_factors", recording)
    torch.testing.assert_close(factors_in_groups(model, tmp_path / "groups"), whole, rtol=0, atol=0)
    assert len(earlier) > 3
