"""The optimizer inside the libraries that drive optimizers. Each must give the weights of a plain loop."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler

import infometric as im
from tests.processes import ENVIRONMENT

STEPS = 12


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 3))


def batches(count=STEPS, seed=1):
    inputs = torch.randn(count, 32, 6, generator=torch.Generator().manual_seed(seed))
    return [(batch, batch[:, :3].argmax(1)) for batch in inputs]


def natural(model, **options):
    return im.optim.NaturalGradient(model, "categorical", **options)


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def train(model, optimizer, data, accumulate=1):
    """The plain loop. It returns the weights."""
    for start in range(0, len(data), accumulate):
        optimizer.zero_grad()
        for inputs, labels in data[start : start + accumulate]:
            (cross_entropy(model(inputs), labels) / accumulate).backward()
            optimizer.observe(inputs)
        optimizer.step()
    return weights(model)


def plain(data, accumulate=1, **options):
    model = network()
    return train(model, natural(model, **options), data, accumulate)


@torch.no_grad()
def held_out(model):
    return sum(cross_entropy(model(inputs), labels) for inputs, labels in batches(seed=2))


def has_learned(model):
    return held_out(model) < 0.9 * held_out(network())


def lightning_fit(folder, data, resume=None, line_search=False, **options):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def configure_optimizers(self):
            return natural(self.network, line_search=line_search)

        def training_step(self, batch):
            inputs, labels = batch
            self.optimizers().observe(inputs)
            return cross_entropy(self.network(inputs), labels)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **options)
    trainer.fit(module := Classifier(), torch.utils.data.DataLoader(data, None), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return module.network


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning_observes_inside_its_closure(tmp_path, accumulate):
    data = batches(STEPS * accumulate)
    model = lightning_fit(tmp_path, data, max_epochs=1, accumulate_grad_batches=accumulate)
    assert weights(model).equal(plain(data, accumulate))
    assert has_learned(model)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning_also_trains_with_the_line_search(tmp_path, accumulate):
    data = batches(STEPS * accumulate)
    model = lightning_fit(tmp_path, data, line_search=True, max_epochs=1, accumulate_grad_batches=accumulate)
    assert has_learned(model)


def test_lightning_resumes_from_its_checkpoint(tmp_path):
    lightning_fit(tmp_path, batches(), max_epochs=1)
    model = lightning_fit(tmp_path, batches(), tmp_path / "last.ckpt", max_epochs=2)
    assert weights(model).equal(plain(2 * batches()))


@pytest.mark.parametrize("overflow", [0, 1, 5])
@pytest.mark.parametrize("factor", [torch.inf, 1.0], ids=["in the inputs", "in the gradient alone"])
def test_a_step_that_the_scaler_skips_leaves_no_trace(overflow, factor):
    model, data = network(), batches()
    optimizer, scaler = natural(model), torch.amp.GradScaler("cpu")
    for step, (inputs, labels) in enumerate(data):
        optimizer.zero_grad()
        inputs = factor * inputs if step == overflow else inputs
        loss = cross_entropy(model(inputs), labels)
        scaler.scale(1e38 * loss if step == overflow else loss).backward()
        optimizer.observe(inputs)
        scaler.step(optimizer)
        scaler.update()
    del data[overflow]
    assert scaler.get_scale() == 2**15
    assert weights(model).equal(plain(data))


@pytest.fixture
def accelerator():
    import accelerate

    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_accelerate_accumulates_saves_and_resumes(accelerator, tmp_path):
    model, data = network(), batches(2 * STEPS)
    optimizer = natural(model)
    model, wrapper = accelerator.prepare(model, optimizer)

    def fit(data):
        for inputs, labels in data:
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(inputs), labels))
                optimizer.observe(inputs)
                wrapper.step()
                wrapper.zero_grad()

    fit(data[:STEPS])
    accelerator.save_state(tmp_path)
    fit(data[:4])  # which loading undoes
    accelerator.load_state(tmp_path)
    fit(data[STEPS:])
    assert weights(model).equal(plain(data, accumulate=2))
    assert has_learned(model)


def test_each_group_has_its_own_rate():
    model, start = network(), network()
    optimizer = natural(model, params=[{"params": model[:3].parameters(), "lr": 0.0}, {"params": ["3.*"]}])
    train(model, optimizer, batches())
    assert weights(model[:3]).equal(weights(start[:3]))
    assert has_learned(model)


def test_each_group_has_its_own_decay():
    def norms(first, rest):
        model = network()
        groups = [
            {"params": ["0.*"], "weight_decay": first},
            {"params": ["1.*", "3.*"], "weight_decay": rest},
        ]
        train(model, natural(model, params=groups), batches())
        return weights(model[0]).norm(), weights(model[1:]).norm()

    first, rest = norms(0.0, 0.0)
    assert norms(1.0, 0.0)[0] < 0.9 * first < norms(0.0, 1.0)[0]
    assert norms(0.0, 1.0)[1] < 0.9 * rest < norms(1.0, 0.0)[1]


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=5, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=STEPS),
    "warm-up from zero": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(step / 3, 1)),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=STEPS),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=0.05, max_lr=0.2, step_size_up=3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_sets_the_rate(name):
    model = network()
    optimizer = natural(model)
    scheduler = SCHEDULERS[name](optimizer)
    for batch in batches():
        train(model, optimizer, [batch])
        scheduler.step()
    assert not weights(model).allclose(plain(batches()), atol=1e-3)
    assert has_learned(model)


def test_a_plateau_can_stop_the_training():
    model = network()
    optimizer = natural(model)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.0, patience=0)
    before = train(model, optimizer, batches())
    scheduler.step(1.0)
    scheduler.step(1.0)
    assert train(model, optimizer, batches()).equal(before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saved_after", [0, 5])
@pytest.mark.parametrize("structure", [None, "kfac"])
def test_a_distributed_checkpoint_resumes_bit_for_bit(tmp_path, structure, saved_after):
    def state(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    model, data = network(), batches()
    optimizer = natural(model, structure=structure)
    train(model, optimizer, data[:saved_after])
    checkpoint.save(state(model, optimizer), checkpoint_id=tmp_path)

    model = network()
    optimizer = natural(model, structure=structure)
    checkpoint.load(loaded := state(model, optimizer), checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    assert train(model, optimizer, data[saved_after:]).equal(plain(data, structure=structure))


def train_on_rank(rank, folder):
    """Each rank has its own batches, and those of the second have fewer examples and larger inputs."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    data = batches(4 * STEPS, seed=10 + rank)
    if rank:
        data = [(3 * inputs[:7], labels[:7]) for inputs, labels in data]
    model = nn.parallel.DistributedDataParallel(network())
    found = {"wrapped first": train(model, natural(model), data)}
    model = nn.parallel.DistributedDataParallel(network())
    found["exact"] = train(model, natural(model, structure="kfac"), data[:STEPS])
    model = network()
    optimizer = natural(model)  # as accelerate and Lightning do
    found["wrapped later"] = train(nn.parallel.DistributedDataParallel(model), optimizer, data)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = im.optim.NaturalGradient(model, "gaussian")
    for inputs, _ in data:  # large targets that are largest at the label
        optimizer.zero_grad()
        (model(inputs) - 1000 * inputs[:, :3]).square().mean().backward()
        optimizer.observe(inputs)
        optimizer.step()
    with torch.no_grad():
        for parameter in model.module[-1].parameters():
            parameter /= 300
    found["other units"] = weights(model)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = natural(model)
    for inputs, labels in 5 * data:  # the second rank observes its examples in parts
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        for part in inputs.chunk(1 + 6 * rank):
            optimizer.observe(part)
        optimizer.step()
    found["uneven"] = weights(model)
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(700, 4), nn.Tanh(), nn.Linear(4, 3))
    torch.manual_seed(rank)
    wide_data = [(inputs, inputs[:, :3].argmax(1)) for inputs in torch.randn(20, 16, 700)]
    wide_weights = train(nn.parallel.DistributedDataParallel(wide), natural(wide), wide_data)
    torch.save((found, wide_weights), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_all_ranks_of_distributed_data_parallel_stay_in_step(tmp_path):
    command = [sys.executable, "-m", "tests.optim.test_libraries"]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], env=ENVIRONMENT) for rank in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for vector in first[0].values():
        nn.utils.vector_to_parameters(vector, (model := network()).parameters())
        assert has_learned(model)


if __name__ == "__main__":
    train_on_rank(int(sys.argv[1]), Path(sys.argv[2]))
