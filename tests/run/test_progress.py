from types import SimpleNamespace

import pytest

from infometric.run import progress
from infometric.run.progress import progress_bar


def shown(capsys, batches, show):
    with progress_bar(batches, show) as advance:
        for _ in range(5):
            advance()
    captured = capsys.readouterr()
    assert not captured.out
    return captured.err


@pytest.mark.parametrize("show", [None, False])
def test_a_log_gets_nothing_unasked(capsys, monkeypatch, show):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert shown(capsys, 5, show) == ""


@pytest.mark.parametrize(
    ("total", "seconds", "expected"),
    [
        (3, 1, ["1/3, about 0:00:02 left", "3/3"]),
        (3, 600, ["1/3, about 0:20:00 left", "2/3, about 0:10:00 left", "3/3"]),
        (None, 20, ["1, 20 s each", "3, 20 s each"]),
    ],
)
def test_a_log_gets_a_few_lines_with_the_time_left(capsys, monkeypatch, total, seconds, expected):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress_bar(total, True) as advance:
        for _ in range(3):
            now += seconds
            advance()
    assert capsys.readouterr().err.splitlines() == [f"batches: {line}" for line in expected]


def test_batches_that_a_resumed_run_skips_do_not_shorten_the_time_left(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress_bar(1000, True) as advance:
        for seconds in [1 / 128] * 900 + [30] * 2:
            now += seconds
            advance()
    assert capsys.readouterr().err.splitlines()[-1] == "batches: 902/1,000, about 0:49:00 left"


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in shown(capsys, 5, True)
