"""The entry points `fisher` and `energetic`, which validate their arguments and start a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.files import PathLike
from infometric.core.layout import as_device
from infometric.core.provenance import ErrorMode
from infometric.core.structures import structures_with
from infometric.engine.engine import Engine
from infometric.estimators.base import Estimator
from infometric.estimators.probe import Probe
from infometric.geometry.batch_values import BatchFunction
from infometric.geometry.energetic.distances import DistanceLike
from infometric.geometry.energetic.information import energetic_geometry
from infometric.geometry.families.lookup import FamilyLike, as_exponential, as_family
from infometric.metric.base import Metric
from infometric.model.runner import Forward
from infometric.run.checkpoint.manager import open_checkpoint
from infometric.run.checkpoint.options import Checkpoint
from infometric.run.source import as_source
from infometric.run.sweeps import Run
from infometric.run.weights.on_demand import weights_on_demand
from infometric.schedules.adaptive import Adaptive


def fisher(
    model: nn.Module,
    data: Any,
    family: FamilyLike,
    *,
    structure: str = "diagonal",
    estimator: Estimator | Adaptive = Probe(passes=2),
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    weights: BatchFunction | None = None,
    error: ErrorMode = "dataset",
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    group: "dist.ProcessGroup | None" = None,
    checkpoint: Checkpoint | PathLike | None = None,
    sums_device: torch.device | str | None = None,
    replicates: int | None = None,
) -> Metric:
    """The Fisher information of a model's parameters, with error bars.

        F = (1/B) sum over examples x of J(x)^T I(h(x)) J(x)

    Here B is the number of examples, ``h`` the model's output, ``J`` its Jacobian, and ``I`` the Fisher
    information of the output distribution. The model is evaluated in eval mode, and left as it was.

    Args:
        model: Any module whose examples do not interact. It may be spread over devices, offloaded by
            accelerate, or sharded by ``fully_shard``, whose ranks are then the ``group``.
        data: An iterable of batches, or a whole tensor, mapping or Dataset. A tensor batch goes to
            ``model(batch)``, a tuple to ``model(batch[0])``, and a mapping to ``model(**batch)`` without
            its labels. Axis 0 of the output, or of its ``.logits``, is the examples. Tokens may be padded on
            either side, packed, or lists of unequal length; each text of a packed row is an example.
        family: What the output means: ``"categorical"``, ``"bernoulli"``, ``"poisson"``, ``"gaussian"``,
            ``"distribution"`` for a ``torch.distributions`` object, an object of `infometric.families`, or
            for several heads a mapping of these.
        structure: The part or approximation of the matrix to keep.
        estimator: How to spend backward passes.
        params: Names or glob patterns. By default, all parameters that require a gradient.
        forward: ``forward(model, batch)`` returns the output, or ``(output, mask)`` with a mask of the
            positions that count. A position is one prediction, such as a token's.
        weights: A function from a batch to a weight for each example or position, which multiplies its
            ``I``. The mean stays one over the number of examples.
        error: What the error bars measure. ``"dataset"`` is the distance from the exact matrix of these
            inputs; ``"population"`` adds the noise from having only these inputs; None skips them.
        seed: The seed of the draws.
        batch_size: How to split a whole tensor, mapping or Dataset; 32 by default.
        progress: Whether to show a bar. By default it appears on long runs in a terminal.
        group: A ``torch.distributed`` process group. Every rank makes the same call with its own shard
            as ``data``, which may be empty, and gets the result for all shards.
        checkpoint: A folder, or an `infometric.Checkpoint`, to save to every few minutes. The same call
            again goes on from there, and a finished run removes it.
        sums_device: Where the sums and the result live. By default the sums are with each parameter.
        replicates: Also keep the sums of this many disjoint groups of examples, for `Metric.resample`.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Linear(2, 1)
        >>> info = im.fisher(model, torch.tensor([[1.0, 2.0], [3.0, 0.0]]), "gaussian")
        >>> info.diagonal()["weight"], info.relative_error
        (tensor([[5., 2.]]), 0.0)
    """
    geometry = as_family(family)
    source = as_source(data, batch_size, has_forward=forward is not None)

    with weights_on_demand(model) as remote:
        engine = Engine(model, geometry, params, forward, source.batch_first, weights)
        run = Run(engine, source, geometry, estimator, error, seed, progress, group=group, remote=remote)
        return _compute(structure, run, checkpoint, sums_device, replicates, family)


def energetic(
    model: nn.Module,
    data: Any,
    family: FamilyLike,
    *,
    distance: DistanceLike | Mapping[Any, DistanceLike],
    structure: str = "diagonal",
    estimator: Estimator | Adaptive = Probe(passes=2),
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    weights: BatchFunction | None = None,
    error: ErrorMode = "dataset",
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    group: "dist.ProcessGroup | None" = None,
    checkpoint: Checkpoint | PathLike | None = None,
    sums_device: torch.device | str | None = None,
    replicates: int | None = None,
) -> Metric:
    """The energetic information of a model's parameters (Thomas et al., 2016), with error bars.

        E = -(1/B) sum over examples of E[d(y, y') s(y) s(y')^T]

    Here ``y`` and ``y'`` are independent outcomes of the model, and ``s`` is the gradient of the
    log-likelihood. Unlike the Fisher, it knows how far apart outcomes are. ``distance`` gives ``d``: a
    C x C matrix, an object of `infometric.distances`, a function of the distribution, or for several
    heads a mapping of these. All other arguments are those of `fisher`; the estimator is `Exact`, `Probe`
    or `Adaptive`.

    Example:
        >>> import torch, infometric as im
        >>> model, inputs = torch.nn.Linear(3, 5), torch.randn(8, 3)
        >>> im.energetic(model, inputs, "categorical", distance=im.distances.Ordinal())
        <Metric: diagonal, 20 parameters, 8 examples>
    """
    geometry = energetic_geometry(as_family(family), distance)
    source = as_source(data, batch_size, has_forward=forward is not None)

    with weights_on_demand(model) as remote:
        engine = Engine(model, geometry.family, params, forward, source.batch_first, weights)
        run = Run(
            engine,
            source,
            geometry,
            estimator,
            error,
            seed,
            progress,
            kind="energetic",
            group=group,
            remote=remote,
        )
        return _compute(structure, run, checkpoint, sums_device, replicates, family, distance)


def _compute(
    structure: str,
    run: Run,
    checkpoint: Checkpoint | PathLike | None,
    sums_device: torch.device | str | None,
    replicates: int | None,
    family: FamilyLike,
    distance: object = None,
) -> Metric:
    """Validate the options that both entry points share, and carry out the run.

    ``family`` and ``distance`` are as the user gave them, for a checkpoint to compare.
    """
    check_choice("structure", structure, structures_with("accumulator"))
    check_choice("error", run.error, ("dataset", "population", None))
    check_count("seed", run.seed, least=0)
    run = replace(run, seed=int(run.seed))
    if sums_device is not None:
        run = replace(run, sums_device=as_device(sums_device))
    if replicates is not None:
        check_count("replicates", replicates, least=2)
        run = replace(run, replicates=int(replicates))
    _check_estimator(run)

    with torch.inference_mode(False), open_checkpoint(checkpoint, structure, family, distance) as manager:
        return replace(run, checkpoint=manager).compute(structure)


def _check_estimator(run: Run) -> None:
    """Refuse an estimator that does not work with the run's geometry, family or weights."""
    estimator = run.estimator
    if not isinstance(estimator, Estimator | Adaptive):
        raise ArgumentError(f"{estimator!r} is not an estimator.\nUse one such as im.Probe() or im.Exact().")
    if run.kind != "Fisher" and not estimator.any_geometry:
        raise ArgumentError(f"{estimator!r} estimates the Fisher alone.\nUse im.Probe() or im.Exact().")
    if isinstance(estimator, Estimator) and estimator.second_order:
        as_exponential(run.engine.runner.family)  # raises for any other family
        if run.engine.runner.weights:
            raise ArgumentError(f"{estimator!r} takes no weights.\nUse im.Probe(), im.Exact() or im.Score().")
