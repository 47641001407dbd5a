import torch

from infometric.data.opening import open_data
from infometric.hf.preprocessing import PreparedData
from infometric.quantization.calibration_data import CalibrationBatches


def test_the_sample_covers_all_of_the_data():
    def collate(records, counts):
        return {"input_ids": torch.tensor([[record.row] * 10 for record in records])}

    data = PreparedData(open_data(["a text"] * 12_000), collate)
    batches = CalibrationBatches(data, token_budget=300, min_examples=16, batch_size=None)
    rows = torch.cat([batch["input_ids"][:, 0] for batch in batches])
    assert (rows + 100).div(4000).long().bincount().tolist() == [10, 10, 10]
    assert not batches.has_all_examples
