import copy
import os
import signal

import pytest
import torch
from torch import nn

import infometric as im
from infometric.schedules import pool
from tests.oracle import flat


class Crash(Exception):
    pass


class Batches:
    """Data that calls ``event`` once ``after`` batches have been read, over all sweeps."""

    def __init__(self, batches, after, event):
        self.batches, self.left, self.event = batches, after, event

    def __iter__(self):
        for batch in self.batches:
            if self.left == 0:
                self.event()
            self.left -= 1
            yield batch


def crash():
    raise Crash


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))


@pytest.fixture
def data():
    return list(torch.randn(400, 4).split(40))


def interrupt(model, data, folder, after=4, **settings):
    checkpoint = im.Checkpoint(folder, every=0)
    with pytest.raises(Crash):
        im.fisher(model, Batches(data, after, crash), "categorical", checkpoint=checkpoint, **settings)


def counted(model):
    calls = []
    model.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    return calls


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"error": "population"},
        {"structure": "dense", "estimator": im.Score(8)},
        {"estimator": im.Adaptive(0.12), "error": "population"},
        {"estimator": im.Mixed(0.5, 8), "params": "3.*", "error": "population"},
        {"replicates": 3},
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(model, data, tmp_path, settings):
    calls = counted(model)
    unbroken = im.fisher(model, data, "categorical", **settings)
    whole = calls.count(40)
    interrupt(model, data, tmp_path / "saved", after=3, **settings)
    calls.clear()
    resumed = im.fisher(model, data, "categorical", checkpoint=tmp_path / "saved", **settings)
    assert calls.count(40) < whole
    assert torch.equal(resumed.to_dense(), unbroken.to_dense())
    assert torch.equal(flat(resumed.stderr()), flat(unbroken.stderr()))
    assert resumed.provenance == unbroken.provenance
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(("after", "kept"), [(1, 0), (3, 3), (4, 3), (5, 4), (6, 4), (9, 7)])
def test_batches_that_were_held_back_are_read_again(model, data, tmp_path, monkeypatch, after, kept):
    monkeypatch.setattr(pool, "_MAX_BATCHES", 3)
    data = [batch if index < 4 else (batch,) for index, batch in enumerate(data)]  # which ends a pool
    settings = {"estimator": im.Adaptive(0.05)}
    unbroken = im.fisher(model, data, "categorical", **settings)
    interrupt(model, data, tmp_path, after, **settings)
    seen = []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    resumed = im.fisher(model, data, "categorical", checkpoint=tmp_path, **settings)
    repeated = 2 if kept else 0  # to compare their sketches
    assert torch.equal(seen[repeated], data[kept] if kept < 4 else data[kept][0])
    assert torch.equal(resumed.to_dense(), unbroken.to_dense())
    assert resumed.provenance == unbroken.provenance


def test_a_failure_in_the_last_pool_loses_no_batch(model, data, tmp_path, monkeypatch):
    settings = {"estimator": im.Adaptive(0.05)}
    unbroken = im.fisher(model, data, "categorical", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(pool.Pool, "rerun", lambda *_: crash())
        interrupt(model, data, tmp_path, after=-1, **settings)
    resumed = im.fisher(model, data, "categorical", checkpoint=tmp_path, **settings)
    assert torch.equal(resumed.to_dense(), unbroken.to_dense())


@pytest.mark.parametrize("after", [4, 14])
def test_either_sweep_of_ekfac_resumes(model, data, tmp_path, after):
    unbroken = im.fisher(model, data, "categorical", structure="ekfac")
    interrupt(model, data, tmp_path, after, structure="ekfac")
    calls = counted(model)
    resumed = im.fisher(model, data, "categorical", structure="ekfac", checkpoint=tmp_path)
    repeated = 2 if after < 10 else 4  # two of each sweep that was begun
    assert calls.count(40) == 20 - after + repeated
    assert torch.equal(resumed.to_dense(), unbroken.to_dense())


def test_sums_in_another_eigenbasis_are_not_taken_up(model, data, tmp_path, monkeypatch):
    interrupt(model, data, tmp_path, 14, structure="ekfac")
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda *args: [part.flip(-1) for part in eigh(*args)])
    unbroken = im.fisher(model, data, "categorical", structure="ekfac")
    resumed = im.fisher(model, data, "categorical", structure="ekfac", checkpoint=tmp_path)
    assert torch.equal(resumed.to_dense(), unbroken.to_dense())


def test_products_of_an_implicit_result_are_not_saved(model, data, tmp_path):
    info = im.fisher(model, data, "categorical", structure="implicit", checkpoint=tmp_path / "saved")
    plain = im.fisher(model, data, "categorical", structure="implicit")
    for vector in torch.randn(2, info.layout.size):
        assert torch.equal(info @ vector, plain @ vector)
    assert not (tmp_path / "saved").exists()


def test_a_kept_checkpoint_of_a_finished_run_needs_one_model_pass(model, data, tmp_path):
    checkpoint = im.Checkpoint(tmp_path, keep=True)
    first = im.fisher(model, data, "categorical", checkpoint=checkpoint)
    calls = counted(model)
    again = im.fisher(model, iter(data), "categorical", checkpoint=checkpoint)
    assert calls == [40]
    assert again.provenance == first.provenance
    assert torch.equal(flat(again.diagonal()), flat(first.diagonal()))
    with pytest.raises(im.CheckpointError, match="data"):
        im.fisher(model, [*data, data[0]], "categorical", checkpoint=checkpoint)


def test_ctrl_c_saves_at_the_end_of_its_batch(model, data, tmp_path):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    pressed = Batches(data, 6, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        im.fisher(model, pressed, "categorical", checkpoint=tmp_path)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
    calls = counted(model)
    resumed = im.fisher(model, data, "categorical", checkpoint=tmp_path)
    assert calls.count(40) == 1 + 3  # the first batch again, and those that were left
    assert torch.equal(flat(resumed.diagonal()), flat(im.fisher(model, data, "categorical").diagonal()))


def test_a_second_ctrl_c_stops_at_once(model, data, tmp_path):
    pressed = Batches(data, 6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    calls = counted(model)
    with pytest.raises(KeyboardInterrupt):
        im.fisher(model, pressed, "categorical", checkpoint=tmp_path)
    assert calls.count(40) == 6


def changed(model, change):
    model = copy.deepcopy(model)
    with torch.no_grad():
        change(model)
    return model


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("model", lambda model, data: {"model": changed(model, lambda m: m[3].bias[0].add_(1e-6))}),
        ("outputs", lambda model, data: {"model": changed(model, lambda m: m.__setitem__(2, nn.ReLU()))}),
        ("model buffers", lambda model, data: {"model": changed(model, lambda m: m[1].running_var.mul_(2))}),
        ("outputs", lambda model, data: {"model": changed(model, lambda m: setattr(m[1], "eps", 1))}),
        ("data", lambda model, data: {"data": data[::-1]}),
        ("data", lambda model, data: {"data": data[:3]}),
        ("data", lambda model, data: {"data": torch.cat(data).split(20)}),
        ("family", lambda model, data: {"family": "bernoulli"}),
        ("seed", lambda model, data: {"seed": 1}),
        ("estimator", lambda model, data: {"estimator": im.Probe(3)}),
        ("structure", lambda model, data: {"structure": "dense"}),
        ("kind of error bars", lambda model, data: {"error": None}),
        ("choice of parameters", lambda model, data: {"params": "0.*"}),
        ("outputs", lambda model, data: {"forward": lambda model, batch: 2 * model(batch)}),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(model, data, tmp_path, cause, change):
    interrupt(model, data, tmp_path)
    (saved,) = tmp_path.iterdir()
    before = saved.read_bytes()
    arguments = {"model": model, "data": data, "family": "categorical"} | change(model, data)
    with pytest.raises(im.CheckpointError, match=f"What differs: {cause}"):
        im.fisher(**arguments, checkpoint=tmp_path)
    assert saved.read_bytes() == before


def test_another_distance_is_refused(model, data, tmp_path):
    checkpoint, distance = im.Checkpoint(tmp_path, keep=True), 1 - torch.eye(5)
    for _ in range(2):
        im.energetic(model, data, "categorical", distance=distance.clone(), checkpoint=checkpoint)
    with pytest.raises(im.CheckpointError, match="family or distance"):
        im.energetic(model, data, "categorical", distance=2 * distance, checkpoint=checkpoint)


def test_settings_are_compared_and_replace_no_other_check(model, data, tmp_path):
    def run(model, version):
        checkpoint = im.Checkpoint(tmp_path, keep=True, settings={"model": version})
        im.fisher(model, data, "categorical", checkpoint=checkpoint)

    run(model, "first")
    run(model, "first")
    for arguments in [(model, "second"), (changed(model, lambda m: m[3].bias[0].add_(1e-6)), "first")]:
        with pytest.raises(im.CheckpointError, match="What differs: model"):
            run(*arguments)


def test_a_damaged_checkpoint_is_refused(model, data, tmp_path):
    interrupt(model, data, tmp_path)
    (saved,) = tmp_path.iterdir()
    saved.write_bytes(saved.read_bytes()[:-9])
    with pytest.raises(im.CheckpointError, match="damaged"):
        im.fisher(model, data, "categorical", checkpoint=tmp_path)


def test_an_unwritable_folder_is_found_before_any_work(model, data, tmp_path):
    (tmp_path / "file").touch()
    calls = counted(model)
    with pytest.raises(im.CheckpointError, match="No checkpoint can be written"):
        im.fisher(model, data, "categorical", checkpoint=tmp_path / "file")
    assert not calls


def test_other_files_in_the_folder_are_left(model, data, tmp_path):
    (tmp_path / "model.safetensors").touch()
    im.fisher(model, data, "categorical", checkpoint=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("make", [lambda: True, lambda: im.Checkpoint("x", every=-1)])
def test_bad_arguments(model, data, make):
    with pytest.raises(im.ArgumentError):
        im.fisher(model, data, "categorical", checkpoint=make())


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-40] + bytes(40),
        lambda whole: whole.replace(b'batches\\": 4', b'batches\\": 5'),
        lambda whole: whole.replace(b'examples\\": 160', b'examples\\": 170'),
        lambda whole: whole.replace(b"3.bias/counts", b"3.bias/countr"),
        lambda whole: whole.replace(b'"checksum"', b'"checksul"'),
        lambda whole: whole.replace(b'"crc32"', b'"crc33"'),
    ],
)
def test_damage_that_keeps_the_length_is_refused(model, data, tmp_path, damage):
    interrupt(model, data, tmp_path)
    (saved,) = tmp_path.iterdir()
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(im.CheckpointError, match="damaged"):
        im.fisher(model, data, "categorical", checkpoint=tmp_path)


def test_a_full_disk_costs_the_checkpoint_and_not_the_run(model, data, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    filling = Batches(data, 3, lambda: monkeypatch.setattr(os, "fsync", full))
    with pytest.warns(RuntimeWarning, match="No space left") as caught:
        info = im.fisher(model, filling, "categorical", checkpoint=im.Checkpoint(tmp_path / "saved", every=0))
    assert len(caught) == 1
    assert torch.equal(flat(info.diagonal()), flat(im.fisher(model, data, "categorical").diagonal()))
    assert not list(tmp_path.iterdir())


def test_a_second_run_in_the_same_folder_is_refused(model, data, tmp_path):
    def intrude():
        with pytest.raises(im.CheckpointError, match="Another run is using"):
            im.fisher(copy.deepcopy(model), data, "categorical", checkpoint=tmp_path)

    assert im.fisher(model, Batches(data, 3, intrude), "categorical", checkpoint=tmp_path).examples == 400


def test_sigterm_from_both_a_cluster_and_torchrun_still_saves(model, data, tmp_path):
    before = signal.signal(signal.SIGTERM, lambda *_: crash())
    twice = Batches(data, 6, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    try:
        with pytest.raises(Crash):
            im.fisher(model, twice, "categorical", checkpoint=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    calls = counted(model)
    im.fisher(model, data, "categorical", checkpoint=tmp_path)
    assert calls.count(40) == 1 + 3  # the first batch again, and those that were left
