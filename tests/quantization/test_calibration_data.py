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
