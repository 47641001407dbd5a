import pytest

from infometric.run.progress import progress_bar


def shown(capsys, batches, show):
    with progress_bar(batches, show) as advance:
        for _ in range(5):
            advance()
    captured = capsys.readouterr()
    assert not captured.out
    return captured.err


@pytest.mark.parametrize(
    ("batches", "show", "expected"),
    [(5, True, "batches: 1/5\nbatches: 5/5\n"), (None, True, "batches: 1\n"), (5, None, ""), (5, False, "")],
)
def test_a_log_gets_a_few_plain_lines_if_asked(capsys, monkeypatch, batches, show, expected):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert shown(capsys, batches, show) == expected


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in shown(capsys, 5, True)
