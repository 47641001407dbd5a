"""Writers that are killed, or that meet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from infometric.core.files import FileError, atomic_write, lock_output
from tests.processes import ENVIRONMENT

KILLED = """
import os, sys
from infometric.core.files import atomic_write, lock_output
with lock_output(sys.argv[1]), atomic_write(sys.argv[1], folder=sys.argv[2] == "True") as partial:
    (partial / "part" if partial.is_dir() else partial).write_text("half")
    os._exit(9)
"""


@pytest.mark.parametrize("folder", [False, True])
def test_the_next_writer_clears_what_a_killed_one_left(tmp_path, folder):
    target = tmp_path / "out"
    assert subprocess.call([sys.executable, "-c", KILLED, target, str(folder)], env=ENVIRONMENT) == 9
    assert len(list(tmp_path.iterdir())) == 3
    with lock_output(target), atomic_write(target, folder=folder):
        pass
    assert list(tmp_path.iterdir()) == [target]


def test_a_living_writer_is_left_alone(tmp_path):
    with atomic_write(tmp_path / "out") as slow:
        slow.write_text("slow")
        with atomic_write(tmp_path / "out") as quick:
            quick.write_text("quick")
    assert (tmp_path / "out").read_text() == "slow"


def test_a_claim_covers_links_and_no_other_name(tmp_path):
    (tmp_path / "link").symlink_to("out")
    with lock_output(tmp_path / "out"), lock_output(tmp_path / "other"):
        for name in ("link", "out"):
            with pytest.raises(FileError, match="Another run is writing"), lock_output(tmp_path / name):
                pass


def test_an_empty_folder_is_replaced_as_windows_demands_and_a_full_one_is_kept(tmp_path, monkeypatch):
    def as_on_windows(source, target):
        if os.path.isdir(target):
            raise PermissionError(13, "Access is denied")
        os.rename(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    (target := tmp_path / "out").mkdir()
    with atomic_write(target, folder=True) as partial:
        (partial / "first").touch()
    with pytest.raises(FileError), atomic_write(target, folder=True) as partial:
        (partial / "second").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "out"]
