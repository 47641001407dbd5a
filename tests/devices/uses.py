"""One short use of each public entry point, on a model whose two halves may lie on any devices.

A use returns tensors that do not depend on the draws, which differ from one kind of device to the next.
"""

from functools import partial

import torch
from torch import nn

import infometric as im
from tests import cases
from tests.theory.labels import Waiting

STORED, STRUCTURES = [*cases.STORED, "margins"], [*cases.STRUCTURES, "margins"]


class Halves(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(2, 1, 2), nn.Tanh(), nn.Flatten(), nn.Linear(2, 3), nn.Tanh())
        self.last = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, outputs))

    def forward(self, inputs):
        return self.last(self.first(inputs).to(self.last[0].weight.device))


class Bench:
    """What a use works with. It is the same on all devices, whatever the default one is."""

    def __init__(self, folder, first="cpu", last="cpu"):
        self.folder, self.first, self.last = folder, first, last
        self.inputs, self.labels = self.normal(8, 2, 3).to(first), torch.arange(8, device=last) % 3

    def model(self, outputs=3, seed=0):
        model = Halves(outputs).cpu()
        values = self.normal(sum(p.numel() for p in model.parameters()), seed=seed) / 2
        nn.utils.vector_to_parameters(values, model.parameters())
        model.first.to(self.first), model.last.to(self.last)
        return model

    def normal(self, *shape, seed=0):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")

    def fisher(self, structure="diagonal", estimator=None, seed=0, **options):
        options |= {"structure": structure, "estimator": estimator or im.Exact(), "batch_size": 5}
        return im.fisher(self.model(seed=seed), self.inputs, "categorical", **options)


def algebra(structure, bench):
    return _algebra(bench.fisher(structure), bench)


def _algebra(info, bench):
    vector = bench.normal(info.layout.size).to(bench.first).requires_grad_()
    solved = info.solve(vector, damping=0.1)
    assert info.sample(1, damping=0.1).isfinite().all()
    assert "total" in str(info)
    return [
        dict(info.diagonal()),
        (2 * info).to("cpu", torch.float64).to_dense(),
        info @ vector.detach().cpu().double(),
        solved,
        torch.autograd.grad(solved.square().sum() + info.quadratic(vector), vector),
        info.logdet(damping=0.1),
        info.eigh(2)[0],
        info.to_scipy() @ vector.numpy(force=True),
        im.optim.natural_direction(info, vector, relative_damping=1.0),
    ]


def storage(structure, bench):
    info = bench.fisher(
        structure, error="population", checkpoint=im.Checkpoint(bench.folder / "run", every=0)
    )
    info.save(bench.folder / "info.safetensors")
    loaded = im.load(bench.folder / "info.safetensors", bench.first)
    assert loaded.layout.device == info.layout.device
    return dict(loaded.diagonal()), dict(loaded.stderr() or {})


def drawing(estimator, structure, bench):
    """The draws repeat, leave the global states alone, and are near the truth."""
    model, data, exact = bench.model(), [(bench.inputs, bench.labels)], bench.fisher()
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    info = im.fisher(model, data, "categorical", structure=structure, estimator=estimator)
    assert all(map(torch.equal, states, [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]))
    torch.manual_seed(1)
    again = im.fisher(model, data, "categorical", structure=structure, estimator=estimator)
    assert info.trace() == again.trace()
    assert 0.3 < info.trace() / exact.trace() < 3
    return []


def empirical(bench):
    data = [(bench.inputs, bench.labels)]
    return im.fisher(bench.model(), data, "categorical", estimator=im.Empirical()).diagonal()


def kinds_of_data(bench):
    inputs = bench.inputs.cpu()
    given = (
        inputs,
        inputs.numpy(),
        torch.utils.data.TensorDataset(inputs, bench.labels.cpu()),
    )
    return [im.fisher(bench.model(), data, "categorical", estimator=im.Exact()).diagonal() for data in given]


def many_classes(bench):
    model = bench.model(outputs=14)
    found = [
        im.fisher(model, bench.inputs.repeat(6, 1, 1), "categorical", estimator=estimator).trace()
        for estimator in (im.Exact(), im.Probe(), im.Adaptive(0.2))
    ]
    assert max(found) < 1.5 * min(found)
    return found[0], im.variance(model, bench.inputs, "categorical", im.Probe())


def family(chosen, bench):
    model = bench.model(outputs=2)
    exact = im.fisher(model, bench.inputs, chosen, estimator=im.Exact())
    drawn = im.fisher(model, bench.inputs, chosen, estimator=im.Score(8), error=None)
    assert 0.3 < drawn.trace() / exact.trace() < 3
    assert im.residual(chosen, model(bench.inputs[:1]), samples=2000).ok
    return exact.diagonal(), im.variance(model, bench.inputs, chosen, im.Score())


def energetic(bench):
    points = bench.normal(3, 2).to(bench.last)
    table, distances = torch.cdist(points, points), im.distances
    classes = (
        distances.Ordinal(),
        distances.ZeroOne(),
        distances.Euclidean(points),
        distances.FisherInducing(),
    )
    kinds = [("categorical", 3, distance) for distance in (*classes, table, lambda probs: table)]
    kinds += [(name, 2, distances.Euclidean()) for name in ("poisson", "bernoulli", "gaussian")]
    kinds += [(im.families.HeteroscedasticGaussian(), 2, distances.Euclidean())]
    kinds += [("gaussian", 2, distances.Euclidean(joint=True))]
    return [
        im.energetic(
            bench.model(size), bench.inputs, kind, distance=distance, estimator=im.Exact()
        ).diagonal()
        for kind, size, distance in kinds
    ]


def distributions(bench):
    model, td = bench.model(outputs=4), torch.distributions
    closed = [
        lambda out: td.StudentT(4.0 + 0 * out[:, 0], out[:, 0], out[:, 1].exp()),
        lambda out: td.Dirichlet(out.exp()),
        lambda out: td.MultivariateNormal(out[:, :2], scale_tril=out[:, 2:].exp().diag_embed()),
        lambda out: td.NegativeBinomial(out[:, 0].exp(), logits=out[:, 1]),
    ]
    found = [
        im.fisher(model, bench.inputs, im.families.Distribution(law), estimator=im.Exact()).diagonal()
        for law in closed
    ]

    def mixture(out):
        return td.MixtureSameFamily(
            td.Categorical(logits=out[:, :2]), td.Normal(out[:, 2:], out[:, :2].exp())
        )

    drawn = im.families.Distribution(mixture)
    for compute in (im.fisher, partial(im.energetic, distance=im.distances.Euclidean())):
        traces = [
            compute(model, bench.inputs, drawn, estimator=im.Exact(), seed=s).trace() for s in (0, 0, 1)
        ]
        assert traces[0] == traces[1] != traces[2]
    assert im.fisher(model, bench.inputs, drawn, estimator=im.Score(), error=None).trace() > 0
    return found


def read_from_the_batch(bench):
    model, data = bench.model(), [(bench.inputs, bench.normal(8, 3).exp())]
    options = {"estimator": im.Exact(), "weights": lambda batch: batch[1][:, 0]}
    heads = {"class": "categorical", "value": "gaussian"}
    return [
        im.fisher(model, data, im.families.Gaussian(std=lambda batch: batch[1]), **options).diagonal(),
        im.energetic(
            model, data, "categorical", distance=im.distances.Ordinal(lambda batch: batch[1]), **options
        ).diagonal(),
        im.fisher(
            model, data, heads, forward=lambda model, batch: dict.fromkeys(heads, model(batch[0])), **options
        ).diagonal(),
    ]


def decisions(structure, bench):
    info = bench.fisher(structure, error="population", replicates=4)
    assert info.resample(0).trace() > 0
    return info.traces(), info.margins(), info.typical_error, dict(info.select("last.*").diagonal())


def sums_on_the_host(structure, estimator, bench):
    info = bench.fisher(structure, estimator, sums_device="cpu")
    product = info @ bench.normal(info.layout.size)
    assert 0.3 < info.trace() / bench.fisher().trace() < 3
    return product if isinstance(estimator, im.Exact) else []


def losses(bench):
    logits = bench.normal(8, 3).to(bench.last).requires_grad_()
    p, q = logits.softmax(-1), logits.flip(0).softmax(-1)
    found = [
        im.distances.kl_divergence(p, q).sum(),
        im.distances.kl_divergence(p, [0.5, 0.25, 0.25]).sum(),
        im.distances.squared_energy_distance(p, q, im.distances.Ordinal()).sum(),
        im.losses.energy_score(logits, bench.labels, im.distances.ZeroOne()),
        im.losses.gaussian_crps(logits, 1.0, p),
    ]
    return found, torch.autograd.grad(sum(found), logits)


def scores(bench):
    model = bench.model()
    labels = bench.labels.repeat(3)
    found = im.per_sample_scores(
        model(bench.inputs.repeat(3, 1, 1)).log_softmax(-1).gather(1, labels[:, None]), model
    )
    distances = (labels[:, None] - labels).abs()
    others = [im.from_scores(found, distances, unbiased=unbiased).diagonal() for unbiased in (False, True)]
    return found, others, _algebra(im.from_scores(found), bench)


def applications(structure, bench):
    models, infos = (
        [make(seed=seed) for seed in (0, 1)] for make in (bench.model, partial(bench.fisher, structure))
    )
    states = [model.state_dict() for model in models]
    return [
        im.merge(states, infos, damping=0.1),
        im.ewc_penalty(models[1], states[0], infos[0]),
        im.approximation_error(*infos, probes=100).value,
    ]


def combination(bench):
    return im.combine([bench.fisher(), bench.fisher()]).diagonal()


def closed_forms(bench):
    given = bench.model(), bench.inputs[:2], "categorical"
    few = {"params": ["first.0.bias", "last.1.bias"]}
    return [
        im.variance(*given, im.Mixed(0.5), error="population"),
        im.variance(*given, im.Probe(1), structure="dense", **few),
        im.covariance(*given, im.NegativeHessian(), **few),
        im.cross_covariance(*given, **few),
        im.optimal_alpha(*given, **few),
        [option.error for option in im.advise(*given, **few).options],
    ]


def bounds(bench):
    model, few = bench.model(), ["first.3.weight", "last.1.bias"]
    given = model, bench.inputs[:1], "categorical"
    at = im.expand(*given, params=few)
    assert im.bounds.hessian_covariance(im.expand(*given, probes=2)).stderr > 0
    assert im.bounds.dataset_psd_probability(*given, damping=1.0, samples=999, probes=2).stderr > 0
    assert im.residual("categorical", bench.inputs[:1], model=model, samples=2000).ok
    change = im.ChangeOfCoordinates.weight_norm(model, few)
    stack = im.bounds.layer_jacobians(model.first[3:], bench.inputs[:1, 0, :2])
    found = [
        im.bounds.score_covariance(at, p=3),
        im.bounds.hessian_covariance(at, sharp=True),
        im.bounds.psd_probability(at),
        im.bounds.dataset_psd_probability(*given, params=few, damping=1.0, samples=999, probes=None),
        im.bounds.eigenvalue_floor(at, bench.labels[:2, None]),
        im.bounds.excess_moment(at.cumulants),
        im.bounds.confidence_radius(at.variance(im.Score())),
        *(layer.spectral for layer in stack.values()),
    ]
    assert at.estimate(at.draw(2), 0.5).isfinite().all()
    return (
        list(map(float, found)),
        change.expansion(at).hessian,
        change.matrix(at.fisher().float().to(bench.first)),
    )


def training(structure, bench):
    model = bench.model()
    optimizer = im.optim.NaturalGradient(model, "categorical", structure=structure, weight_decay=1e-3)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(bench.inputs), bench.labels)
        loss.backward()
        return loss.detach()

    optimizer.observe(bench.inputs)
    before = optimizer.step(closure)
    assert (after := closure()) < before
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.observe(bench.inputs)
    optimizer.step()
    assert 0 < (closure() - after).abs() < 0.5
    return []


def single_examples(structure, bench):
    model, batches = bench.model(), [(bench.inputs, bench.labels)]
    options = {"metric": bench.fisher(structure), "family": "categorical"}
    posterior = im.laplace(model, batches, prior=2.0, **options)
    posterior.save(bench.folder / "posterior.safetensors")
    counts = im.laplace(model, batches, "poisson", prior=2.0, estimator=im.Exact(), structure=structure)
    return [
        im.influence(model, batches, batches, top=2, **options).scores,
        im.self_influence(model, batches, **options),
        posterior.log_evidence,
        im.Posterior.load(bench.folder / "posterior.safetensors", model).predict(bench.inputs).probs,
        im.laplace(model, batches, validation=batches, **options).predict(bench.inputs).probs,
        counts.predict(bench.inputs).mean,
    ]


FAMILIES = [
    "bernoulli",
    "poisson",
    "gaussian",
    im.families.Gamma(),
    im.families.HeteroscedasticGaussian(),
    Waiting(),
]
DRAWS = [
    (im.Probe(1), "diagonal"),
    (im.Probe(1), "kfac"),
    (im.Score(8), "implicit"),
    (im.Adaptive(0.2), "diagonal"),
    (im.Adaptive(0.2, per="parameter"), "margins"),
    (im.NegativeHessian(64), "dense"),
    (im.Mixed(0.5, 16), "block"),
]
USES = {
    **{f"algebra of {name}": partial(algebra, name) for name in STRUCTURES},
    **{f"storage of {name}": partial(storage, name) for name in STORED},
    **{f"{type(way).__name__} for {name}": partial(drawing, way, name) for way, name in DRAWS},
    **{f"family {chosen}": partial(family, chosen) for chosen in FAMILIES},
    **{f"applications of {name}": partial(applications, name) for name in ("diagonal", "kfac")},
    **{
        f"training by {name}": partial(training, name)
        for name in (None, "diagonal", "dense", "kfac", "implicit")
    },
    **{
        use.__name__: use
        for use in (empirical, kinds_of_data, many_classes, energetic, losses, scores, combination)
    },
    **{use.__name__: use for use in (distributions, read_from_the_batch, closed_forms, bounds)},
    **{f"single examples by {name}": partial(single_examples, name) for name in ("ekfac", "dense")},
    **{f"decisions by {name}": partial(decisions, name) for name in ("diagonal", "margins")},
    **{f"host sums of {name}": partial(sums_on_the_host, name, im.Exact()) for name in STRUCTURES},
    "host sums of NegativeHessian": partial(sums_on_the_host, "dense", im.NegativeHessian(64)),
}
