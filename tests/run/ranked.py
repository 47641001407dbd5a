"""What each of three gloo ranks does for ``test_ranks``. It saves every outcome, errors included."""

import copy
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import infometric as im


def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    return model, list(torch.randn(23, 3, dtype=torch.float64).split(4))


def failing(batches, after, failure):
    yield from batches[:after]
    failure()
    yield from batches[after:]


def endless(batch):
    while True:
        time.sleep(0.01)
        yield batch


def signalled(batches):
    """Gets SIGTERM in the batch at whose end it hears that the others have gone."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    return failing(batches, 1, lambda: (time.sleep(0.5), signal.raise_signal(signal.SIGTERM)))


def scenarios(rank, pair, folder):
    model, data = job()
    uneven, hollow = [data[:1], data[1:], []][rank], [[], data[:2], data[2:]][rank]

    def run(shard, model=model, group=dist.group.WORLD, **settings):
        return im.fisher(model, shard, "categorical", group=group, **{"estimator": im.Exact()} | settings)

    if rank < 2:
        yield "pair uneven", lambda: run(uneven, group=pair, structure="dense")
        yield "pair empty", lambda: run([data, []][rank], group=pair, structure="dense")
        yield "pair empty first", lambda: run([[], data][rank], group=pair, structure="dense")
        yield "same data", lambda: run(data, group=pair, estimator=im.Probe(1))
        yield "same population", lambda: run(data, group=pair, error="population")
    yield "three", lambda: run(hollow, structure="dense")
    for structure in ("block", "kfac", "ekfac", "implicit"):
        yield structure, partial(run, hollow, structure=structure)
    yield "population", lambda: run(uneven, error="population")
    yield "wrapped", lambda: run(uneven, nn.parallel.DistributedDataParallel(model), structure="dense")
    yield "no data", lambda: run([])
    other = copy.deepcopy(model)
    other[0].bias.data += rank
    yield "other model", lambda: run(uneven, other)
    forwards = [
        lambda model, batch: model(batch),
        lambda model, batch: model(batch) / 2,
    ]
    yield "other forward", lambda: run(uneven, forward=forwards[rank % 2])
    yield "other vector", lambda: run(uneven, structure="implicit") @ torch.eye(44).double()[rank]
    yield "failure", lambda: run([[], failing(data, 2, lambda: 1 / 0), endless(data[3])][rank])
    probed = {"estimator": im.Probe(1), "checkpoint": im.Checkpoint(folder / "saved", every=0)}
    yield "unbroken", lambda: run(hollow, estimator=im.Probe(1))
    yield "broken", lambda: run(failing(hollow, 2, lambda: 1 / 0) if rank == 2 else hollow, **probed)
    yield "resumed", lambda: run(hollow, **probed)
    stopped = [signalled(data), failing(data, 0, lambda: 1 / 0), []][rank]
    yield "stopped", lambda: run(stopped, checkpoint=folder / "stopped")
    yield "death", lambda: run([[], endless(data[0]), failing(data, 2, lambda: os._exit(9))][rank])


def single_examples(data, shard, group=None):
    """Influence on all of ``data``, in batches of uneven sizes, and a posterior from a ``shard`` of it."""
    model, _ = job()
    data, shard = ([(batch, batch.argmax(1)) for batch in batches] for batches in (data, shard))
    posterior = im.laplace(model, shard, "categorical", validation=shard, estimator=im.Exact(), group=group)
    found = im.influence(model, data, data[:1], "categorical", top=3, metric=posterior.metric, group=group)
    own = im.self_influence(model, data, "categorical", metric=posterior.metric, group=group)
    examples = im.influence(model, data, data[:1], "categorical", group=group).metric.examples
    return posterior.prior, posterior.log_evidence, found.scores, found.harmful_indices, own, examples


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    _, data = job()
    shard = [[], data[:2], data[2:]][rank]
    outcomes = {"single examples": single_examples(data[::-1], shard, dist.group.WORLD)}
    for name, scenario in scenarios(rank, dist.new_group([0, 1]), folder):
        try:
            info = scenario()
            outcomes[name] = {
                "matrix": info.to_dense(),
                "stderr": info.stderr(),
                "provenance": info.provenance,
            }
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
        torch.save(outcomes, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
