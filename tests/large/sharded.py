"""What each of two gloo ranks does for ``test_sharding``. It saves every outcome, errors included."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

import infometric as im
from infometric.run.weights import placeholders, sharded_diagonal
from tests.large.models import fisher, llama, texts

EXACT = {"estimator": im.Exact()}


def small():
    return llama(hidden=6 * 2, layers=2)


def data():
    return texts(length=2)


def shard(model, mesh, wrap=lambda layer: layer, **options):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = fully_shard(wrap(layer), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


class Tower(torch.nn.Linear):
    def encode(self, inputs):
        return torch.nn.functional.linear(inputs, self.weight, self.bias).tanh()


class Towers(torch.nn.Sequential):
    """It is entered by a method of its own, and enters its layers by theirs."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Tower(4, 30), Tower(30, 3))
        self.inputs = torch.randn(18, 4)

    def classify(self, inputs):
        return self[1](self[0].encode(inputs)) + self[1].encode(self[0](inputs))


def by_methods(rank, mesh):
    model = Towers().double()
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.float32)}
    for tower in model:
        register_fsdp_forward_method(fully_shard(tower, **options), "encode")
    register_fsdp_forward_method(model[0], "encode")  # a second time
    register_fsdp_forward_method(fully_shard(model, **options), "classify")

    batches = model.inputs.double().split(3)
    shard = batches[1:] if rank else batches[:1]
    info = im.fisher(model, shard, "categorical", forward=lambda m, x: m.classify(x), **EXACT)
    model.classify(batches[0]).sum().backward()  # it still trains
    return info


def failing(batches):
    yield batches[0]
    raise ZeroDivisionError


def shard_sizes(run):
    sizes, conclude = [], sharded_diagonal.ShardedDiagonalAccumulator.conclude

    def measuring(self, *args):
        kept = [*self._local_shards.items(), *self.sums.items()]
        sizes.extend(
            running.buffer.numel() for key, running in kept if key.startswith(("squares/", "fourths/"))
        )
        return conclude(self, *args)

    sharded_diagonal.ShardedDiagonalAccumulator.conclude = measuring
    run()
    return sum(sizes)


def trains(model):
    model(data()[0]).logits.square().sum().backward()
    return model.model.norm.weight.grad.full_tensor()


def scenarios(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    batches = data()[1:] if rank else data()[:1]
    model = shard(small(), mesh)
    yield "uneven", partial(fisher, model, batches, error="population", **EXACT)
    with torch.no_grad():
        model(data()[0])
    yield "empty", partial(fisher, model, [[], data()][rank], group=dist.group.WORLD, **EXACT)
    yield "margins", partial(fisher, model, batches, structure="margins", **EXACT)
    yield "kfac", partial(fisher, model, batches, structure="kfac", **EXACT)
    yield "probed", partial(fisher, model, batches)
    yield "probed whole", partial(fisher, small(), batches, group=dist.group.WORLD)
    yield (
        "probed saving",
        partial(fisher, model, batches, checkpoint=im.Checkpoint(folder / "saved", every=0)),
    )
    stopped = im.Checkpoint(folder / "stopped", every=0)
    yield "stopped", partial(fisher, model, failing(batches) if rank else batches, checkpoint=stopped)
    yield "probed resumed", partial(fisher, model, batches, checkpoint=stopped)
    yield "failure", partial(fisher, model, failing(batches) if rank else batches * 3)
    yield "trains", partial(trains, model)
    model.activation_checkpointing_enable()
    yield "probed checkpointed", partial(fisher, model, batches)
    wrapped = shard(small(), mesh, checkpoint_wrapper)
    yield "wrapped", partial(fisher, wrapped, batches, forward=lambda m, b: m(**b, use_cache=False))
    yield "composable", partial(fisher, shard(small(), mesh, _composable.checkpoint), batches)
    hybrid = shard(small(), init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
    yield "probed hybrid", partial(fisher, hybrid, batches)
    mixed = shard(small(), mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    yield "mixed", partial(fisher, mixed, batches, **EXACT)
    yield "methods", partial(by_methods, rank, mesh)
    yield "sizes", partial(shard_sizes, partial(fisher, model, texts()[rank::2]))


if __name__ == "__main__":
    rank, folder, outcomes = int(sys.argv[1]), Path(sys.argv[2]), {}
    placeholders._MAX_SAVED_WEIGHT = 100
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    for name, run in scenarios(rank, folder):
        try:
            outcomes[name] = run()
        except (im.RankError, ZeroDivisionError) as error:
            outcomes[name] = repr(error)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()
