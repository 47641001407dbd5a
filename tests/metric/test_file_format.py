import json
import os
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import infometric as im
from tests import oracle
from tests.cases import STORED, compute

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "info.safetensors"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def reworded(old, new):
    return lambda tensors, metadata: metadata.update(blocks=metadata["blocks"].replace(old, new))


@pytest.mark.parametrize("structure", STORED)
def test_a_round_trip_keeps_everything(structure, path):
    info = 2 * compute(structure, estimator=im.Probe(1))
    info.save(path)
    loaded = im.load(str(path))
    assert torch.equal(loaded.to_dense(), info.to_dense())
    assert (loaded.provenance, loaded.layout, str(loaded)) == (info.provenance, info.layout, str(info))
    assert (loaded.relative_error, loaded.unfactored) == (info.relative_error, info.unfactored)
    assert list(path.parent.iterdir()) == [path]


def test_other_tools_can_read_a_diagonal(path):
    info = compute("diagonal", error=None)
    info.save(path)
    torch.testing.assert_close(load_file(path), info.diagonal())
    expected = {"infometric_format": "1", "family": "Categorical(dim=-1)", "estimator": "Probe(passes=2)"}
    assert metadata_of(path).items() >= (expected | {"seed": "0", "examples": "12"}).items()


@pytest.mark.parametrize("structure", STORED)
def test_version_1_files_stay_readable(structure):
    """These files are never regenerated. Each holds the Fisher of the model and inputs stored beside it."""
    stored = load_file(FIXTURES / "version1" / "model.safetensors")
    inputs = stored.pop("inputs")
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 2)).double()
    model.load_state_dict(stored)
    loaded = im.load(FIXTURES / "version1" / f"{structure}.safetensors")
    fresh = im.fisher(model, inputs, "categorical", structure=structure, error="population")
    assert (loaded.structure, loaded.examples) == (structure, 8)
    assert oracle.distance(loaded.to_dense(), fresh.to_dense()) < 1e-8
    assert loaded.relative_error == pytest.approx(fresh.relative_error)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes((FIXTURES / "version1" / "kfac.safetensors").read_bytes()[:kept])
    with pytest.raises(im.FileError, match="truncated"):
        im.load(path)


def test_missing_and_foreign_files_are_refused(path):
    with pytest.raises(im.FileError, match="no file"):
        im.load(path)
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(im.FileError, match="not a safetensors file"):
        im.load(path)
    with pytest.raises(im.FileError, match="not a metric"):
        im.load(FIXTURES / "version1" / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, metadata: metadata.update(infometric_format="2"), "version 2"),
        (lambda tensors, metadata: metadata.update(blocks="[{"), "damaged"),
        (lambda tensors, metadata: metadata.update(examples='"many"'), "damaged"),
        (lambda tensors, metadata: metadata.update(structure="dense"), "damaged"),
        (lambda tensors, metadata: metadata.update(parameters=json.dumps([["w", [2]]])), "damaged"),
        (lambda tensors, metadata: metadata.pop("seed"), "damaged"),
        (lambda tensors, metadata: tensors.pop("inputs/0.weight"), "inputs/0.weight"),
        (lambda tensors, metadata: tensors.update({"inputs/0.weight": torch.ones(1, 2, 2)}), "0.weight"),
        (lambda tensors, metadata: tensors["1.bias"].fill_(torch.nan), "NaN"),
        (lambda tensors, metadata: tensors["1.bias"].fill_(torch.inf), "infinite"),
        (lambda tensors, metadata: tensors["1.bias"].unsqueeze_(0), "1.bias does not fit"),
        (lambda tensors, metadata: metadata.update(infometric_format="0"), "not a metric"),
        (lambda tensors, metadata: metadata.update(scale='"x"'), "its scale"),
        (lambda tensors, metadata: metadata.update(error='"some"'), "its error"),
        (lambda tensors, metadata: metadata.update(paths="3"), "its paths"),
        (lambda tensors, metadata: metadata.update(notes='"abc"'), "its notes"),
        (reworded('"0.weight", "0.bias"', '"0.bias", "0.weight"'), "does not fit"),
        (lambda tensors, metadata: metadata.update(kind=""), "its kind"),
        (lambda tensors, metadata: tensors.update({"1.bias": torch.ones(3).half()}), "neither float32"),
        (
            lambda _, metadata: metadata.update(parameters='[["1.bias", [3]], ' + metadata["parameters"][1:]),
            "twice",
        ),
        (reworded("false", '"no"'), "does not fit"),
    ],
)
def test_newer_and_damaged_files_are_refused(path, change, message):
    source = FIXTURES / "version1" / "kfac.safetensors"
    tensors, metadata = {key: part.clone() for key, part in load_file(source).items()}, metadata_of(source)
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(im.FileError, match=message):
        im.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    shutil.copy(FIXTURES / "version1" / "dense.safetensors", path)
    info = compute("diagonal")
    for unusable in (path.parent, path.parent / "missing" / path.name):
        with pytest.raises(im.FileError):
            info.save(unusable)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(im.FileError, match="No space"):
        info.save(path)
    assert im.load(path).structure == "dense"
    assert list(path.parent.iterdir()) == [path]


def test_a_metric_from_scores_is_saved_too(path):
    scores = torch.arange(12.0).view(3, 4).double()
    (info := im.from_scores(scores)).save(path)
    for loaded in (im.load(path), im.load(FIXTURES / "version1" / "sampled.safetensors")):
        torch.testing.assert_close((loaded + loaded).to_dense(), 2 * info.to_dense())


def test_negative_standard_errors_are_refused(path):
    compute("diagonal").save(path)
    save_file(
        load_file(path) | {"stderr/5.bias": -torch.ones(3)}, other := path.with_stem("b"), metadata_of(path)
    )
    with pytest.raises(im.FileError, match="negative"):
        im.load(other)


def test_what_could_not_be_read_back_is_not_written(path):
    with pytest.raises(im.NonFiniteError):
        (1e45 * compute("diagonal").to(torch.float32)).save(path)
    model = torch.nn.Linear(2, 2)
    model.register_parameter("stderr/bias", torch.nn.Parameter(torch.ones(2)))
    with pytest.raises(im.FileError, match="another use"):
        im.fisher(model, torch.ones(1, 2), "gaussian").save(path)
    assert not path.exists()


def test_bad_arguments_are_named():
    info = compute("diagonal")
    for call, message in [
        (lambda: info.save(None), "path is a NoneType"),
        (lambda: im.load(None), "path is a NoneType"),
        (lambda: im.load(FIXTURES / "version1" / "kfac.safetensors", "gpu"), "no device 'gpu'"),
        (lambda: info / 0, "divided by zero"),
        (lambda: compute("diagonal", params=3), "params holds"),
    ]:
        with pytest.raises(im.ArgumentError, match=message):
            call()


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_another_reader_can_follow_the_specification(structure, path):
    """Grouped and transposed weights, decoded from docs/file-format.md alone."""
    nn = torch.nn
    model = nn.Sequential(nn.Conv1d(4, 6, 2, groups=2), nn.Tanh(), nn.ConvTranspose1d(6, 4, 3, groups=2))
    info = im.fisher(model.double(), torch.randn(5, 4, 3).double(), "gaussian", structure=structure)
    info.save(path)
    vector = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
    blocks = [block for block in json.loads(metadata_of(path)["blocks"]) if block["kind"] != "diagonal"]
    assert [block["transposed"] for block in blocks] == [False, True]
    for block in blocks:
        parts = {field: load_file(path)[key] for field, key in block["tensors"].items()}
        left, right = parts["outputs"], parts["inputs"]

        def matrices(named, block=block, shape=left.shape[:2]):
            weight, *bias = (named[name] for name in block["names"])
            weight = weight.reshape(shape[0], -1, shape[1]).mT if block["transposed"] else weight
            return torch.cat([part.reshape(*shape, -1) for part in (weight, *bias)], 2)

        inner = (
            parts["values"] * (left.mT @ matrices(vector) @ right) if "values" in parts else matrices(vector)
        )
        torch.testing.assert_close(left @ inner @ right.mT, matrices(info @ vector))


def test_zeros_in_place_of_the_numbers_are_refused(path):
    compute("diagonal", error=None).save(path)
    specified = zlib.crc32(b"".join(part.numpy().tobytes() for _, part in sorted(load_file(path).items())))
    assert metadata_of(path)["crc32"] == str(specified)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(im.FileError, match="not those that were saved"):
        im.load(path)


def test_what_a_later_writer_may_add_is_ignored_and_no_digit_is_lost(path):
    source = FIXTURES / "version1" / "diagonal.safetensors"
    tensors = load_file(source)
    tensors |= {"0.weight": tensors["0.weight"].float(), "counts/0.weight": torch.ones(2, dtype=torch.int64)}
    save_file(tensors, path, metadata_of(source) | {"author": "someone"})
    assert torch.equal(im.load(path).diagonal()["2.weight"], tensors["2.weight"])


def test_no_flipped_bit_goes_unnoticed(path):
    """Each bit of the checksums' keys and of the count of examples, and one of every other byte."""
    im.fisher(torch.nn.Linear(1, 2), torch.randn(3, 1), "categorical").save(path)
    whole = path.read_bytes()
    flips = [(place, place % 8) for place in range(len(whole))]
    for text in (b'"checked"', b'"checksum"', b'"crc32"', b'"examples":"3"'):
        start = whole.index(text)
        flips += [(place, bit) for place in range(start, start + len(text)) for bit in range(8)]
    for place, bit in flips:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with pytest.raises(im.FileError):
            im.load(path)


def test_a_file_may_be_edited_as_the_specification_says(path):
    compute("diagonal", error=None).save(path)
    tensors, metadata = {key: part.clone() for key, part in load_file(path).items()}, metadata_of(path)
    texts = [[key, metadata[key]] for key in json.loads(metadata["checked"])]
    forms = [[key, "F64", list(tensors[key].shape)] for key in sorted(tensors)]
    assert metadata["checksum"] == str(zlib.crc32(json.dumps([texts, forms]).encode()))
    save_file(tensors, path, metadata | {"author": "someone"})
    assert im.load(path).examples == 12
    del metadata["crc32"]
    save_file({key: part * 0 for key, part in tensors.items()}, path, metadata)
    assert im.load(path).trace() == 0
    save_file(tensors, path, metadata | {"examples": "13"})
    with pytest.raises(im.FileError, match="metadata is not what was saved"):
        im.load(path)


def test_an_exact_run_that_drew_outcomes_is_not_read_back_as_exact(tmp_path):
    def mixture(model, batch):
        shares, means = model(batch).split(2, 1)
        laws = torch.distributions
        return laws.MixtureSameFamily(laws.Categorical(logits=shares), laws.Normal(means, 1.0))

    model, data = torch.nn.Linear(3, 4), torch.randn(8, 3).split(4)
    parts = [im.fisher(model, shard, "distribution", forward=mixture, estimator=im.Exact()) for shard in data]
    for number, part in enumerate(parts):
        part.save(tmp_path / str(number))
    loaded = [im.load(tmp_path / str(number)) for number in range(2)]
    assert im.combine(loaded).relative_error == pytest.approx(im.combine(parts).relative_error)
