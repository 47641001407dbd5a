import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from infometric.core.errors import DataError
from infometric.data import arrays, numpy_files, pixels
from infometric.data.columns import ReadOptions
from infometric.data.opening import open_data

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
    *_, last = open_data(tmp_path / "a.npz", ReadOptions(labelled=True, label_column="Digit"))
    assert (list(last.value), last.label) == (["y"], 4)
    with pytest.raises(DataError, match="no labels named 'class'"):
        open_data(tmp_path / "a.npz", ReadOptions(labelled=True, label_column="class"))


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
        ({f"x{n}": VALUES for n in range(101)}, "101 arrays; the limit is 100"),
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


@pytest.mark.parametrize("shape", [(64, 2**20), (2**25,)])
def test_an_archive_is_never_unpacked_whole(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**16)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(shape, "u1"))
    tracemalloc.start()
    count, peak = open_data(tmp_path / "a.npz").count, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == shape[0]
    assert peak < 2**23


def test_an_archive_in_fortran_order_must_fit(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((1000, 100), order="F"))
    np.save(tmp_path / "a.npy", np.zeros((1000, 100), order="F"))
    for limit in [
        ("psutil.virtual_memory", lambda: SimpleNamespace(available=10)),
        (numpy_files, "_MAX_UNPACKED_BYTES", 10),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*limit)
            with pytest.raises(DataError, match=r"a\.npz: .* whole, to 800,000 bytes.* a \.npy file"):
                open_data(tmp_path / "a.npz")
            assert open_data(tmp_path / "a.npy").count == 1000


def test_more_rows_than_the_limit_must_be_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_ROWS", 3)
    np.save(tmp_path / "a.npy", np.array([0, 1, 2, 3, np.nan]))
    with pytest.raises(DataError, match=r"5 rows.*Use max_examples, or pack=True"):
        open_data(tmp_path / "a.npy")
    assert open_data(tmp_path / "a.npy", limit=4).count == 4


@pytest.mark.parametrize("block", [5, 300, 2**21])
def test_the_digest_is_the_one_that_checkpoints_hold(tmp_path, monkeypatch, block):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", block)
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
    assert np.array_equal(pixels.open_image(tmp_path / "turned.png"), picture())
    grey = picture()[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(pixels.open_image(tmp_path / "deep.png"), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *[("a.tif", "f4", white) for white in (1, 255, 65535)],
        *[("a.tif", "i4", white) for white in (255, 65535)],
        *[(name, "u2", 65535) for name in ("a.tif", "a.png", "a.pgm")],
        ("a.tif", ">u2", 65535),
    ],
)
def test_an_image_of_any_depth(tmp_path, name, dtype, white):
    grey = picture()[..., 0]
    Image.fromarray((grey * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(pixels.open_image(tmp_path / name), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [("f4", -1, 1), ("f4", 0, 2.5), ("f4", 0, np.nan), ("i4", -1000, 900), ("i4", 0, 2**30), ("u2", 0, 255)],
)
def test_pixels_of_no_clear_scale_are_refused(tmp_path, dtype, least, most):
    Image.fromarray(np.array([[least, most]], dtype)).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=r"a\.tif: its .*pixels go from"):
        open_data(tmp_path)


def test_twelve_bits_in_sixteen_are_pointed_out(tmp_path):
    Image.fromarray(np.array([[0, 4095]], "u2")).save(tmp_path / "a.png")
    assert "Nearly black as read: 1 image" in open_data(tmp_path).reader.remarks["dark"]


@pytest.mark.parametrize(
    ("mode", "values", "hidden", "expected"),
    [
        ("RGBA", [(9, 9, 9, 0), (0, 0, 0, 255), (0, 0, 0, 51)], None, [255, 0, 204]),
        ("LA", [(0, 0), (0, 255), (0, 51)], None, [255, 0, 204]),
        ("LA", [(255, 0), (255, 255), (255, 51)], None, [0, 255, 51]),
        ("P", [0, 1, 1], 0, [255, 0, 0]),
        ("P", [0, 1, 2], bytes([0, 255, 51]), [255, 0, 204]),
        ("L", [7, 0, 80], 7, [255, 0, 80]),
        ("RGB", [(7, 7, 7), (0, 0, 0), (80, 80, 80)], (7, 7, 7), [255, 0, 80]),
        ("I;16", [7, 0, 80 * 257], 7, [255, 0, 80]),
    ],
)
def test_a_transparent_image_is_read_as_it_looks(tmp_path, mode, values, hidden, expected):
    image = Image.new(mode, (3, 1))
    image.putdata(values)
    if mode == "P":
        image.putpalette([0] * 9)
    image.save(tmp_path / "a.png", **({} if hidden is None else {"transparency": hidden}))
    assert np.array_equal(pixels.open_image(tmp_path / "a.png"), np.dstack([expected] * 3))


def test_links_that_fork_without_end_are_refused(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab" * (level < 29):
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(DataError, match="in over 100 ways"):
        open_data(tmp_path / "0")


def test_broken_and_huge_images_are_named(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="no images"):
        open_data(tmp_path)
    Image.fromarray(picture(200, 200)).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"a\.jpg: cannot be read as an image"):
        open_data(tmp_path)
    monkeypatch.setattr(pixels, "MAX_PIXELS", 1000)
    with pytest.raises(DataError, match=r"a\.jpg: the image has more than the limit"):
        open_data(tmp_path)
