import re

from click.testing import CliRunner

from infometric.cli import main
from infometric.demo.digits import load_digits


def test_the_digits_are_the_whole_set():
    images, labels = load_digits()
    assert images.shape == (1797, 1, 8, 8)
    assert (images.min(), images.max()) == (0, 1)
    assert labels.bincount().tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_the_demo_shows_honest_errors_and_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["demo"], catch_exceptions=False)
    assert "Alpaydin" in result.stdout
    rows = re.findall(r"^(conv1|conv2|fc1|fc2|total) (.*)$", result.stdout, re.MULTILINE)
    assert len(rows) == 5
    for _, cells in rows:
        claimed, probe, score, empirical = (float(cell.strip("%")) for cell in cells.split()[-4:])
        assert probe <= claimed <= 3 * probe
        assert 3 * probe < min(score, empirical)
    assert "conv2" in (tmp_path / "infometric-demo.html").read_text(encoding="utf-8")
