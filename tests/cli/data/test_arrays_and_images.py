from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from infometric.cli.data import arrays, images
from infometric.cli.data.columns import Wanted
from infometric.cli.data.opening import open_data
from infometric.core.errors import DataError

VALUES = np.arange(60.0).reshape(5, 3, 4)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4"), VALUES.astype("u1")]
)
def test_rows_however_they_were_saved(tmp_path, monkeypatch, save, array):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 200)
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, array)
    assert np.array_equal([row for record in open_data(path) for row in record.value.values()], VALUES)


def test_labels_are_told_from_inputs(tmp_path):
    np.savez(tmp_path / "a.npz", X=VALUES, y=np.arange(5))
    assert [(list(record.value), record.label) for record in open_data(tmp_path / "a.npz")] == [
        (["X"], n) for n in range(5)
    ]


def test_labels_by_the_users_name(tmp_path):
    np.savez(tmp_path / "a.npz", y=VALUES, digit=np.arange(5))
    *_, last = open_data(tmp_path / "a.npz", Wanted(labelled=True, label="Digit"))
    assert (list(last.value), last.label) == (["y"], 4)
    with pytest.raises(DataError, match="no labels named 'class'"):
        open_data(tmp_path / "a.npz", Wanted(labelled=True, label="class"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"x": np.where(VALUES == 30, np.nan, VALUES)}, "row 3: x holds NaN"),
        ({"x": VALUES, "y": np.arange(4)}, "x has 5, y has 4"),
        ({"x": np.ones(1), "y": np.array([{}], dtype=object)}, "y .*not real numbers"),
        ({"x": np.array(["text"])}, "not real numbers"),
        ({"x": np.float64(1)}, "one row per example"),
        ({"x": VALUES[:0]}, "no examples"),
        ({"x": np.zeros((1, 126))}, "the limit is 1,000"),
        ({"arr_0": VALUES, "arr_1": np.arange(5)}, "no names"),
        ({}, "no NumPy arrays"),
    ],
)
def test_broken_arrays(tmp_path, monkeypatch, contents, message):
    monkeypatch.setattr(arrays, "MAX_BYTES", 1000)
    np.savez(tmp_path / "a.npz", **contents)
    with pytest.raises(DataError, match=f"a.npz.*{message}"):
        open_data(tmp_path / "a.npz")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_a_file_cut_anywhere_is_refused(tmp_path, name, save):
    save(tmp_path / name, VALUES)
    whole = (tmp_path / name).read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(DataError, match=name):
            open_data(tmp_path / name)


def test_an_archive_that_cannot_fit_is_refused_and_a_plain_file_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000))
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100, 100)))
    with pytest.raises(DataError, match=r"a\.npz: its arrays unpack to 80,128 bytes.* a \.npy file"):
        open_data(tmp_path / "a.npz")
    np.save(tmp_path / "a.npy", np.zeros((100, 100)))
    assert open_data(tmp_path / "a.npy").count == 100


def test_the_digest_is_the_one_that_checkpoints_hold(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.asfortranarray(VALUES), mask=np.arange(5) > 1, y=np.arange(5))
    assert open_data(tmp_path / "a.npz").digest == "e39017b70de4d1f1"


def picture(height=4, width=6):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def test_a_folder_in_the_order_of_its_names(tmp_path):
    for name in ["b/2.PNG", "a/1.jpg", "c.webp", ".hidden/3.png", "__MACOSX/4.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(picture()).save(tmp_path / name)
    for name in ["._c.webp", "Thumbs.db", "notes.txt"]:
        (tmp_path / name).write_text("no image")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    data = open_data(tmp_path)
    assert [record.value.name for record in data] == ["1.jpg", "2.PNG", "c.webp"]
    assert data.reader.remarks == {"others": "Left out for not being images: 1 file."}


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    for name in ["data/a.png", "data/a/z.png", "data/a-1.png", "other/b.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(picture()).save(tmp_path / name)
    (tmp_path / "data" / "cats").symlink_to(tmp_path / "other")
    (tmp_path / "other" / "back").symlink_to(tmp_path / "data")
    found = [(record.label, record.value.name) for record in open_data(tmp_path / "data")]
    assert found == [("a", "z.png"), ("data", "a-1.png"), ("data", "a.png"), ("cats", "b.png")]


def test_images_come_upright_in_eight_bit_colour(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    Image.fromarray(np.rot90(picture())).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(images.open_image(tmp_path / "turned.png"), picture())
    grey = picture()[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(images.open_image(tmp_path / "deep.png"), np.dstack([grey] * 3))


def test_broken_and_huge_images_are_named(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="no images"):
        open_data(tmp_path)
    Image.fromarray(picture(200, 200)).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"a\.jpg: cannot be read as an image"):
        open_data(tmp_path)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(DataError, match=r"a\.jpg: the image has more than the limit"):
        open_data(tmp_path)
