import gzip
import struct
from pathlib import Path

import pytest
import torch

import infometric as im
from examples import appendix_g
from tests.oracle import distance

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def write_idx(path, tensor):
    raw = (
        struct.pack(f">3sB{tensor.ndim}I", b"\0\0\x08", tensor.ndim, *tensor.shape) + tensor.numpy().tobytes()
    )
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


def test_the_command_draws_five_figures_from_plain_and_gzipped_files(tmp_path, capsys):
    images, labels = torch.randint(256, (16, 28, 28), dtype=torch.uint8), torch.arange(16).byte() % 10
    for split, suffix in [("train", ""), ("t10k", ".gz")]:
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{suffix}", labels)
        assert torch.equal(appendix_g.read_idx(tmp_path, f"{split}-images-idx3-ubyte"), images)
    appendix_g.main(
        ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--width", "1", "--draws", "20"]
    )
    assert "16 to train on" in capsys.readouterr().out
    assert [path.read_bytes()[1:4] for path in (tmp_path / "out").iterdir()] == [b"PNG"] * 5


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_real_idx_files_are_read():
    _, (images, labels), (test_images, _) = appendix_g.load(FASHION)
    assert (images.shape, test_images.shape) == ((60_000, 1, 28, 28), (10_000, 1, 28, 28))
    assert labels.bincount().tolist() == [6000] * 10


def test_missing_and_broken_files_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="has no train-images"):
        appendix_g.load(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">3sB3I", b"\0\0\x08", 3, 5, 28, 28))
    with pytest.raises(SystemExit, match="not a whole IDX file"):
        appendix_g.load(tmp_path)


def test_the_network_is_the_papers():
    assert sum(parameter.numel() for parameter in appendix_g.network(32).parameters()) == 1_199_882


def test_the_figures_quantities_are_what_they_claim():
    at = im.expand(
        appendix_g.network(1).double(), torch.randn(1, 1, 28, 28).double(), "categorical", params="0.*"
    )
    study = appendix_g.Study("random", at, at.draw(30))
    estimates = torch.stack([at.estimate(label, alpha=0) for label in study.labels.split(1)])
    assert distance(study.sampled_variance(0), estimates.var(0)) < 1e-9
    gaps = torch.stack([at.estimate(label, 1) - at.estimate(label, 0) for label in torch.arange(10).split(1)])
    expected = at.output[0].exp() @ gaps.square().sum((1, 2)) / 4
    assert distance(study.distances([4])[1][0] ** 2, expected) < 1e-9
    # The ratio below 1 is variance over bound, as the paper's text has it, and not its captions' inverse.
    assert (at.variance(im.Score()) / im.bounds.score_entries(at)).max() < 1
