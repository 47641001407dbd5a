import numpy as np
import pytest
import torch
import transformers

from infometric.data.opening import open_data
from infometric.hf.options import DataOptions
from infometric.hf.preprocessing import PreparedData, TextPreprocessor
from infometric.quantization.calibration_data import CalibrationBatches


def test_the_sample_covers_all_of_the_data():
    def collate(records, counts):
        return {"input_ids": torch.tensor([[record.row] * 10 for record in records])}

    data = PreparedData(open_data(["a text"] * 12_000), collate)
    batches = CalibrationBatches(data, token_budget=300, min_examples=16, batch_size=None)
    rows = torch.cat([batch["input_ids"][:, 0] for batch in batches])
    assert (rows + 100).div(4000).long().bincount().tolist() == [10, 10, 10]
    assert not batches.has_all_examples


def numbered(lengths, token_budget, seed=0):
    """Batches of examples whose tokens are their own numbers, with some held out."""

    def collate(records, counts):
        sizes = torch.tensor([lengths[record.row - 1] for record in records])
        mask = torch.arange(int(sizes.max())) < sizes[:, None]
        ids = torch.tensor([record.row - 1 for record in records])[:, None].expand_as(mask)
        return {"input_ids": ids, "attention_mask": mask.long()}

    data = PreparedData(open_data(["a text"] * len(lengths)), collate)
    return CalibrationBatches(data, token_budget, 16, None, hold_out=np.random.default_rng(seed))


def numbers(batches):
    return sorted(number for batch in batches for number in batch["input_ids"][:, 0].tolist())


def test_held_out_examples_come_from_all_over_and_are_in_neither_fold():
    batches = numbered([50] * 900, token_budget=2000)
    held_out = numbers(batches.held_out)
    assert np.ptp(np.bincount(np.array(held_out) // 300)) <= 2
    assert 0.3 < np.mean(np.array(held_out) % 2) < 0.7

    training, validation = map(numbers, batches.folds())
    assert len(training) > len(validation) > 0
    assert sorted(training + validation) == numbers(batches)
    assert len(set(training + validation + held_out)) == batches.examples + len(held_out)
    assert numbers(numbered([50] * 900, token_budget=2000, seed=1).held_out) != held_out


@pytest.mark.parametrize(("lengths", "count"), [([9], 0), ([9, 1, 1], 0), ([1, 9, 1, 9], 1), ([9] * 3, 1)])
def test_little_data_keeps_something_to_predict_on_both_sides(lengths, count):
    batches = numbered(lengths, token_budget=None)
    assert [lengths[number] for number in numbers(batches.held_out)] == [9] * count
    assert batches.tokens == 8 * (lengths.count(9) - count)
    assert batches.has_all_examples


def test_long_held_out_examples_are_cut():
    held_out = numbered([20_000] * 40, token_budget=None).held_out
    assert len(numbers(held_out)) > 1
    assert sum(batch["input_ids"].numel() for batch in held_out) < 20_000


def sample(records, token_budget):
    """The batches, and for each example in them its number of tokens and of scored ones."""
    options = DataOptions(records)
    preprocessor = TextPreprocessor(options, options.open(), "causal-lm", "m")
    if "text" in records[0]:
        data = preprocessor.prepare_texts(transformers.ByT5Tokenizer())
    else:
        data = preprocessor.prepare_token_ids(vocabulary_size=8)
    batches = CalibrationBatches(data, token_budget, min_examples=16, batch_size=3)

    sizes = []
    for batch in batches:
        assert batch["attention_mask"][:, -1].any()
        scored = (batch["labels"][:, 1:] != -100).sum(1)
        sizes += zip(batch["attention_mask"].sum(1).tolist(), scored.tolist(), strict=True)
    assert batches.tokens == sum(scored for _, scored in sizes)
    return sizes


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([700] * 40, [128] * 16), ([5000, *[32] * 15], [1568, *[32] * 15]), ([150] * 40, [150] * 16)],
    ids=["all-long", "one-long", "a-little-over"],
)
def test_long_texts_share_the_budget(lengths, expected):
    sizes = sample([{"text": "a" * length} for length in lengths], token_budget=2048)
    assert sizes == [(scored + 1, scored) for scored in expected]


def test_an_answer_after_a_long_prompt_gets_its_share():
    prompts = range(600, 616)
    rows = [{"input_ids": [5] * 900, "completion_mask": [0] * n + [1] * (900 - n)} for n in prompts]
    assert sorted(sample(rows, token_budget=1600)) == [(n + 100, 100) for n in prompts]
    assert sorted(sample(rows, token_budget=None)) == [(900, 900 - n) for n in reversed(prompts)]
